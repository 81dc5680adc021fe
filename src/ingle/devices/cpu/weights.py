"""Plans where a file's tensors go in memory, and later packs them there. All of a model's plans share one copy."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingle.base.errors import UnsupportedModelError
from ingle.devices.cpu.jit.isa import InstructionSet
from ingle.devices.cpu.jit.library import Kernel, Loaded
from ingle.devices.cpu.layout import Layout, layout_of
from ingle.devices.cpu.memory import Memory, Place, Region, round_up
from ingle.devices.formats import formats
from ingle.gguf.reader import ModelFile, Tensor
from ingle.graph.weights import Constant, Weight

PACK = Kernel("ingle.devices.cpu.kernels.packing", "pack")
SLAB_BYTES = 1 << 19  # read and packed at a time, so that the packer finds it in the cache
JOB_BYTES = 1 << 23


@dataclass(frozen=True)
class Matrix:
    """Tensors of one type and width, one below the other and each padded to whole panels; or a stack of such."""

    place: Place
    format_name: str
    blocks: int  # in a row
    panels: int  # in one matrix of the stack
    starts: tuple[int, ...]  # each tensor's first row


@dataclass(frozen=True)
class _Rows:
    """Some rows of a tensor, to be packed at `place`."""

    file: ModelFile
    tensor: Tensor
    first: int
    count: int
    place: Place


class Weights:
    def __init__(self, isa: InstructionSet) -> None:
        self.isa, self.region = isa, Region()
        self._matrices: dict[tuple[Weight, ...], Matrix] = {}
        self._constants: dict[Constant, Place] = {}
        self._rows: list[_Rows] = []
        self._arrays: list[tuple[Place, Callable[[], NDArray[Any]]]] = []

    def array(self, size: int, compute: Callable[[], NDArray[Any]]) -> Place:
        """`size` bytes, which `compute` fills when the weights load."""
        place = self.region.reserve(size)
        self._arrays.append((place, compute))
        return place

    def constant(self, constant: Constant) -> Place:
        if constant not in self._constants:
            self._constants[constant] = self.array(4 * math.prod(constant.shape), constant.read)
        return self._constants[constant]

    def matrix(self, *parts: Weight) -> Matrix:
        """Asking again for the same parts costs no more memory."""
        if parts not in self._matrices:
            self._matrices[parts] = self._plan_matrix(parts)
        return self._matrices[parts]

    def _plan_matrix(self, parts: Sequence[Weight]) -> Matrix:
        tensor, stack = parts[0].tensor, parts[0].experts
        name = tensor.type.name
        if name not in formats():
            raise UnsupportedModelError(f"the native backend lacks {name}, the type of the tensor {tensor.name!r}")
        layout, panel = layout_of(name), self.isa.panel
        blocks = -(-parts[0].width // layout.format.block)
        *starts, total = accumulate((round_up(part.height, panel) for part in parts), initial=0)
        row_bytes = blocks * layout.size
        place = self.region.reserve(stack * total * row_bytes)
        self._rows += [
            _Rows(part.file, part.tensor, index * part.height, part.height, place + (index * total + start) * row_bytes)
            for index in range(stack)
            for part, start in zip(parts, starts, strict=True)
        ]
        return Matrix(place, name, blocks, total // panel, tuple(starts))

    def load(self, code: Mapping[Kernel, Loaded], threads: int) -> Memory:
        memory = Memory(self.region)
        for place, compute in self._arrays:
            values = compute()
            memory.array(place, values.dtype, *values.shape)[...] = values
        with ThreadPoolExecutor(threads) as executor:
            for _ in executor.map(lambda rows: self._pack(rows, memory, code[PACK]), self._jobs()):
                pass
        return memory

    def _jobs(self) -> Iterator[_Rows]:
        for rows in self._rows:
            row_bytes = _packed_row_bytes(rows.tensor)
            step = round_up(max(1, JOB_BYTES // row_bytes), self.isa.panel)
            for done in range(0, rows.count, step):
                count = min(step, rows.count - done)
                yield _Rows(rows.file, rows.tensor, rows.first + done, count, rows.place + done * row_bytes)

    def _pack(self, rows: _Rows, memory: Memory, pack: Loaded) -> None:
        tensor, panel = rows.tensor, self.isa.panel
        layout, columns = layout_of(tensor.type.name), tensor.shape[-1]
        blocks, row_bytes = -(-columns // layout.format.block), tensor.type.size_of(columns)
        step = min(round_up(max(1, SLAB_BYTES // row_bytes), panel), round_up(rows.count, panel))
        slab = _readable_past_end(step, row_bytes)
        moves, scratch = _moves(layout), np.empty(panel * 1024, np.uint8)  # no block is longer than that
        for done in range(0, rows.count, step):
            count = min(step, rows.count - done)
            rows.file.read_into(tensor, (rows.first + done) * row_bytes, slab[:count])
            slab[count:] = 0
            source = _as_described(slab, tensor, layout)
            pack.call(
                round_up(count, panel) // panel,
                scratch,
                source=source.ctypes.data,
                out=memory.address(rows.place + done * blocks * layout.size),
                blocks=blocks,
                block_bytes=source.shape[1] // blocks,
                packed_bytes=layout.size,
                moves=moves.ctypes.data,
                cells=len(layout.cells),
            )


def _packed_row_bytes(tensor: Tensor) -> int:
    layout = layout_of(tensor.type.name)
    return -(-tensor.shape[-1] // layout.format.block) * layout.size


def _readable_past_end(rows: int, row_bytes: int) -> NDArray[np.uint8]:
    """The packer reads whole 32-bit words."""
    return np.zeros(rows * row_bytes + 4, np.uint8)[:-4].reshape(rows, row_bytes)


def _as_described(slab: NDArray[np.uint8], tensor: Tensor, layout: Layout) -> NDArray[np.uint8]:
    """The rows as whole blocks of the form that their `Format` describes."""
    if layout.format.recode:
        slab = layout.format.recode(slab.reshape(-1, tensor.type.block_bytes)).reshape(len(slab), -1)
        row_bytes = slab.shape[1]
    elif tensor.shape[-1] % layout.format.block:
        row_bytes = _packed_row_bytes(tensor)
    else:
        return slab
    padded = _readable_past_end(len(slab), row_bytes)
    padded[:, : slab.shape[1]] = slab
    return padded


@cache
def _moves(layout: Layout) -> NDArray[np.uint32]:
    return np.array(layout.moves(), np.uint32)
