"""Turns ordinary text, which holds no special tokens, into ids: one encoder for each kind of vocabulary."""

import re
import string
import unicodedata
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import regex

from ingle.base.errors import ModelFileError, UnsupportedModelError
from ingle.gguf.metadata import Metadata
from ingle.gguf.pretokenizers import PRE_TOKENIZERS
from ingle.text.merging import merge
from ingle.text.vocabulary import BYTE_SPELLINGS, SPACE_MARK, Vocabulary

type Encoder = Callable[[str], Sequence[int]]  # a byte that has no token comes out as `~byte`, which is negative

_MEMO_ENTRIES = 1 << 16
_MEMO_PIECE_LENGTH = 32
_WORDPIECE_WORD_LENGTH = 100  # BERT's own limit: a longer word is unknown
_IDEOGRAPHS = (
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002b81f\U0002b920-\U0002ceaf"
    "\U0002f800-\U0002fa1f]"
)


def check_known(metadata: Metadata) -> None:
    """Raises `UnsupportedModelError` unless there is an encoder for the file's vocabulary. Builds nothing."""
    model, pre = metadata.string("tokenizer.ggml.model"), metadata.string("tokenizer.ggml.pre", None)
    if model not in _BUILDERS:
        raise UnsupportedModelError(f"the tokenizer {model!r} is not supported")
    if model == "gpt2" and pre is None:
        raise UnsupportedModelError("the model file names no pre-tokenizer in tokenizer.ggml.pre: convert it again")
    if model == "gpt2" and pre not in PRE_TOKENIZERS:
        raise UnsupportedModelError(f"the pre-tokenizer {pre!r} is not supported")
    if metadata.string("tokenizer.ggml.metaspace.prepend_scheme", "never") == "first":
        raise UnsupportedModelError("tokenizers that put a space only before the first word are not supported")


def build_encoder(vocabulary: Vocabulary) -> Encoder:
    check_known(vocabulary.metadata)
    return _BUILDERS[vocabulary.model](vocabulary)


class _Memo(dict[str, Sequence[int]]):
    """Text repeats its words, so most cost one look-up. Bounded, and safe for threads: a race only repeats work."""

    def __init__(self, encode: Encoder) -> None:
        self._encode = encode

    def __missing__(self, piece: str) -> Sequence[int]:
        ids = self._encode(piece)
        if len(piece) <= _MEMO_PIECE_LENGTH >= len(ids):
            if len(self) >= _MEMO_ENTRIES:
                self.clear()
            self[piece] = tuple(ids)
        return ids


def _piecewise(pattern: str, encode_piece: Encoder) -> Encoder:
    """Cuts text into the pattern's matches and the gaps between them, and encodes each alone."""
    split, lookup = regex.compile(f"({pattern})", regex.VERSION1).split, _Memo(encode_piece).__getitem__
    # Releasing the GIL for each match would mean waiting for it after each match.
    return lambda text: list(chain.from_iterable(map(lookup, filter(None, split(text, concurrent=False)))))


