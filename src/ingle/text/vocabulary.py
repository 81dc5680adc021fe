"""What a GGUF file says about its tokens: their spellings, their kinds, and which begin and end a text."""

import re
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from ingle.base.errors import ModelFileError
from ingle.gguf.metadata import Metadata

MAX_TOKENS = 1 << 21
MAX_SPECIAL_TOKEN_BYTES = 1024

SPACE_MARK = "▁"

# Byte-level vocabularies spell a printable byte as that character, and the others as U+0100 onwards, in order.
_UNPRINTABLE = (*range(33), *range(127, 161), 173)
BYTE_SPELLINGS = tuple(chr(256 + _UNPRINTABLE.index(b) if b in _UNPRINTABLE else b) for b in range(256))
_ESCAPED_BYTES = {ord(c): bytes([b]).decode(errors="surrogateescape") for b, c in enumerate(BYTE_SPELLINGS)}

# Published files often leave these unmarked, so they are known by their spelling, as in llama.cpp.
_END_MARKERS = """
    <|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|ifm|im_end|> <|end|> <|return|> <|call|> <|calls|> <|flush|>
    <|endoftext|> <|end_of_text|> <end_of_turn> <end_of_utterance> </s> <eos> <turn|> <|tool_response>
    <EOT> _<EOT> [EOT] [EOS] [e~[ <｜end▁of▁sentence｜>
    <|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD] <|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame> <|file_sep|>
"""
_INFILL_MARKERS = """
    <|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>
    <|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>
    <|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>
"""
_HARMONY_MARKERS = "<|start|> <|channel|> <|message|> <|constrain|>"
_END_KEYS = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        self.model = metadata.string("tokenizer.ggml.model")
        self.spellings = metadata.byte_strings("tokenizer.ggml.tokens")
        size = len(self.spellings)
        if not 0 < size <= MAX_TOKENS:
            raise ModelFileError(f"the model file has {size} tokens; a vocabulary has 1 to {MAX_TOKENS}")
        self.ids = dict(zip(self.spellings, range(size), strict=True))
        kinds = self.per_token("token_type", Kind.NORMAL).copy()
        if kinds.dtype.kind not in "iu":
            raise ModelFileError("the model file's key 'tokenizer.ggml.token_type' must hold integers")

        first, last, unknown = {"llama": (1, 2, 0), "bert": (101, 102, 100)}.get(self.model, (None, None, None))
        self.bos_id = self._named_id("bos", first)
        self.eos_id = self._named_id("seperator" if self.model == "bert" else "eos", last)  # spelt so in GGUF
        self.unknown_id = self._named_id("unknown", unknown)
        named_ends = {self.eos_id, *(self._named_id(name, None) for name in _END_KEYS)}
        self.end_ids = frozenset(self._mark_by_spelling(kinds, {i for i in named_ends if i is not None}))

        self.kinds: list[int] = kinds.tolist()
        self.control_ids = frozenset(np.flatnonzero(np.isin(kinds, (Kind.CONTROL, Kind.UNKNOWN))).tolist())
        special_ids = sorted([*self.control_ids, *np.flatnonzero(kinds == Kind.USER_DEFINED).tolist()])
        if any(len(self.spellings[i]) > MAX_SPECIAL_TOKEN_BYTES for i in special_ids):
            raise ModelFileError(f"the model file has a special token of more than {MAX_SPECIAL_TOKEN_BYTES} bytes")
        self.specials = {self.spellings[i].decode(errors="replace"): i for i in special_ids if self.spellings[i]}
        for i in self.control_ids:  # from here on `ids` serves ordinary text, which must never yield one of these
            if self.ids.get(self.spellings[i]) == i:
                del self.ids[self.spellings[i]]

    def per_token(self, name: str, default: int) -> NDArray[np.generic]:
        key = f"tokenizer.ggml.{name}"
        values = self.metadata.array(key) if key in self.metadata else np.full(len(self.spellings), default)
        if len(values) < len(self.spellings):
            raise ModelFileError(f"the model file's key {key!r} has {len(values)} of {len(self.spellings)} values")
        return values[: len(self.spellings)]

    def token_bytes(self, token: int) -> bytes:
        spelling, kind = self.spellings[token], self.kinds[token]
        if kind == Kind.NORMAL:
            if self.model != "gpt2":
                return spelling.replace(SPACE_MARK.encode(), b" ")
            return spelling.decode(errors="replace").translate(_ESCAPED_BYTES).encode(errors="surrogateescape")
        if kind == Kind.BYTE and re.fullmatch(rb"<0x[0-9A-Fa-f]{2}>", spelling):
            return bytes([int(spelling[3:5], 16)])
        return spelling if Kind.UNKNOWN <= kind <= Kind.USER_DEFINED else b""

    def _named_id(self, name: str, default: int | None) -> int | None:
        key = f"tokenizer.ggml.{name}_token_id"
        token = self.metadata.integer(key, default)
        if token is not None and 0 <= token < len(self.spellings):
            return token
        if key not in self.metadata or token in (-1, 2**32 - 1):  # how converters have written "none"
            return None
        raise ModelFileError(f"the model file's key {key!r} is {token}, but there are {len(self.spellings)} tokens")

    def _mark_by_spelling(self, kinds: NDArray[np.generic], named_ends: set[int]) -> set[int]:
        """Corrects `kinds`, and returns all the tokens that end generation."""

        def present(markers: str) -> set[int]:
            return {self.ids[marker] for marker in markers.encode().split() if marker in self.ids}

        ends, visible = present(_END_MARKERS), present(_HARMONY_MARKERS)
        if present("<|return|> <|flush|>") and present("<|call|> <|calls|>"):  # here <|end|> only ends a channel
            visible |= present("<|end|>")
        if present("<|tool_response>"):  # in Gemma 4, </s> is an HTML tag
            ends -= present("</s>")
            kinds[list(present("</s>"))] = Kind.NORMAL
        kinds[list(ends | present(_INFILL_MARKERS))] = Kind.CONTROL
        kinds[list(visible)] = Kind.USER_DEFINED
        return (ends | named_ends) - present("<|end|>").intersection(visible)
