"""The kernel calls of one step and the buffers between them, laid out once and before any memory exists."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ingle.base.errors import UnsupportedModelError
from ingle.devices.cpu import records
from ingle.devices.cpu.jit.library import Kernel
from ingle.devices.cpu.memory import Place, Region, round_up
from ingle.devices.cpu.program import Argument, Operation
from ingle.devices.cpu.weights import Weights
from ingle.graph.ops import POSITION_AXES

MAX_OUTPUTS = 64
ALIGNMENT = 16  # floats in the widest register

# Some calls run only in the steps that need them: those of a LoRA adapter (by its index), and those for given inputs.
type Feature = int | str
GIVEN_EMBEDDINGS, GIVEN_POSITIONS = "embeddings", "positions"


def kernel(module: str, factory: str, *settings: str | int) -> Kernel:
    return Kernel(f"ingle.devices.cpu.kernels.{module}", factory, settings)


def require_whole_registers(size: int, what: str) -> None:
    if size % ALIGNMENT:
        raise UnsupportedModelError(f"the native backend needs {what} to be a multiple of {ALIGNMENT}, not {size}")


@dataclass(frozen=True)
class Batch:
    """A number of rows that changes from step to step."""

    place: Place  # its record (see `records`), which begins with that number
    capacity: int
    sources: Place | None = None  # for each row, the token's row that it stands for; None if they are the same


@dataclass(frozen=True)
class Rows:
    """float32 [batch, width]."""

    place: Place
    width: int
    stride: int  # in floats
    batch: Batch
    first_column: int = 0  # within the buffer

    @property
    def buffer(self) -> int:
        """Its offset in the plan's working memory."""
        return self.place.offset - 4 * self.first_column

    def overlaps(self, other: Rows) -> bool:
        start = max(self.first_column, other.first_column)
        return self.buffer == other.buffer and all(start < rows.first_column + rows.width for rows in (self, other))

    def with_batch(self, batch: Batch) -> Rows:
        return replace(self, batch=batch)

    def columns(self, start: int, width: int) -> Rows:
        assert 0 <= start <= start + width <= self.stride
        return replace(self, place=self.place + 4 * start, width=width, first_column=self.first_column + start)


@dataclass(frozen=True)
class Cache:
    """One layer's share of every page of the KV cache. Later layers may attend to it too."""

    heads: int
    key_size: int
    value_size: int
    padded_value_size: int
    window: int  # a query sees itself and the tokens before it, this many in all; 0 for no limit
    arguments: dict[str, int]  # what tells a kernel where the share is


class Plan:
    def __init__(self, weights: Weights, batch_size: int) -> None:
        self.isa, self.weights, self.work = weights.isa, weights, Region()
        self.results: dict[str, Rows] = {}  # the graph's outputs
        self.operations: list[Operation] = []
        self.scratch_bytes = 0  # for each thread
        self._buffers: dict[tuple[str, int], Place] = {}
        self._activations: dict[int, list[Place]] = {}  # the buffers for rows, by size
        self._in_use: set[int] = set()
        self._features: dict[int, Feature] = {}  # by the index of the operation that needs it

        # What sequences keep. A page or a state holds the share of every layer, at the offsets reserved here.
        self.full_page, self.window_page, self.state = Region(), Region(), Region()
        self.window = 0
        self.caches: list[Cache] = []

        # Written by the caller before each step.
        self.step = self.integers("step", records.STEP_HEADER + batch_size * records.FEED_FIELDS)
        self.token_ids = self.integers("token ids", batch_size)
        self.given_positions = self.integers("given positions", batch_size * POSITION_AXES)

        # Written by the first operation.
        self.tokens = self.batch("tokens", batch_size)
        self.outputs = self.batch("outputs", batch_size, self.integers("output rows", batch_size))
        self.logits = self.batch("logits", min(batch_size, MAX_OUTPUTS), self.outputs.sources)
        self.feeds, self.positions = self.integers("feeds", batch_size), self.integers("positions", batch_size)
        self.slot_capacity = batch_size + records.SPARE_SLOTS
        self.tasks = self.integers("tasks", 1 + self.slot_capacity * records.TASK_FIELDS)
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
        self.call(kernel("planning", "commit"), 1, self.step + 8 * records.STEP_FRESH_PAGES, step=self.step)

    def call(self, code: Kernel, units: int, count: Place | None, /, **arguments: Argument | Rows) -> None:
        """Rows named `x` become the kernel's parameters `x` and `x_stride`."""
        plain: dict[str, Argument] = {}
        for name, value in arguments.items():
            plain |= {name: value.place, f"{name}_stride": value.stride} if isinstance(value, Rows) else {name: value}
        self.operations.append(Operation(code, units, count, plain))

    @contextmanager
    def only_for(self, feature: Feature) -> Iterator[None]:
        """The calls that are made in the block are left out of steps without this feature."""
        start = len(self.operations)
        yield
        self._features |= dict.fromkeys(range(start, len(self.operations)), feature)

    def operations_for(self, features: Collection[Feature]) -> list[Operation]:
        skipped = {index for index, feature in self._features.items() if feature not in features}
        return [operation for index, operation in enumerate(self.operations) if index not in skipped]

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
        return Batch(self.integers(name, records.BATCH_HEADER + segments * records.SEGMENT_FIELDS), capacity, sources)

    def input_embeddings(self, width: int) -> Rows:
        """Written by the caller, after a record of how many there are and which tokens they belong to."""
        capacity = self.tokens.capacity
        record = self.integers("given rows", 1 + capacity)
        given = Batch(record, capacity, sources=record + 8)
        return Rows(self.buffer("given embeddings", 4 * width * capacity), width, width, given)

    def rows(self, width: int, batch: Batch) -> Rows:
        """A buffer that nothing else uses until it is recycled."""
        # Room for whole panels, and a little more so that rows do not all fall into the same sets of the CPU's cache.
        stride = round_up(width, 64) + ALIGNMENT
        size = 4 * stride * batch.capacity
        buffers = self._activations.setdefault(size, [])
        if not (place := next((place for place in buffers if place.offset not in self._in_use), None)):
            buffers.append(place := self.work.reserve(size))
        self._in_use.add(place.offset)
        return Rows(place, width, stride, batch)

    def recycle_all_but(self, live: Iterable[Rows]) -> None:
        self._in_use = {rows.buffer for rows in live}
