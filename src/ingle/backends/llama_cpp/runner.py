"""The active model: the Runner protocol's sequences, kept in the slots of a llama.cpp context."""

import struct
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingle.backends.limits import check_step, check_tokens, plan_cache
from ingle.backends.llama_cpp.batch import Span
from ingle.backends.llama_cpp.context import open_context
from ingle.backends.llama_cpp.embedder import Embedder
from ingle.backends.llama_cpp.weights import Weights
from ingle.backends.protocol import CacheFull, Description, Feed, Settings
from ingle.base.errors import InvalidRequestError, ModelFileError, StateError

_CHECKPOINTS = 4  # for each sequence
_SEAL = struct.Struct("<QI")  # a snapshot's length in tokens and its checksum: llama.cpp trusts the bytes after them


class _Mark(NamedTuple):
    """A way back for recurrent layers: their state after `start` tokens, and any tokens that can be run again."""

    start: int
    state: bytes
    tokens: Sequence[int] = ()


@dataclass
class _Sequence:
    slot: int
    adapters: Mapping[str, float]
    length: int = 0
    checkpoints: list[_Mark] = field(default_factory=list)
    last_step: _Mark | None = None

    def marks(self) -> list[_Mark]:
        return [*self.checkpoints, self.last_step] if self.last_step else self.checkpoints


