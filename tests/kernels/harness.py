"""Runs a hand-made graph on one instruction set."""

from dataclasses import dataclass

import numpy as np
import pytest

from ingle.backends.budgets import Budget
from ingle.backends.native.sequences import Sequences, Stored
from ingle.backends.protocol import Feed
from ingle.gguf.reader import Tensor
from ingle.gguf.types import BY_NAME
from ingle.jit import isa, library
from ingle.jit.memory import Memory
from ingle.jit.pool import SERVE, Pool
from ingle.jit.program import Program
from ingle.kernels import tables
from ingle.kernels.weights import PACK

every_isa = pytest.mark.parametrize("isa", isa.supported(), ids=lambda each: each.name)


@dataclass(eq=False)
class RawFile:
    """Stands in for a model file that holds one tensor."""

    data: np.ndarray

    def read_into(self, tensor, start, buffer):
        view = memoryview(buffer).cast("B")
        view[:] = self.data.tobytes()[start : start + len(view)]


def matrix_from(graph, data, type_name, *shape, stack=1):
    return graph.weights.matrix(RawFile(data), [Tensor("w", shape, BY_NAME[type_name], 0, 0)], stack)


def constant(graph, values):
    return graph.weights.array(values.nbytes, lambda: values)


class Machine:
    """`machine[rows]` is a buffer's contents. Use it in a `with` block."""

    def __init__(self, graph, threads=2):
        code = library.load([SERVE, PACK, *(operation.kernel for operation in graph.operations)], graph.isa, 2)
        self.graph, self.memory = graph, Memory(graph.work, beside=graph.weights.load(code, 1))
        self.program = Program(graph.operations, code, self.memory)
        self.pool = Pool(code[SERVE], threads, graph.scratch_bytes)
        self.sequences = Sequences(graph, Budget(1 << 28, 1 << 28))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.pool.close()

    def __getitem__(self, rows):
        return self.memory.array(rows.place, np.float32, rows.batch.capacity, rows.stride)[:, : rows.width]

    def new_sequence(self):
        return self.sequences.add(Stored(np.zeros(0, np.float32)))

    def step(self, *feeds):
        table, token_ids = [len(feeds), 1, 0, 0], []
        for feed, stored in zip(feeds, self.sequences.extend(feeds), strict=True):
            (full, window, states), count = stored.tables, len(feed.tokens)
            table += len(token_ids), count, stored.length - count, feed.outputs, full, window, feed.draft, states, 0
            token_ids += feed.tokens
        assert len(table) == tables.STEP_HEADER + len(feeds) * tables.FEED_FIELDS
        self.memory.array(self.graph.step, np.int64, len(table))[:] = table
        self.memory.array(self.graph.token_ids, np.int64, len(token_ids))[:] = token_ids
        self.pool.run(self.program)

    def run(self, token_ids):
        """One step of a new sequence."""
        self.step(Feed(self.new_sequence(), list(token_ids), 0))
