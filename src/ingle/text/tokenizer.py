"""Text to token ids and back, from a GGUF file's header alone."""

import os
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Literal, Self

import numpy as np

from ingle.base.errors import InvalidRequestError, ModelFileError, UnsupportedModelError
from ingle.gguf.header import read_metadata
from ingle.gguf.metadata import Metadata
from ingle.gguf.pretokenizers import PRE_TOKENIZERS
from ingle.gguf.sources import resolve
from ingle.text.encoders import Encoder, build_encoder
from ingle.text.specials import Permit, SpecialFinder
from ingle.text.vocabulary import Vocabulary

Special = Literal["none", "user_defined", "all"]

_ASCII_BLANKS = " \t\n\v\f\r"


class Tokenizer:
    """A model's tokenizer. Any number of threads may share one."""

    def __init__(self, vocabulary: Vocabulary, encode_plain: Encoder) -> None:
        metadata, model = vocabulary.metadata, vocabulary.model
        self._vocabulary = vocabulary
        self._encode_plain = encode_plain
        self._finder = SpecialFinder(vocabulary.specials)
        self.vocab_size: int = len(vocabulary.spellings)
        self.bos_id: int | None = vocabulary.bos_id
        self.eos_id: int | None = vocabulary.eos_id
        self.end_ids: frozenset[int] = vocabulary.end_ids
        self.control_ids: frozenset[int] = vocabulary.control_ids
        self.special_tokens: Mapping[str, int] = MappingProxyType(vocabulary.specials)

        family = PRE_TOKENIZERS.get(metadata.string("tokenizer.ggml.pre", "")) if model == "gpt2" else None
        usual_bos = family.adds_bos if family else model == "llama"
        self.add_bos: bool = _adds(metadata, "bos", self.bos_id, usual_bos, always=model in ("bert", "gemma4"))
        self.add_eos: bool = _adds(metadata, "eos", self.eos_id, model == "t5", always=model == "bert")
        self._leading_space = model == "bert" or metadata.flag("tokenizer.ggml.add_space_prefix", model == "llama")

        # Some vocabularies list runs of blanks as user-defined tokens. They are ordinary text in all but name.
        self._blank_ids = {i for text, i in vocabulary.specials.items() if text.isspace()} - self.control_ids
        # Phi-3's markers swallow the blanks after them. Files record that nowhere but in the model's name.
        is_phi3 = any(mark in metadata.string("general.name", "").lower() for mark in ("phi-3", "phi3"))
        keeps_blanks = ("<unk>", "<s>", "<|endoftext|>")
        self._swallowing_ids = {i for text, i in vocabulary.specials.items() if is_phi3 and text not in keeps_blanks}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The tokenizer of any source that `ingle.load` accepts. No weights are read."""
        return cls.from_metadata(read_metadata(resolve(path)))

    @classmethod
    def from_metadata(cls, metadata: Metadata, encode_plain: Encoder | None = None) -> Self:
        """`encode_plain`, if given, encodes the text between special tokens: for vocabularies that ingle lacks."""
        model = metadata.string("tokenizer.ggml.model")
        if model in ("none", "no_vocab", "rwkv"):  # RWKV spells its tokens in a way of its own
            raise UnsupportedModelError(f"the tokenizer {model!r} is not supported")
        vocabulary = Vocabulary(metadata)
        return cls(vocabulary, encode_plain or build_encoder(vocabulary))

    def encode(
        self, text: str, add_special: bool = False, special: Special = "user_defined", *, strict: bool = True
    ) -> list[int]:
        """The ids of `text`, between the BOS and EOS that the file asks for if `add_special` is true.

        `special` says which special tokens are recognised in the text: "none" (for untrusted text),
        "user_defined" (not control tokens) or "all". A byte that has no token is an error;
        `strict=False` leaves it out, as llama.cpp does.
        """
        _check_text(text)
        if special == "none":
            ids = list(self._encode_plain(text)) if text else []
        elif special == "user_defined":
            ids = self._encode(text, lambda _start, _end, token: token not in self.control_ids)
        elif special == "all":
            ids = self._encode(text, lambda _start, _end, _token: True)
        else:
            raise InvalidRequestError(f"special must be 'none', 'user_defined' or 'all', not {special!r}")
        ids = self._without_gaps(ids, text, strict)
        if add_special and self.add_bos and self.bos_id is not None:
            ids.insert(0, self.bos_id)
        if add_special and self.add_eos and self.eos_id is not None:
            ids.append(self.eos_id)
        return ids

    def encode_parts(self, parts: Iterable[tuple[str, bool]]) -> list[int]:
        """Encodes the joined texts strictly, recognising a special token only where all of it is in trusted parts."""
        parts = list(parts)
        text = "".join(text for text, _ in parts)
        _check_text(text)
        trust = b"".join((b"\1" if trusted else b"\0") * len(text) for text, trusted in parts)
        ids = self._encode(text, lambda start, end, token: 0 not in trust[start:end] or token in self._blank_ids)
        return self._without_gaps(ids, text, strict=True)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, special tokens included. Bytes that are not valid UTF-8 become U+FFFD."""
        try:
            tokens = iter(ids)
        except TypeError:
            raise InvalidRequestError(f"ids must be a sequence of token ids, not {type(ids).__name__}") from None
        text = b"".join(map(self.token_bytes, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self._leading_space else text

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text. This may be part of a character."""
        if isinstance(token_id, bool) or not isinstance(token_id, (int, np.integer)):
            raise InvalidRequestError(f"a token id must be an integer, not {type(token_id).__name__}")
        if not 0 <= (token := int(token_id)) < self.vocab_size:
            raise InvalidRequestError(f"the token id {token} is outside the vocabulary of {self.vocab_size} tokens")
        return self._vocabulary.token_bytes(token)

    def _without_gaps(self, ids: list[int], text: str, strict: bool) -> list[int]:
        if min(ids, default=0) >= 0:
            return ids
        if strict:
            culprits = [c for c in sorted(set(text)) if min(self._encode_plain(c), default=0) < 0]
            names = ", ".join(f"U+{ord(character):04X}" for character in culprits[:16]) or "part of the text"
            raise InvalidRequestError(f"this model's vocabulary cannot spell {names}: remove or escape it")
        return [token for token in ids if token >= 0]

    def _encode(self, text: str, permit: Permit) -> list[int]:
        ids: list[int] = []
        position, swallowing = 0, False
        for start, end, token in (*self._finder.find(text, permit), (len(text), len(text), None)):
            if plain := text[position:start].lstrip(_ASCII_BLANKS if swallowing else ""):
                ids += self._encode_plain(plain)
            if token is not None:
                ids.append(token)
            position, swallowing = end, token in self._swallowing_ids
        return ids


def _adds(metadata: Metadata, name: str, token: int | None, usual: bool, always: bool) -> bool:
    asked = metadata.flag(f"tokenizer.ggml.add_{name}_token", None)
    if asked and token is None:
        raise ModelFileError(f"the model file asks for a {name.upper()} token but does not say which it is")
    return token is not None and (always or (usual if asked is None else asked))


def _check_text(text: str) -> None:
    if not isinstance(text, str):
        raise InvalidRequestError(f"text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"the text is not valid Unicode: character {error.start} is a surrogate") from None
