"""Ids equal llama.cpp's. Its results on small vocabularies are recorded as digests in recorded_ids.json."""

import hashlib
import json
import random
from itertools import pairwise
from pathlib import Path

import pytest

from ingle.gguf.pretokenizers import PRE_TOKENIZERS
from ingle.text.tokenizer import Tokenizer
from tests.gguf.files import BYTE_TOKENS, bpe_keys, write_gguf

RECORD = Path(__file__).with_name("recorded_ids.json")
KINDS = [*PRE_TOKENIZERS, "sentencepiece", "gemma4"]
ATOMS = [
    *"  \n\n\r\t'''/.,!?$+<=>^~|`-_#aAbZsStTdm0123éÉßǅʰ中あカ한ॐ\u093f\u0301٣²Ⅷ😀€—“，。аБա▁",
    *"\u00a0\u2003\u3000\u1680\u0085\u200d\x1c\x0b\x01\U0001d400\ue000\ufffd",
    *("  ", "    ", "'ll", "'RE", "'ve", " the", "HTTPServer", "12345", "\r\n", "\n\n\n", "> </", "<s>", "<tool>"),
]
_random = random.Random(0)
TEXTS = ["".join(_random.choices(ATOMS, k=1 + i % 30)) for i in range(400)] + [atom * 70 + "x" for atom in ATOMS]


def merges_over(alphabet_texts):
    """Joins all neighbours in the texts, so that a cut in the wrong place changes the ids, and then some again."""
    rank = random.Random(1).random
    pairs = {pair for text in alphabet_texts for pair in pairwise(text)}
    first = sorted(sorted(pairs), key=lambda _: rank())
    triples = {(a + b, c) for text in alphabet_texts[::4] for (a, b), (_, c) in pairwise(pairwise(text))}
    return [
        f"{left} {right}" for left, right in first + sorted(triples) if left + right not in ("<s", "s>", "<s>", "</s>")
    ]


BYTE_MERGES = merges_over([[BYTE_TOKENS[byte] for byte in text.encode()] for text in TEXTS])


def write_vocabulary(path, kind):
    ids = {"bos_token_id": 1, "eos_token_id": 2}
    if kind in PRE_TOKENIZERS:
        keys = bpe_keys(BYTE_MERGES, pre=kind, **ids)
        keys["tokenizer.ggml.tokens"].append("Ġthe")  # no merge makes it, so only `whole_words` finds it
        keys["tokenizer.ggml.token_type"].append(1)
        return write_gguf(path, keys)
    lines = [line for text in TEXTS for line in text.replace(" ", "▁").replace("😀", "\n").split("\n")]
    merges = [merge for merge in merges_over(lines) if "▁" not in merge[1:] or merge[0] in "▁>a"]
    pieces = [*sorted({*"".join(lines), "\n", "\n\n\n"}), *(merge.replace(" ", "") for merge in merges)]
    tokens = ["<unk>", "<s>", "</s>", "<tool>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    kinds = [2, 3, 3, 4] + [6] * 256 + [1] * len(pieces)
    scores = [-float(i // 500) for i in range(len(tokens))]  # with many ties
    model = "llama" if kind == "sentencepiece" else kind
    return write_gguf(path, bpe_keys(merges, model=model, tokens=tokens, token_type=kinds, scores=scores, **ids))


def digest(encode):
    ids = [encode(text, i % 2 == 1) for i, text in enumerate(TEXTS)]
    return hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:16]


def digest_of_llama_cpp(path):
    from llama_cpp import Llama

    peer = Llama(str(path), vocab_only=True, verbose=False)
    return digest(lambda text, special: peer.tokenize(text.encode(), add_bos=special, special=special))


@pytest.mark.parametrize("kind", KINDS)
def test_ids_equal_the_record(tmp_path, kind):
    tokenizer = Tokenizer.load(write_vocabulary(tmp_path / "vocabulary.gguf", kind))
    ours = digest(
        lambda text, special: tokenizer.encode(text, special, "all" if special else "user_defined", strict=False)
    )
    assert ours == json.loads(RECORD.read_text())[kind]
    for text in TEXTS[:100]:
        assert tokenizer.decode(tokenizer.encode(text, special="none")).replace("▁", " ") == text.replace("▁", " ")


@pytest.mark.llama_cpp
@pytest.mark.parametrize("kind", KINDS)
def test_the_record_is_llama_cpps(tmp_path, kind):
    assert digest_of_llama_cpp(write_vocabulary(tmp_path / "vocabulary.gguf", kind)) == json.loads(
        RECORD.read_text()
    ).get(kind)


@pytest.mark.parametrize("name", ["bert-bge", "deepseek-coder", "falcon", "gpt-2", "llama-spm", "phi-3", "starcoder"])
def test_published_vocabularies(shared_data, name):
    path = shared_data / "vocab" / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [[int(token) for token in line.split()] for line in Path(f"{path}.out").read_text().splitlines()]
    tokenizer = Tokenizer.load(path)
    assert [tokenizer.encode(text) for text in texts] == expected


def test_wordpiece_equals_the_tokenizers_library(tmp_path):
    import tokenizers

    letters = [*"abzstdm0123eßаб中あカᄒ\u1161\u11abॐ\u093f", "the", "http", "server", "ll"]
    vocab = ["[UNK]", "[CLS]", "[SEP]", *letters, *"'/.,!$+<>—“，", *(f"##{letter}" for letter in letters)]
    peer = tokenizers.Tokenizer(
        tokenizers.models.WordPiece({token: i for i, token in enumerate(vocab)}, max_input_chars_per_word=100)
    )
    peer.normalizer = tokenizers.normalizers.BertNormalizer()
    peer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    compiled = peer.compile()
    tokens = vocab[:3] + [token[2:] if token.startswith("##") else f"▁{token}" for token in vocab[3:]]
    ids = {"unknown_token_id": 0, "bos_token_id": 1, "seperator_token_id": 2}
    keys = bpe_keys(model="bert", tokens=tokens, token_type=[3] * 3 + [1] * (len(tokens) - 3), **ids)
    tokenizer = Tokenizer.load(write_gguf(tmp_path / "bert.gguf", keys))
    for text in [*TEXTS, "a" * 100, "a" * 101]:
        assert tokenizer.encode(text, add_special=True) == [1, *compiled.encode(text).ids, 2]
