"""What each name in `tokenizer.ggml.pre` means: how text is cut into the words that byte-level BPE then merges."""

from types import MappingProxyType
from typing import NamedTuple


class PreTokenizer(NamedTuple):
    """Each pattern in turn cuts every piece so far into its matches and the gaps between them.

    Patterns are for the `regex` package (version 1 syntax), capture nothing, and take linear time on any text.
    """

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is a token is never merged from its bytes
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r" ?\p{L}+|'(?:[stmd]|[rv]e|ll)| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK_RUN = r"[[\u0800-\u9fa5\uac00-\ud7ff]--\s]+"


def _gpt4(digits: str, letters: str = r"\p{L}", after_signs: str = r"[\r\n]*") -> str:
    # The first choice repeats part of the third, to settle most words at once.
    word = rf" [{letters}]+|{_CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+"
    return rf"{word}|{digits}| ?[^\s{letters}\p{{N}}]+{after_signs}|{_BLANKS}"


def _cased(digits: str, suffix: str = "") -> str:
    """Words also end where a capital follows a small letter. As in llama.cpp, only ASCII letters have a case."""
    upper, lower = r"[[\p{L}\p{M}]--[a-z]]", r"[[\p{L}\p{M}]--[A-Z]]"
    lead = r"[^\r\n\p{L}\p{N}]?"
    word = rf"(?:{lead}{upper}*{lower}+|{lead}{upper}+){suffix}"
    return rf"{word}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


_ONE, _THREE = r"\p{N}", r"\p{N}{1,3}"
_DEEPSEEK_LETTERS = (  # the letters that have a case, but for some later additions to Unicode
    r"[\p{Lu}\p{Ll}\p{Lt}\u0295]--[\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\ua7ff\uab30-\uab6f"
    r"\U00010570-\U000105bf\U00010d40-\U00010d8f\U00016e40-\U0001dfff]"
)
_DEEPSEEK_SIGNS = r"!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002"

_FAMILIES = (
    ("default", PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"))),
    ("falcon", PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"))),
    ("gpt-2 phi-2 mpt olmo jais gigachat exaone4 trillion granite-docling", PreTokenizer((_GPT2,))),
    ("smollm starcoder refact command-r codeshell exaone minerva-7b", PreTokenizer((_ONE, _GPT2))),
    (
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2",
        PreTokenizer((_gpt4(_THREE),), whole_words=True, adds_bos=True),
    ),
    ("dbrx smaug-bpe chatglm-bpe", PreTokenizer((_gpt4(_THREE),))),
    ("glm4 glm5", PreTokenizer((_gpt4(_THREE),), whole_words=True)),
    ("qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez solar-open grok-2", PreTokenizer((_gpt4(_ONE),))),
    ("qwen35", PreTokenizer((_gpt4(_ONE, letters=r"\p{L}\p{M}"),))),
    ("seed-coder", PreTokenizer((_gpt4(_ONE, after_signs=""),))),
    ("gpt-4o llama4 minimax-m2", PreTokenizer((_cased(_THREE, f"(?:{_CONTRACTION})?"),))),
    ("tekken pixtral", PreTokenizer((_cased(_ONE),), whole_words=True, adds_bos=True)),
    ("deepseek-coder", PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK_RUN, _ONE))),
    (
        "deepseek-llm",
        PreTokenizer(
            (
                r"[\r\n]",
                rf"\s?[{_DEEPSEEK_LETTERS}]+",
                rf"\s?[{_DEEPSEEK_SIGNS}]+",
                r"(?<!\s)\s++\Z",
                _CJK_RUN,
                r"\p{N}+",
            )
        ),
    ),
    (
        "deepseek-v3 hunyuan-dense",
        PreTokenizer(
            (
                _THREE,
                r"[\u4e00-\u9fa5\u3040-\u30ff]+",
                r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS,
            )
        ),
    ),
)

PRE_TOKENIZERS = MappingProxyType({name: family for names, family in _FAMILIES for name in names.split()})
