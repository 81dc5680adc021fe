"""Runs a plan: owns its buffers and threads, writes each step's inputs, and makes the step's one native call."""

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from ingle.devices.cpu.jit import library
from ingle.devices.cpu.jit.library import Kernel, Loaded
from ingle.devices.cpu.lowering.plan import Feature, Plan, Rows
from ingle.devices.cpu.memory import Memory
from ingle.devices.cpu.program import Program
from ingle.devices.cpu.records import FEED_FIELDS, STEP_HEADER, FeedRecord, StepHeader
from ingle.devices.cpu.thread_pool import WORKER_LOOP, ThreadPool
from ingle.devices.cpu.weights import PACK
from ingle.graph.ops import POSITION_AXES


def load_kernels(plans: Sequence[Plan], processes: int) -> dict[Kernel, Loaded]:
    """All the machine code that packing the weights and running these plans needs."""
    kernels = [WORKER_LOOP, PACK, *(operation.kernel for plan in plans for operation in plan.operations)]
    return library.load(kernels, plans[0].isa, processes)


class Executor:
    def __init__(self, plan: Plan, code: Mapping[Kernel, Loaded], weights: Memory, threads: int) -> None:
        self.plan, self.code, self.memory = plan, code, Memory(plan.work, beside=weights)
        self.pool = ThreadPool(code[WORKER_LOOP], threads, plan.scratch_bytes)
        self._step = self.memory.array(plan.step, np.int64, STEP_HEADER + plan.tokens.capacity * FEED_FIELDS)
        self._token_ids = self.memory.array(plan.token_ids, np.int64, plan.tokens.capacity)
        self._programs: dict[frozenset[Feature], Program] = {}

    def view(self, rows: Rows) -> NDArray[np.float32]:
        return self.memory.array(rows.place, np.float32, rows.batch.capacity, rows.stride)[:, : rows.width]

    def give_embeddings(self, token_rows: Sequence[int], embeddings: NDArray[np.float32]) -> None:
        """For the next step that has the feature GIVEN_EMBEDDINGS."""
        given = self.plan.input_embeddings(embeddings.shape[1])
        self.memory.array(given.batch.place, np.int64, 1 + len(token_rows))[:] = len(token_rows), *token_rows
        self.view(given)[: len(embeddings)] = embeddings

    def give_positions(self, positions: NDArray[np.int64]) -> None:
        """Of all tokens, for the next step that has the feature GIVEN_POSITIONS."""
        self.memory.array(self.plan.given_positions, np.int64, len(positions), POSITION_AXES)[:] = positions

    def run(
        self,
        header: StepHeader,
        feeds: Sequence[FeedRecord],
        token_ids: Sequence[int],
        features: Iterable[Feature] = (),
        stop: ctypes.c_int64 | None = None,
    ) -> None:
        table = [*header, *chain.from_iterable(feeds)]
        self._step[: len(table)], self._token_ids[: len(token_ids)] = table, token_ids
        if (features := frozenset(features)) not in self._programs:
            self._programs[features] = Program(self.plan.operations_for(features), self.code, self.memory)
        self.pool.run(self._programs[features], stop)

    def close(self) -> None:
        self.pool.close()