class LlamaRunner:
    """Takes over what `owned` holds, and closes it last. `fingerprint` is given the number of cells."""

    def __init__(
        self,
        weights: Weights,
        settings: Settings,
        description: Description,
        fingerprint: Callable[[int], str],
        owned: ExitStack,
    ) -> None:
        self._fingerprint, self.cache_bytes = fingerprint, 0
        self._weights, self._generates = weights, description.generates
        self._sequences: dict[int, _Sequence] = {}
        self._ids = count()
        self._embedder = Embedder(weights, settings)
        owned.callback(self._embedder.close)
        self.context_length, cells = plan_cache(settings, description)
        self.chunk_unit = 128  # below this, llama.cpp loses more than a twentieth of its prefill rate
        self.batch_size, self.max_outputs, self.rewinds_anywhere = self.context_length, 0, True
        if self._generates:
            self._context = context = open_context(weights, settings, description, self.context_length, cells)
            owned.callback(context.close)
            self.context_length = min(self.context_length, context.cells)
            self.cache_bytes = context.cells * description.cache_bytes_per_token
            self.batch_size, self.max_outputs = context.batch_size, context.max_outputs
            self.rewinds_anywhere = not (context.recurrent or context.window)
            self._free_slots = list(range(context.slots))
        self._owned = owned.pop_all()
        self._closed = False

    @cached_property
    def fingerprint(self) -> str:
        return self._fingerprint(self._context.cells if self._generates else 0)

    def create(self, adapters: Mapping[str, float]) -> int:
        if self._closed or not self._generates:
            raise StateError("the runner is closed" if self._closed else "this model only embeds")
        if unknown := adapters.keys() - self._weights.adapters.keys():
            raise InvalidRequestError(f"the model has no adapter named {min(unknown)!r}")
        if not self._free_slots:
            raise CacheFull
        sequence = next(self._ids)
        scales = {name: scale for name, scale in sorted(adapters.items()) if scale}
        self._sequences[sequence] = _Sequence(self._free_slots.pop(0), scales)
        return sequence

    def step(self, feeds: Sequence[Feed]) -> NDArray[np.float32]:
        check_step(self, feeds, lambda sequence: self._get(sequence).length, self._weights.vocab_size)
        # A pass has one set of adapters, so a step takes a pass for each set among its sequences.
        passes: dict[object, list[Feed]] = {}
        for feed in feeds:
            passes.setdefault(tuple(self._sequences[feed.sequence].adapters.items()), []).append(feed)
        marks = {
            feed.sequence: self._mark(feed.sequence, feed.tokens) for feed in feeds if feed.draft or len(passes) > 1
        }
        try:
            blocks = [self._run(group) for group in passes.values()]
        except CacheFull:
            for feed in feeds:
                self._undo(self._sequences[feed.sequence], marks.get(feed.sequence))
            raise
        for feed in feeds:
            state = self._sequences[feed.sequence]
            state.length += len(feed.tokens)
            state.last_step = marks.get(feed.sequence) if feed.draft else None
        if len(blocks) == 1:
            return blocks[0]
        place = {feed.sequence: index for index, feed in enumerate(feeds)}
        owners = [place[feed.sequence] for group in passes.values() for feed in group for _ in range(feed.outputs)]
        return np.concatenate(blocks)[np.argsort(owners, kind="stable")]

    def checkpoint(self, sequence: int) -> None:
        state = self._get(sequence)
        if all(mark.start != state.length for mark in state.checkpoints) and (mark := self._mark(sequence, ())):
            state.checkpoints = [*state.checkpoints, mark][-_CHECKPOINTS:]

    def reachable(self, sequence: int, length: int) -> int:
        state = self._get(sequence)
        if length >= state.length:
            return state.length
        if self._context.recurrent:
            ends = (min(length, mark.start + len(mark.tokens)) for mark in state.marks() if mark.start <= length)
            return max(ends, default=0)
        return length if length > 0 and self._context.still_holds(state.slot, length) else 0

    def fork(self, sequence: int, length: int) -> int:
        source = self._get_reaching(sequence, length)
        fork = self.create(source.adapters)
        if length:
            state = self._sequences[fork]
            state.length, state.checkpoints, state.last_step = source.length, source.checkpoints, source.last_step
            self._context.share(source.slot, state.slot, length)
            try:
                self._rewind(state, length)
            except CacheFull:
                self.free(fork)
                raise
        return fork

    def trim(self, sequence: int, length: int) -> None:
        self._rewind(self._get_reaching(sequence, length), length)

    def free(self, sequence: int) -> None:
        slot = self._get(sequence).slot
        self._context.cut(slot, 0)
        del self._sequences[sequence]
        self._free_slots = sorted([*self._free_slots, slot])  # recurrent layers batch only neighbouring slots

    def snapshot(self, sequence: int) -> bytes:
        state = self._get(sequence)
        data = self._context.save(state.slot, recurrent_only=False)
        return _SEAL.pack(state.length, zlib.crc32(data)) + data

    def restore(self, snapshot: bytes, length: int, adapters: Mapping[str, float]) -> int:
        data = snapshot[_SEAL.size :]
        if not 0 <= length <= self.context_length or snapshot[: _SEAL.size] != _SEAL.pack(length, zlib.crc32(data)):
            raise ModelFileError(f"the saved state is damaged, or is not of {length} tokens that fit the context")
        sequence = self.create(adapters)
        state = self._sequences[sequence]
        try:
            self._context.load(state.slot, data, recurrent_only=False)
        except CacheFull:
            self.free(sequence)
            raise
        state.length = length
        return sequence

    def embed(self, texts: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        if self._closed:
            raise StateError("the runner is closed")
        for text in texts:
            check_tokens(text, 0, self.context_length, self._weights.vocab_size)
        return self._embedder.embed(texts)

    def close(self) -> None:
        self._closed = True
        self._sequences.clear()
        self._owned.close()

    def _get(self, sequence: int) -> _Sequence:
        if sequence not in self._sequences:
            raise InvalidRequestError(f"there is no sequence {sequence}")
        return self._sequences[sequence]

    def _get_reaching(self, sequence: int, length: int) -> _Sequence:
        if self.reachable(sequence, length) != length:
            raise InvalidRequestError(f"the sequence {sequence} cannot return to a length of {length}")
        return self._sequences[sequence]

    def _run(self, feeds: Sequence[Feed]) -> NDArray[np.float32]:
        states = [self._sequences[feed.sequence] for feed in feeds]
        spans = [
            Span(state.slot, state.length, feed.tokens, feed.outputs) for state, feed in zip(states, feeds, strict=True)
        ]
        return self._context.run(spans, states[0].adapters)

    def _mark(self, sequence: int, tokens: Sequence[int]) -> _Mark | None:
        if not self._context.recurrent:
            return None
        state = self._sequences[sequence]
        return _Mark(state.length, self._context.save(state.slot, recurrent_only=True), tuple(tokens))

    def _undo(self, state: _Sequence, mark: _Mark | None) -> None:
        """Drops whatever was run past the sequence's recorded length, or past the mark."""
        if mark:
            self._context.load(state.slot, mark.state, recurrent_only=True)
        self._context.cut(state.slot, mark.start if mark else state.length)

    def _rewind(self, state: _Sequence, length: int) -> None:
        if length == state.length:
            return
        usable = [mark for mark in state.marks() if mark.start <= length <= mark.start + len(mark.tokens)]
        mark = max(usable, key=lambda mark: mark.start, default=None)
        state.length = length
        self._undo(state, mark)
        if mark and mark.start < length:
            self._context.run([Span(state.slot, mark.start, mark.tokens[: length - mark.start], 0)], state.adapters)
        state.checkpoints = [kept for kept in state.checkpoints if kept.start <= length]
        if state.last_step:
            start, saved, tokens = state.last_step
            state.last_step = _Mark(start, saved, tokens[: length - start]) if start <= length else None