class _Symbols:
    """Looks up merged symbols. One that is no token is spelt in byte tokens, where the vocabulary has them."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._ids = vocabulary.ids
        self._has_byte_tokens = vocabulary.model != "gpt2"

    def ids(self, symbols: list[bytes]) -> list[int]:
        try:
            return [self._ids[symbol] for symbol in symbols]
        except KeyError:
            return [token for symbol in symbols for token in self._spell(symbol)]

    def _spell(self, symbol: bytes) -> list[int]:
        if symbol in self._ids:
            return [self._ids[symbol]]
        if self._has_byte_tokens:
            return [self._ids.get(b"<0x%02X>" % byte, ~byte) for byte in symbol]
        return [self._ids.get(letter.encode(), ~BYTE_SPELLINGS.index(letter)) for letter in symbol.decode()]


def _merge_ranks(vocabulary: Vocabulary) -> dict[bytes, int]:
    merges = vocabulary.metadata.byte_strings("tokenizer.ggml.merges")
    return dict(zip(reversed(merges), reversed(range(len(merges))), strict=True))  # the first of duplicates counts


def _byte_level_bpe(vocabulary: Vocabulary) -> Encoder:
    patterns, whole_words, _ = PRE_TOKENIZERS[vocabulary.metadata.string("tokenizer.ggml.pre")]
    ranks, known, ids_of = _merge_ranks(vocabulary), vocabulary.ids, _Symbols(vocabulary).ids
    alphabet = [spelling.encode() for spelling in BYTE_SPELLINGS]

    def encode_word(word: str) -> Sequence[int]:
        symbols = [alphabet[byte] for byte in word.encode()]
        if whole_words and (token := known.get(b"".join(symbols))) is not None:
            return (token,)
        return ids_of(merge(symbols, ranks, b" "))

    encode: Encoder = encode_word
    for pattern in reversed(patterns):
        encode = _piecewise(pattern, encode)
    return encode


def _by_marked_words(vocabulary: Vocabulary, ranks: dict[bytes, int], glue: bytes) -> Encoder:
    """Merges characters across the whole text, with spaces spelt as marks.

    No merge crosses the gap before a mark unless some token has the character before it followed by a mark.
    Cutting at all other marks changes no result, and makes words that can be remembered.
    """
    spellings = b"\xff".join(vocabulary.ids).decode(errors="surrogateescape").replace("\udcff" + SPACE_MARK, "\udcff")
    sticky = {SPACE_MARK, *(before[-1:] for before in spellings.split(SPACE_MARK)[:-1])}
    word = rf"(?s:.)[^{SPACE_MARK}]*+(?:(?<=[{regex.escape(''.join(sorted(sticky)))}]){SPACE_MARK}[^{SPACE_MARK}]*+)*+"
    ids_of = _Symbols(vocabulary).ids
    encode = _piecewise(word, lambda piece: ids_of(merge([c.encode() for c in piece], ranks, glue)))
    return lambda text: encode(text.replace(" ", SPACE_MARK))


def _sentencepiece(vocabulary: Vocabulary) -> Encoder:
    scores = vocabulary.per_token("scores", 0)
    if np.isnan(scores).any():
        raise ModelFileError("the model file's key 'tokenizer.ggml.scores' holds values that are not numbers")
    costs = np.unique(-scores.astype(np.float64), return_inverse=True)[1].tolist()  # equal scores, equal ranks
    encode = _by_marked_words(vocabulary, {spelling: costs[i] for spelling, i in vocabulary.ids.items()}, b"")
    prefix = " " if vocabulary.metadata.flag("tokenizer.ggml.add_space_prefix", True) else ""
    return lambda text: encode(prefix + text)


def _character_bpe(vocabulary: Vocabulary) -> Encoder:
    """Gemma 4's: BPE over characters within each line. A run of line feeds that is a token is taken whole."""
    encode_line, known = _by_marked_words(vocabulary, _merge_ranks(vocabulary), b" "), vocabulary.ids

    def encode_piece(piece: str) -> Sequence[int]:
        return (known[piece.encode()],) if piece[0] == "\n" and piece.encode() in known else encode_line(piece)

    return _piecewise(r"\n+", encode_piece)


def _wordpiece(vocabulary: Vocabulary) -> Encoder:
    """BERT's. In GGUF a token that starts a word has a space mark before it, and one that continues has nothing."""
    lowercase = vocabulary.metadata.flag("tokenizer.ggml.normalizer.lowercase", True)
    strip_accents = vocabulary.metadata.flag("tokenizer.ggml.normalizer.strip_accents", lowercase)
    known, unknown = vocabulary.ids, vocabulary.unknown_id
    if unknown is None:
        raise ModelFileError("the model file lacks the key 'tokenizer.ggml.unknown_token_id'")

    def normalise(character: str) -> str:
        if character not in "\t\n\r" and (character == "\ufffd" or unicodedata.category(character) in "Cc Cf Co"):
            return ""
        parts = unicodedata.normalize("NFD", character) if strip_accents else character
        parts = "".join(c for c in parts if not (strip_accents and unicodedata.category(c) == "Mn"))
        return "".join(f" {c} " if _stands_alone(c) else c for c in (parts.lower() if lowercase else parts))

    def encode_word(word: str) -> Sequence[int]:
        if len(word) > _WORDPIECE_WORD_LENGTH:
            return (unknown,)
        ids, lead = [], SPACE_MARK
        while word:
            size = next((n for n in range(len(word), 0, -1) if (lead + word[:n]).encode() in known), 0)
            if not size or (not lead and word[0] == SPACE_MARK):
                return (unknown,)
            ids.append(known[(lead + word[:size]).encode()])
            word, lead = word[size:], ""
        return ids

    lookup = _Memo(encode_word).__getitem__

    def encode(text: str) -> Sequence[int]:
        words = text.translate({ord(character): normalise(character) for character in set(text)}).split()
        return list(chain.from_iterable(map(lookup, words)))

    return encode


def _stands_alone(character: str) -> bool:
    is_punctuation = character in string.punctuation or unicodedata.category(character).startswith("P")
    return is_punctuation or re.match(_IDEOGRAPHS, character) is not None


_BUILDERS = {"gpt2": _byte_level_bpe, "llama": _sentencepiece, "gemma4": _character_bpe, "bert": _wordpiece}
