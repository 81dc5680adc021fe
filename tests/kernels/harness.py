"""Runs a plan on one instruction set."""

from dataclasses import dataclass

import numpy as np
import pytest

from ingle.backends.budgets import Budget
from ingle.backends.native.sequences import Sequences, SequenceState
from ingle.backends.protocol import Feed
from ingle.devices.cpu.executor import Executor, load_kernels
from ingle.devices.cpu.jit import isa
from ingle.devices.cpu.records import StepHeader
from ingle.gguf.reader import Tensor
from ingle.gguf.types import BY_NAME
from ingle.graph.weights import Weight

every_isa = pytest.mark.parametrize("isa", isa.supported(), ids=lambda each: each.name)


@dataclass(eq=False)
class RawFile:
    """Stands in for a model file that holds one tensor."""

    data: np.ndarray

    def read_into(self, tensor, start, buffer):
        view = memoryview(buffer).cast("B")
        view[:] = self.data.tobytes()[start : start + len(view)]


def weight_from(data, type_name, *shape, stack=1):
    return Weight(RawFile(data), Tensor("w", shape, BY_NAME[type_name], 0, 0), *shape[-2:], stack)


def matrix_from(plan, data, type_name, *shape, stack=1):
    return plan.weights.matrix(weight_from(data, type_name, *shape, stack=stack))


def constant(plan, values):
    return plan.weights.array(values.nbytes, lambda: values)


class Machine:
    """`machine[rows]` is a buffer's contents. Use it in a `with` block."""

    def __init__(self, plan, threads=2):
        code = load_kernels([plan], 2)
        self.executor = Executor(plan, code, plan.weights.load(code, 1), threads)
        self.sequences = Sequences(plan, Budget(1 << 28, 1 << 28))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.executor.close()

    def __getitem__(self, rows):
        return self.executor.view(rows)

    def new_sequence(self):
        return self.sequences.add(SequenceState(np.zeros(0, np.float32)))

    def step(self, *feeds):
        token_ids = [token for feed in feeds for token in feed.tokens]
        self.executor.run(StepHeader(len(feeds), 1, 0, 0), self.sequences.extend(feeds), token_ids)

    def run(self, token_ids):
        """One step of a new sequence."""
        self.step(Feed(self.new_sequence(), list(token_ids), 0))
