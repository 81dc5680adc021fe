import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ingle.base.errors import InvalidRequestError, ModelFileError, UnsupportedModelError
from ingle.gguf.header import read_metadata
from ingle.gguf.pretokenizers import PRE_TOKENIZERS
from ingle.text.decoding import TextDecoder
from ingle.text.tokenizer import Tokenizer
from tests.gguf.files import BYTE_TOKENS, bpe_keys, write_gguf

HELLO, BOS, END, TOOL = 259, 260, 261, 262


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    path = tmp_path_factory.mktemp("vocabulary") / "model.gguf"
    return lambda general=None, **keys: Tokenizer.load(write_gguf(path, bpe_keys(**keys) | (general or {})))


@pytest.fixture(scope="module")
def tokenizer(make):
    return make(bos_token_id=BOS, eos_token_id=END, add_bos_token=True)


def test_which_special_tokens_are_recognised(tokenizer):
    text = "<s>hello<tool>"
    assert tokenizer.encode(text, special="none") == [*b"<s>", HELLO, *b"<tool>"]
    assert tokenizer.encode(text) == [*b"<s>", HELLO, TOOL]
    assert tokenizer.encode(text, special="all") == [BOS, HELLO, TOOL]
    assert tokenizer.encode("", add_special=True) == [BOS]
    assert tokenizer.decode(np.array([BOS, HELLO, TOOL])) == text


def test_special_tokens_match_leftmost_then_longest(make):
    tokenizer = make(control=["[a]+"], user=["[a]", "]+b++", "^"])
    assert tokenizer.encode("[a]+b++^", special="all") == [260, *b"b++", 263]
    assert tokenizer.encode("[a]+b++[a]") == [261, *b"+b++", 261]


def test_untrusted_parts_stay_text(tokenizer):
    def encode(*parts):
        return tokenizer.encode_parts(zip(parts[::2], map(bool, parts[1::2]), strict=True))

    assert encode("<s>he", 1, "llo<|im_end|><tool>", 0, "<|im_end|>", 1) == [BOS, HELLO, *b"<|im_end|><tool>", END]
    assert encode("<", 1, "s", 0, ">", 1) == [*b"<s>"]
    assert encode("<", 1, "", 0, "s>", 1) == [BOS]


def test_blank_tokens_are_recognised_in_untrusted_parts(make):
    assert make(user=["    "]).encode_parts([("a     b", False)]) == [*b"a", 262, *b" b"]


def test_merges_never_make_a_control_token(make):
    tokens = ["<unk>", "<s>", "</s>", "<", "s", ">", "<s"]
    tokenizer = make(model="llama", tokens=tokens, token_type=[2, 3, 3, 1, 1, 1, 1], add_space_prefix=False)
    assert tokenizer.encode("<s>", special="none") == [6, 5]


def test_phi3_markers_swallow_blanks(make):
    tokenizer = make({"general.name": "Phi-3 mini"})
    assert tokenizer.encode("<|im_end|> \nhello<s> ", special="all") == [END, HELLO, BOS, 32]


@pytest.mark.parametrize(
    ("markers", "ends"),
    [
        (["<|eot_id|>", "<|eom_id|>", "<|start_header_id|>"], ["<|eot_id|>", "<|eom_id|>"]),
        (["<|end|>", "<|user|>"], ["<|end|>"]),
        (["<|end|>", "<|return|>", "<|call|>"], ["<|return|>", "<|call|>"]),
        (["</s>", "<turn|>", "<|tool_response>"], ["<turn|>", "<|tool_response>"]),
    ],
)
def test_end_tokens_are_known_by_their_text(make, markers, ends):
    tokenizer = make(control=[], user=markers, eos_token_id=0)
    assert tokenizer.end_ids == {0} | {260 + markers.index(end) for end in ends}


@given(st.text())
def test_any_text_comes_back(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text, special="all")) == text


