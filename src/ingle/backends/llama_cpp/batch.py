"""A `llama_batch` over NumPy arrays, so that filling it costs a few slice assignments."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingle.backends.llama_cpp.library import bindings, complaints
from ingle.backends.protocol import CacheFull
from ingle.base.errors import OutOfMemoryError, StateError

_NO_ROOM, _NO_MEMORY = 1, -2  # results of llama_decode


class Span(NamedTuple):
    slot: int  # llama.cpp's sequence id
    start: int
    tokens: Sequence[int]
    outputs: int


class Batch:
    def __init__(self, capacity: int) -> None:
        self._llama = bindings()
        self.capacity = capacity
        self._tokens, self._positions, self._slots = np.zeros((3, capacity), np.int32)
        self._wanted = np.zeros(capacity, np.int8)
        self._arrays: dict[str, NDArray[Any]] = {  # the structure only points at these
            "token": self._tokens,
            "pos": self._positions,
            "n_seq_id": np.ones(capacity, np.int32),
            "seq_id": self._slots.ctypes.data + self._slots.itemsize * np.arange(capacity, dtype=np.uintp),
            "logits": self._wanted,
        }
        self._structure = self._llama.llama_batch()
        pointer_types = dict(self._structure._fields_)
        for name, array in self._arrays.items():
            setattr(self._structure, name, ctypes.cast(array.ctypes.data, pointer_types[name]))

    def run(self, context: Any, spans: Iterable[Span]) -> None:
        """The spans are valid and fit. After `CacheFull` the context is as it was."""
        end = 0
        for slot, start, tokens, outputs in spans:
            begin, end = end, end + len(tokens)
            self._tokens[begin:end] = tokens
            self._positions[begin:end] = np.arange(start, start + len(tokens))
            self._slots[begin:end] = slot
            self._wanted[begin : end - outputs] = False
            self._wanted[end - outputs : end] = True
        self._structure.n_tokens = end
        with complaints() as reasons:
            result = self._llama.llama_decode(context, self._structure)
        if result == _NO_ROOM:
            raise CacheFull
        if result:
            kind = OutOfMemoryError if result == _NO_MEMORY else StateError
            raise kind(f"llama.cpp failed to run {end} tokens (status {result}): {'; '.join(reasons)}")
