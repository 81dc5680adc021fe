"""The GGUF description of a checkpoint's tokenizer and chat template."""

import logging
import random
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import regex
from gguf import TokenType

from ingle.base.errors import ModelFileError, UnsupportedModelError
from ingle.gguf.checkpoint.documents import Keys, read_object, read_text, understanding
from ingle.gguf.pretokenizers import PRE_TOKENIZERS, PreTokenizer

type Step = dict[str, Any]

_PROBE_ATOMS = (
    *" \t\r\n!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~aZ07中あカ한ॐ\u093f\u0301٣½€“，。😀\u00a0",
    *("  ", "\n\n", " word", "Word", "WORD", "1234", "'s", "'T", "'re", "'VE", "'m", "'ll", "'d"),
)
_PROBE_SECONDS = 10  # for patterns that come with the checkpoint

logger = logging.getLogger(__name__)


def read_vocabulary(folder: Path, size: int) -> Keys:
    """`size` is the number of rows in the embedding matrix, which may be more than there are tokens."""
    path = folder / "tokenizer.json"
    tokenizer = read_object(path)
    settings = read_object(folder / "special_tokens_map.json", required=False)
    settings |= read_object(folder / "tokenizer_config.json", required=False)
    with understanding(path):
        model, added = tokenizer["model"], tokenizer.get("added_tokens", [])
        if "merges" in model:
            keys = _sentencepiece(tokenizer, size) if model.get("byte_fallback") else _byte_level(tokenizer)
        elif model.get("continuing_subword_prefix") == "##":
            keys = _wordpiece(tokenizer)
        else:
            raise UnsupportedModelError(f"a checkpoint with a {model.get('type')!r} tokenizer cannot be converted")
        ids = model["vocab"] | {token["content"]: token["id"] for token in added}
        if min(ids.values()) < 0 or max(ids.values()) >= size:
            raise ModelFileError(f"{path} has token ids outside the vocab_size of {size} in config.json")
        keys |= _tokens(model["vocab"], added, size, keys["model"])
    with understanding(folder / "tokenizer_config.json"):
        keys |= _special_ids(folder, {"unk_token": model.get("unk_token")} | settings, ids, size)
        keys |= _insertions(tokenizer, settings, keys)
        return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _templates(folder, settings)


def _tokens(vocab: dict[str, int], added: list[Step], size: int, model: str) -> Keys:
    spellings, kinds = [f"[PAD{i}]" for i in range(size)], [TokenType.UNUSED] * size
    for text, i in vocab.items():
        spellings[i] = text if model != "bert" else text[2:] if text.startswith("##") else f"▁{text}"
        kinds[i] = TokenType.BYTE if model == "llama" and re.fullmatch("<0x[0-9A-F]{2}>", text) else TokenType.NORMAL
    for token in added:
        is_control = token.get("special") or re.fullmatch(r"<\|.*\|>|<｜.*｜>", token["content"])
        spellings[token["id"]] = token["content"]
        kinds[token["id"]] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    return {"tokens": spellings, "token_type": [int(kind) for kind in kinds]}


def _byte_level(tokenizer: Step) -> Keys:
    _require_only(tokenizer.get("normalizer"), "NFC")  # GGUF cannot say NFC, and text is nearly always in that form
    steps = _require_only(tokenizer.get("pre_tokenizer"), "Split", "Digits", "Punctuation", "ByteLevel")
    if not any(step["type"] == "ByteLevel" for step in steps):
        raise UnsupportedModelError(
            "a checkpoint whose BPE has neither byte tokens nor byte fallback cannot be converted"
        )
    name = _pre_tokenizer_name(list(_patterns(steps)), bool(tokenizer["model"].get("ignore_merges")))
    return {"model": "gpt2", "pre": name, "merges": [" ".join(pair) for pair in _merges(tokenizer)]}


def _pre_tokenizer_name(patterns: list[str], whole_words: bool) -> str:
    """Checkpoints write the same rule in many ways, so it is recognised by how it cuts a long, varied text."""
    probe = "".join(random.Random(0).choices(_PROBE_ATOMS, k=20_000))
    try:
        wanted = _cut(probe, patterns, regex.VERSION0)
    except (regex.error, TimeoutError) as error:
        raise UnsupportedModelError(f"the checkpoint's pre-tokenizer cannot be run: {error}") from error
    first_names: dict[PreTokenizer, str] = {}
    for name, family in PRE_TOKENIZERS.items():
        first_names.setdefault(family, name)
    for family in sorted(first_names, key=lambda family: family.whole_words != whole_words):
        if _cut(probe, family.patterns, regex.VERSION1) == wanted:
            return first_names[family]
    raise UnsupportedModelError("the checkpoint's pre-tokenizer is none of those that ingle knows")


def _cut(text: str, patterns: Iterable[str], syntax: int) -> list[str]:
    pieces = [text]
    for pattern in patterns:
        mark = regex.compile(pattern, syntax).sub
        pieces = [
            part for piece in pieces for part in mark("\0\\g<0>\0", piece, timeout=_PROBE_SECONDS).split("\0") if part
        ]
    return pieces