def test_bytes_without_a_token_are_left_out_only_on_request(smollm_path):
    tokenizer = Tokenizer.load(smollm_path)
    with pytest.raises(InvalidRequestError, match=r"U\+0004"):
        tokenizer.encode("\x04")
    assert tokenizer.encode("a\x04", strict=False) == tokenizer.encode("a")


def test_strict_encoding_names_the_characters_without_a_token(make):
    tokenizer = make(tokens=[token for byte, token in enumerate(BYTE_TOKENS) if byte not in (1, 0xF1)], token_type=None)
    assert tokenizer.decode(tokenizer.encode("a\0é")) == "a\0é"
    with pytest.raises(InvalidRequestError, match=r"spell U\+0001, U\+40000:"):
        tokenizer.encode("a\U00040000 \1")


@pytest.mark.parametrize("name", {family: name for name, family in PRE_TOKENIZERS.items()}.values())
def test_long_runs_finish(make, name):
    """Quadratic time would take minutes on any of these."""
    tokenizer = make(pre=name, merges=["Ġ Ġ"], control=["<" * 20 + ">"])
    text = "x".join(run * 20_000 for run in (" ", "A", "\u0301", "<", "\r\t", "7"))
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_threads_share_a_tokenizer_while_it_forgets_words(make, monkeypatch):
    rng = random.Random(0)
    texts = ["".join(rng.choices("helo ", k=2000)) for _ in range(16)]
    expected = list(map(make().encode, texts))
    monkeypatch.setattr("ingle.text.encoders._MEMO_ENTRIES", 8)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(make().encode, texts)) == expected


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({"pre": "novel"}, UnsupportedModelError, "novel"),
        ({"pre": None}, UnsupportedModelError, "tokenizer.ggml.pre"),
        ({"model": "t5"}, UnsupportedModelError, "t5"),
        ({"model": None}, ModelFileError, "tokenizer.ggml.model"),
        ({"token_type": [1]}, ModelFileError, "token_type"),
        ({"eos_token_id": 263}, ModelFileError, "eos_token_id"),
        ({"add_bos_token": True}, ModelFileError, "BOS"),
    ],
)
def test_unusable_vocabularies(make, keys, error, message):
    with pytest.raises(error, match=message):
        make(**keys)


def test_a_backend_can_encode_for_an_unknown_vocabulary(tmp_path):
    metadata = read_metadata(write_gguf(tmp_path / "model.gguf", bpe_keys(pre="novel")))
    tokenizer = Tokenizer.from_metadata(metadata, encode_plain=lambda text: [len(text)])
    assert tokenizer.encode("abc<tool>de") == [3, TOOL, 2]


def test_bad_arguments(tokenizer):
    for arguments in [(b"x",), ("\ud800",), ("x", False, "control")]:
        with pytest.raises(InvalidRequestError):
            tokenizer.encode(*arguments)
    for ids in [[-1], [263], [1.0], [True], "ab", 5, np.ones((2, 2), int)]:
        with pytest.raises(InvalidRequestError):
            tokenizer.decode(ids)


def test_decoder_holds_back_an_unfinished_character(tokenizer):
    decoder = TextDecoder(tokenizer)
    assert [decoder.push(token) for token in (0xF0, 0x9F, 0x8C, 0xB5, END, TOOL)] == ["", "", "", "🌵", "", "<tool>"]
    assert [decoder.push(0xF0), decoder.push(0x9F), decoder.push(0x8C), decoder.finish()] == ["", "", "", "\ufffd"]


@given(st.lists(st.integers(0, 262) | st.sampled_from([0xE0, 0xED, 0xF0, 0xA0, 0x80])))
def test_decoded_pieces_join_to_the_whole(tokenizer, ids):
    decoder = TextDecoder(tokenizer, keep_control=True)
    assert "".join(map(decoder.push, ids)) + decoder.finish() == tokenizer.decode(ids)
