"""The operations of one step and the buffers between them, laid out once and before any memory exists."""

from dataclasses import dataclass, replace

from ingle.errors import UnsupportedModelError
from ingle.jit.isa import InstructionSet
from ingle.jit.library import Kernel
from ingle.jit.memory import Place, Region, round_up
from ingle.jit.program import Argument, Operation
from ingle.kernels import tables as t
from ingle.kernels.weights import Weights

MAX_OUTPUTS = 64
ALIGNMENT = 16  # floats in the widest register


def kernel(module: str, factory: str, *settings: str | int) -> Kernel:
    return Kernel(f"ingle.kernels.code.{module}", factory, settings)


def require_whole_registers(size: int, what: str) -> None:
    if size % ALIGNMENT:
        raise UnsupportedModelError(f"the native backend needs {what} to be a multiple of {ALIGNMENT}, not {size}")


@dataclass(frozen=True)
class Batch:
    """A number of rows that changes from step to step."""

    place: Place  # its record (see `tables`), which begins with that number
    capacity: int
    sources: Place | None = None  # for each row, the token's row that it stands for; None if they are the same


@dataclass(frozen=True)
class Rows:
    """float32 [batch, width]."""

    place: Place
    width: int
    stride: int  # in floats
    batch: Batch

    def columns(self, start: int, width: int) -> Rows:
        assert 0 <= start <= start + width <= self.stride
        return replace(self, place=self.place + 4 * start, width=width)


@dataclass(frozen=True)
class Cache:
    """One layer's share of every page. Later layers may attend to it too."""

    heads: int
    key_size: int
    value_size: int
    padded_value_size: int
    window: int  # a query sees itself and the tokens before it, this many in all; 0 for no limit
    arguments: dict[str, int]  # what tells a kernel where the share is


class Graph:
    def __init__(self, isa: InstructionSet, batch_size: int) -> None:
        self.isa, self.weights, self.work = isa, Weights(isa), Region()
        self.operations: list[Operation] = []
        self.scratch_bytes = 0  # for each thread
        self._buffers: dict[tuple[str, int], Place] = {}

        # What sequences keep. A page or a state holds the share of every layer, at the offsets reserved here.
        self.full_page, self.window_page, self.state = Region(), Region(), Region()
        self.window = 0
        self.caches: list[Cache] = []

        # Written by the caller before each step.
        self.step = self.integers("step", t.STEP_HEADER + batch_size * t.FEED_FIELDS)
        self.token_ids = self.integers("token ids", batch_size)

        # Written by the first operation.
        self.tokens = self.batch("tokens", batch_size)
        self.outputs = self.batch("outputs", batch_size, self.integers("output rows", batch_size))
        self.logits = self.batch("logits", min(batch_size, MAX_OUTPUTS), self.outputs.sources)
        self.feeds, self.positions = self.integers("feeds", batch_size), self.integers("positions", batch_size)
        self.slot_capacity = batch_size + t.SPARE_SLOTS
        self.tasks = self.integers("tasks", 1 + self.slot_capacity * t.TASK_FIELDS)
        self.slots = self.integers("slots", batch_size + 1)
        self.call(
            kernel("planning", "plan"),
            1,
            None,
            step=self.step,
            tokens=self.tokens.place,
            outputs=self.outputs.place,
            logits=self.logits.place,
            feeds=self.feeds,
            positions=self.positions,
            output_rows=self.outputs.sources,
            tasks=self.tasks,
            slots=self.slots,
        )
        self.call(kernel("planning", "commit"), 1, self.step + 8 * t.STEP_FRESH_PAGES, step=self.step)

    def call(self, code: Kernel, units: int, count: Place | None, /, **arguments: Argument | Rows) -> None:
        """Rows named `x` become the kernel's parameters `x` and `x_stride`."""
        plain: dict[str, Argument] = {}
        for name, value in arguments.items():
            plain |= {name: value.place, f"{name}_stride": value.stride} if isinstance(value, Rows) else {name: value}
        self.operations.append(Operation(code, units, count, plain))

    def need_scratch(self, size: int) -> None:
        self.scratch_bytes = max(self.scratch_bytes, size)

    def buffer(self, name: str, size: int) -> Place:
        """The same name and size give the same memory, which is how layers come to share theirs."""
        if (name, size) not in self._buffers:
            self._buffers[name, size] = self.work.reserve(size)
        return self._buffers[name, size]

    def integers(self, name: str, count: int) -> Place:
        return self.buffer(name, 8 * count)

    def batch(self, name: str, capacity: int, sources: Place | None = None, segments: int = 1) -> Batch:
        return Batch(self.integers(name, t.BATCH_HEADER + segments * t.SEGMENT_FIELDS), capacity, sources)

    def rows(self, name: str, width: int, batch: Batch) -> Rows:
        # Room for whole panels, and a little more so that rows do not all fall into the same sets of the cache.
        stride = round_up(width, 64) + ALIGNMENT
        return Rows(self.buffer(name, 4 * stride * batch.capacity), width, stride, batch)