def _patterns(steps: list[Step]) -> Iterator[str]:
    for step in steps:
        match step:
            case {"type": "ByteLevel"} if not step.get("add_prefix_space"):
                yield from PRE_TOKENIZERS["gpt-2"].patterns if step.get("use_regex", True) else ()
            case {"type": "Digits"}:
                yield r"\p{N}" if step.get("individual_digits") else r"\p{N}+"
            case {"type": "Punctuation", "behavior": "Contiguous"}:
                yield r"[\p{P}$+<=>^~|`]+"
            case {"pattern": {"Regex": pattern}} if step["behavior"] == (
                "Removed" if step.get("invert") else "Isolated"
            ):
                yield pattern
            case _:
                raise UnsupportedModelError(f"a checkpoint with this {step['type']} pre-tokenizer cannot be converted")


def _sentencepiece(tokenizer: Step, size: int) -> Keys:
    """GGUF ranks a pair by the score of the token that it makes, so the earlier a token's merge, the higher that is."""
    steps = _require_only(tokenizer.get("normalizer"), "Prepend", "Replace")
    steps += _require_only(tokenizer.get("pre_tokenizer"), "Metaspace")
    vocab, scores = tokenizer["model"]["vocab"], [-1e9] * size
    for rank, pair in reversed(list(enumerate(_merges(tokenizer)))):
        scores[vocab["".join(pair)]] = -float(rank)
    prefixed = any(
        step["type"] == "Prepend"
        or (step["type"] == "Metaspace" and step.get("add_prefix_space", step.get("prepend_scheme") != "never"))
        for step in steps
    )
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefixed}


def _wordpiece(tokenizer: Step) -> Keys:
    _require_only(tokenizer["pre_tokenizer"], "BertPreTokenizer")
    (normalizer,) = _require_only(tokenizer["normalizer"], "BertNormalizer")
    return {
        "model": "bert",
        "pre": "default",
        "normalizer.lowercase": normalizer["lowercase"],
        "normalizer.strip_accents": normalizer.get("strip_accents"),
    }


def _merges(tokenizer: Step) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in tokenizer["model"]["merges"]]


def _steps(component: Step | None) -> list[Step]:
    if component and component["type"] == "Sequence":
        return [
            step for members in component.values() if isinstance(members, list) for m in members for step in _steps(m)
        ]
    return [component] if component else []


def _require_only(component: Step | None, *kinds: str) -> list[Step]:
    steps = _steps(component)
    for step in steps:
        if step["type"] not in kinds:
            raise UnsupportedModelError(f"a checkpoint whose tokenizer has a {step['type']} step cannot be converted")
    return steps


def _special_ids(folder: Path, settings: Step, ids: dict[str, int], size: int) -> Keys:
    configs = [read_object(folder / name, required=False) for name in ("generation_config.json", "config.json")]

    def candidates(name: str) -> list[int]:
        token: Any = settings.get(f"{name}_token")
        found = [ids.get(token["content"] if isinstance(token, dict) else token)]
        for listed in (config.get(f"{name}_token_id") for config in configs):
            found += listed if isinstance(listed, list) else [listed]
        return list(dict.fromkeys(i for i in found if isinstance(i, int) and 0 <= i < size))

    named = {"bos": candidates("cls") + candidates("bos"), "unknown": candidates("unk")}
    named |= {"seperator": candidates("sep"), "padding": candidates("pad"), "mask": candidates("mask")}
    keys: Keys = {f"{name}_token_id": found[0] for name, found in named.items() if found}
    ends = candidates("eos") or candidates("sep")
    if len(ends) > 3:
        logger.warning(
            "GGUF can name three end tokens; %s end generation only if their text is a known marker", ends[3:]
        )
    return keys | dict(zip(("eos_token_id", "eot_token_id", "eom_token_id"), ends, strict=False))


def _insertions(tokenizer: Step, settings: Step, keys: Keys) -> Keys:
    templates = [step["single"] for step in _steps(tokenizer.get("post_processor")) if step.get("single")]
    return {
        f"add_{name}_token": f"{name}_token_id" in keys
        and bool(settings.get(f"add_{name}_token", any({"SpecialToken", "ids"} & set(t[end]) for t in templates)))
        for name, end in (("bos", 0), ("eos", -1))
    }


def _templates(folder: Path, settings: Step) -> Keys:
    path = folder / "chat_template.jinja"
    template = read_text(path) if path.exists() else settings.get("chat_template")
    named = template if isinstance(template, list) else [{"name": "default", "template": template}]
    keys = {f"tokenizer.chat_template.{entry['name']}".removesuffix(".default"): entry["template"] for entry in named}
    if not all(isinstance(source, str | None) for source in keys.values()):
        raise ModelFileError(f"chat_template in {folder / 'tokenizer_config.json'} must be text")
    return keys
