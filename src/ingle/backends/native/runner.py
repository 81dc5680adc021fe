"""An active model: turns feeds into the tables of a step, and runs it."""

import ctypes
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ingle.backends.budgets import Budget
from ingle.backends.fingerprints import state_fingerprint
from ingle.backends.limits import check_step, check_tokens, plan_cache, require_memory
from ingle.backends.native.sequences import Sequences, Stored
from ingle.backends.protocol import CacheFull, Description, Feed, Interrupted, Settings
from ingle.errors import ContextLengthError, InvalidRequestError, ModelFileError, UnsupportedModelError
from ingle.jit.library import Kernel, Loaded, source_digest
from ingle.jit.memory import Memory
from ingle.jit.pool import SERVE, Pool
from ingle.jit.program import Program
from ingle.kernels import tables as t
from ingle.kernels.graph import Rows
from ingle.models.network import Network

MEAN, FIRST, LAST = 1, 2, 3  # values of `pooling_type`


class NativeRunner:
    chunk_unit = 12  # whole tiles, on every instruction set

    def __init__(
        self, net: Network, about: Description, settings: Settings, code: Mapping[Kernel, Loaded], weights: Memory
    ) -> None:
        graph = net.graph
        self._net, self._code, self._adapter_names = net, code, list(settings.adapters)
        self.batch_size, self.max_outputs = graph.tokens.capacity, graph.logits.capacity
        self.context_length, pool_tokens = plan_cache(settings, about)
        for_one = Sequences.bytes_for_one(graph, self.context_length)
        purpose = f"a context of {self.context_length} in steps of {self.batch_size}"
        require_memory(for_one + graph.work.size, purpose, "lower context_length or batch_size")
        most = max(settings.cache_bytes or pool_tokens * max(1, about.cache_bytes_per_token), for_one)
        self._budget = Budget(most if settings.cache_bytes else for_one, most)
        self._sequences = sequences = Sequences(graph, self._budget)
        self.rewinds_anywhere = sequences.rewinds_anywhere
        self.checkpoint, self.reachable, self.snapshot = sequences.checkpoint, sequences.reachable, sequences.snapshot
        self.fork, self.trim, self.free = sequences.fork, sequences.trim, sequences.free
        self._source_digest = source_digest("models/*.py", "backends/native/*.py")

        self._memory = Memory(graph.work, beside=weights)
        self._step = self._memory.array(graph.step, np.int64, t.STEP_HEADER + self.batch_size * t.FEED_FIELDS)
        self._token_ids = self._memory.array(graph.token_ids, np.int64, self.batch_size)
        self._hidden = self._view(net.hidden)
        self._logits = self._view(net.logits) if net.logits else None
        self._stop: ctypes.c_int64 | None = None
        self._programs: dict[frozenset[int], Program] = {}
        self._pool = Pool(code[SERVE], settings.threads, graph.scratch_bytes)

    @cached_property
    def fingerprint(self) -> str:
        net = self._net
        files = [tensors.file for tensors in (net.tensors, *(adapter.tensors for adapter in net.adapters))]
        return state_fingerprint(files, self._adapter_names, net.graph.isa.name, self._source_digest, net.context)

    @property
    def cache_bytes(self) -> int:
        return self._budget.limit

    def _view(self, rows: Rows) -> NDArray[np.float32]:
        return self._memory.array(rows.place, np.float32, rows.batch.capacity, rows.stride)[:, : rows.width]

    def _scales(self, adapters: Mapping[str, float]) -> NDArray[np.float32]:
        if unknown := adapters.keys() - set(self._adapter_names):
            raise InvalidRequestError(f"no adapter named {min(unknown)!r} is loaded")
        return np.array([adapters.get(name, 0.0) for name in self._adapter_names], np.float32)

    def create(self, adapters: Mapping[str, float]) -> int:
        return self._sequences.add(Stored(self._scales(adapters)))

    def restore(self, snapshot: bytes, length: int, adapters: Mapping[str, float]) -> int:
        if not 0 <= length <= self.context_length:
            raise ModelFileError(f"a snapshot of {length} tokens does not fit in a context of {self.context_length}")
        return self._sequences.restore(snapshot, length, self._scales(adapters))

    def step(self, feeds: Sequence[Feed]) -> NDArray[np.float32]:
        if self._logits is None:
            raise UnsupportedModelError("this model is an encoder: it embeds, and cannot generate")
        check_step(self, feeds, lambda sequence: self._sequences[sequence].length, self._net.vocab_size)
        return self._logits[: self._run(feeds, logits=True)]

    @contextmanager
    def until(self, stop: ctypes.c_int64) -> Iterator[None]:
        self._stop = stop
        try:
            yield
        finally:
            self._stop = None

    def _run(self, feeds: Sequence[Feed], logits: bool) -> int:
        """Returns the number of output rows."""
        all_stored = self._sequences.extend(feeds)
        table, token_ids, outputs, in_use = (
            [len(feeds), logits, *self._sequences.fresh_memory()],
            list[int](),
            0,
            set[int](),
        )
        for feed, stored in zip(feeds, all_stored, strict=True):
            (full, window, states), count, scales = stored.tables, len(feed.tokens), 0
            if self._adapter_names:
                scales = stored.adapters.ctypes.data
                in_use.update(np.flatnonzero(stored.adapters).tolist())
            position = stored.length - count
            table += len(token_ids), count, position, feed.outputs, full, window, feed.draft, states, scales
            token_ids.extend(feed.tokens)
            outputs += feed.outputs
        self._step[: len(table)], self._token_ids[: len(token_ids)] = table, token_ids
        self._pool.run(self._program(frozenset(in_use)), self._stop)
        if self._stop:
            raise Interrupted
        return outputs

    def _program(self, adapters: frozenset[int]) -> Program:
        if adapters not in self._programs:
            idle = {i for adapter in self._net.adapters if adapter.index not in adapters for i in adapter.operations}
            operations = [operation for i, operation in enumerate(self._net.graph.operations) if i not in idle]
            self._programs[adapters] = Program(operations, self._code, self._memory)
        return self._programs[adapters]

    def embed(self, texts: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        self._check_texts(texts)
        result = np.zeros((len(texts), self._net.hidden.width), np.float32)
        for group in _groups(texts, self.batch_size):
            with self._scratch_sequences(len(group)) as sequences:
                steps = [  # more than one only for a single long text
                    self._hidden_states(sequences, [texts[i][start : start + self.batch_size] for i in group])
                    for start in range(0, len(texts[group[0]]), self.batch_size)
                ]
            result[group] = [self._pooled(pieces) for pieces in zip(*steps, strict=True)]
        return result

    def embed_in_steps(self, text: Sequence[int], step_tokens: int) -> Generator[int, None, NDArray[np.float32]]:
        self._check_texts([text])
        size = step_tokens if self._net.causal else len(text)  # an encoder's tokens all see each other
        pieces: list[NDArray[np.float32]] = []
        with self._scratch_sequences(1) as sequences:
            while chunk := text[len(pieces) * size :][:size]:
                try:
                    pieces += self._hidden_states(sequences, [chunk])
                except CacheFull:
                    yield 0
                else:
                    if len(pieces) * size < len(text):
                        yield size
        return self._pooled(pieces)

    @property
    def _pooling(self) -> int:
        return self._net.metadata.integer(self._net.key("pooling_type"), 0) or (LAST if self._net.causal else MEAN)

    def _check_texts(self, texts: Sequence[Sequence[int]]) -> None:
        if self._pooling not in (MEAN, FIRST, LAST):
            raise UnsupportedModelError(f"the native backend lacks the pooling type {self._pooling}")
        for text in texts:
            check_tokens(text, 0, self.context_length, self._net.vocab_size)
            if not self._net.causal and len(text) > self.batch_size:
                raise ContextLengthError(f"{len(text)} tokens do not fit in this encoder's batch of {self.batch_size}")

    @contextmanager
    def _scratch_sequences(self, count: int) -> Iterator[list[int]]:
        sequences = [self.create({}) for _ in range(count)]
        try:
            yield sequences
        finally:
            for sequence in sequences:
                self.free(sequence)

    def _hidden_states(self, sequences: Sequence[int], chunks: Sequence[Sequence[int]]) -> list[NDArray[np.float32]]:
        """One step, and the rows of each chunk that pooling needs."""
        only_last = self._pooling == LAST
        feeds = [Feed(s, chunk, 1 if only_last else len(chunk)) for s, chunk in zip(sequences, chunks, strict=True)]
        rows = self._hidden[: self._run(feeds, logits=False)].copy()
        return np.split(rows, np.cumsum([feed.outputs for feed in feeds[:-1]], dtype=int))

    def _pooled(self, pieces: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        rows = np.concatenate(pieces)
        pooled = rows.mean(0, np.float64) if self._pooling == MEAN else rows[0 if self._pooling == FIRST else -1]
        return np.asarray(pooled, np.float32)

    def close(self) -> None:
        self._pool.close()
        budget = self._budget
        vars(self).clear()  # the last references to the memory
        budget.release()


def _groups(texts: Sequence[Sequence[int]], limit: int) -> list[list[int]]:
    groups: list[list[int]] = []
    room = 0
    for index, text in enumerate(texts):
        if len(text) > room:
            groups.append([])
            room = limit
        groups[-1].append(index)
        room -= len(text)
    return groups
