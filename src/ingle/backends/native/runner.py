"""An active model: checks feeds, gives their sequences memory, and has the executor run the step."""

import ctypes
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ingle.backends.budgets import Budget
from ingle.backends.fingerprints import state_fingerprint
from ingle.backends.limits import check_step, check_tokens, plan_cache, require_memory
from ingle.backends.native.sequences import Sequences, SequenceState
from ingle.backends.protocol import CacheFull, Description, Feed, Inputs, Interrupted, Settings
from ingle.base import checks
from ingle.base.errors import ContextLengthError, InvalidRequestError, ModelFileError, UnsupportedModelError
from ingle.devices.cpu.executor import Executor
from ingle.devices.cpu.jit.library import Kernel, Loaded, source_digest
from ingle.devices.cpu.lowering.plan import GIVEN_EMBEDDINGS, GIVEN_POSITIONS, Feature, Plan
from ingle.devices.cpu.memory import Memory
from ingle.devices.cpu.records import StepHeader
from ingle.graph.ops import POSITION_AXES
from ingle.models.network import Network

MEAN, FIRST, LAST = 1, 2, 3  # values of `pooling_type`


class NativeRunner:
    chunk_unit = 12  # whole tiles, on every instruction set

    def __init__(
        self,
        net: Network,
        plan: Plan,
        about: Description,
        settings: Settings,
        code: Mapping[Kernel, Loaded],
        weights: Memory,
    ) -> None:
        self._net, self._adapter_names = net, list(settings.adapters)
        self.batch_size, self.max_outputs = plan.tokens.capacity, plan.logits.capacity
        self.context_length, pool_tokens = plan_cache(settings, about)
        for_one = Sequences.bytes_for_one(plan, self.context_length)
        purpose = f"a context of {self.context_length} in steps of {self.batch_size}"
        require_memory(for_one + plan.work.size, purpose, "lower context_length or batch_size")
        most = max(settings.cache_bytes or pool_tokens * max(1, about.cache_bytes_per_token), for_one)
        self._budget = Budget(most if settings.cache_bytes else for_one, most)
        self._sequences = sequences = Sequences(plan, self._budget)
        self.rewinds_anywhere = sequences.rewinds_anywhere
        self.checkpoint, self.reachable, self.snapshot = sequences.checkpoint, sequences.reachable, sequences.snapshot
        self.fork, self.trim, self.free = sequences.fork, sequences.trim, sequences.free
        self._source_digest = source_digest("graph/*.py", "models/*.py", "backends/native/*.py")

        self._executor = executor = Executor(plan, code, weights, settings.threads)
        self._hidden = executor.view(plan.results["hidden"])
        self._logits = executor.view(plan.results["logits"]) if about.generates else None
        self._outputs = 0  # of the last step
        self._stop: ctypes.c_int64 | None = None

    @cached_property
    def fingerprint(self) -> str:
        net = self._net
        files = [tensors.file for tensors in (net.tensors, *(adapter.tensors for adapter in net.adapters))]
        return state_fingerprint(
            files, self._adapter_names, self._executor.plan.isa.name, self._source_digest, net.context
        )

    @property
    def cache_bytes(self) -> int:
        return self._budget.limit

    def _scales(self, adapters: Mapping[str, float]) -> NDArray[np.float32]:
        if unknown := adapters.keys() - set(self._adapter_names):
            raise InvalidRequestError(f"no adapter named {min(unknown)!r} is loaded")
        return np.array([adapters.get(name, 0.0) for name in self._adapter_names], np.float32)

    def create(self, adapters: Mapping[str, float]) -> int:
        return self._sequences.add(SequenceState(self._scales(adapters)))

    def restore(self, snapshot: bytes, length: int, adapters: Mapping[str, float]) -> int:
        if not 0 <= length <= self.context_length:
            raise ModelFileError(f"a snapshot of {length} tokens does not fit in a context of {self.context_length}")
        return self._sequences.restore(snapshot, length, self._scales(adapters))

    def step(self, feeds: Sequence[Feed]) -> NDArray[np.float32]:
        return self.step_with(feeds, {})

    def step_with(self, feeds: Sequence[Feed], inputs: Mapping[int, Inputs]) -> NDArray[np.float32]:
        if self._logits is None:
            raise UnsupportedModelError("this model is an encoder: it embeds, and cannot generate")
        check_step(self, feeds, lambda sequence: self._sequences[sequence].length, self._net.vocab_size)
        return self._logits[: self._run(feeds, logits=True, features=self._give(feeds, inputs) if inputs else ())]

    def step_top_k(self, feeds: Sequence[Feed], k: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        checks.integer("k", k, 1, self._net.vocab_size)
        logits = self.step(feeds)
        ids = np.argpartition(logits, -k, axis=1)[:, -k:]
        ids = np.take_along_axis(ids, np.argsort(-np.take_along_axis(logits, ids, 1), axis=1), 1)
        return ids, np.take_along_axis(logits, ids, 1)

    def hidden_states(self) -> NDArray[np.float32]:
        return self._hidden[: self._outputs]

    def _give(self, feeds: Sequence[Feed], inputs: Mapping[int, Inputs]) -> list[Feature]:
        """Checks the inputs and hands them to the executor. Returns the features that the step then needs."""
        if unfed := inputs.keys() - {feed.sequence for feed in feeds}:
            raise InvalidRequestError(f"the sequence {min(unfed)} has inputs but no feed")
        rows, embeddings, positions, row = list[int](), [], [], 0
        for feed in feeds:
            given, count = inputs.get(feed.sequence, Inputs()), len(feed.tokens)
            for name, array, width in zip(given._fields, given, (self._net.width, POSITION_AXES), strict=True):
                if array is not None and array.shape != (count, width):
                    raise InvalidRequestError(f"{name} must have the shape {(count, width)}, not {array.shape}")
            if given.embeddings is not None:
                rows += range(row, row + count)
                embeddings.append(given.embeddings)
            as_text = np.outer(self._sequences[feed.sequence].length + np.arange(count), [1, 1, 1, 0])
            positions.append(as_text if given.positions is None else given.positions)
            row += count
        self._executor.give_positions(np.concatenate(positions))
        if not embeddings:
            return [GIVEN_POSITIONS]
        self._executor.give_embeddings(rows, np.concatenate(embeddings))
        return [GIVEN_POSITIONS, GIVEN_EMBEDDINGS]

    @contextmanager
    def until(self, stop: ctypes.c_int64) -> Iterator[None]:
        self._stop = stop
        try:
            yield
        finally:
            self._stop = None

    def _run(self, feeds: Sequence[Feed], logits: bool, features: Collection[Feature] = ()) -> int:
        """Returns the number of output rows."""
        records = self._sequences.extend(feeds)
        header = StepHeader(len(feeds), logits, *self._sequences.fresh_memory())
        if self._adapter_names:
            in_use = np.any([self._sequences[feed.sequence].adapters for feed in feeds], axis=0)
            features = [*features, *np.flatnonzero(in_use).tolist()]
        self._executor.run(header, records, [token for feed in feeds for token in feed.tokens], features, self._stop)
        if self._stop:
            raise Interrupted
        self._outputs = sum(feed.outputs for feed in feeds)
        return self._outputs

    def embed(self, texts: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        self._check_texts(texts)
        result = np.zeros((len(texts), self._hidden.shape[1]), np.float32)
        for group in _groups(texts, self.batch_size):
            with self._scratch_sequences(len(group)) as sequences:
                steps = [  # more than one only for a single long text
                    self._rows_to_pool(sequences, [texts[i][start : start + self.batch_size] for i in group])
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
                    pieces += self._rows_to_pool(sequences, [chunk])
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

    def _rows_to_pool(self, sequences: Sequence[int], chunks: Sequence[Sequence[int]]) -> list[NDArray[np.float32]]:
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
        self._executor.close()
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
