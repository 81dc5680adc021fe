"""Plans where a file's tensors go in memory, checking each one's shape, and later puts them there."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingle.errors import ModelFileError, UnsupportedModelError
from ingle.gguf.reader import ModelFile, Tensor
from ingle.jit.isa import InstructionSet
from ingle.jit.library import Kernel, Loaded
from ingle.jit.memory import Memory, Place, Region, round_up
from ingle.kernels.formats import formats
from ingle.kernels.layout import Layout, layout_of

PACK = Kernel("ingle.kernels.code.packing", "pack")
SLAB_BYTES = 1 << 19  # read and packed at a time, so that the packer finds it in the cache
JOB_BYTES = 1 << 23


class Tensors:
    """A file's tensors, and which have been used. One that nothing uses would silently change the model."""

    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self._unused = dict(file.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self.file.tensors

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise ModelFileError(f"{self.file.path} lacks the tensor {name!r}")
        return self.file.tensors[name].shape

    def take(self, name: str, *shape: int) -> Tensor:
        found = self.shape(name)
        if (1,) * (len(shape) - len(found)) + found != (1,) * (len(found) - len(shape)) + shape:
            raise ModelFileError(f"the tensor {name!r} in {self.file.path} has the shape {found}, not {shape}")
        self._unused.pop(name, None)
        return self.file.tensors[name]

    def floats(self, name: str, *shape: int) -> Callable[[], NDArray[np.float32]]:
        """Checks a small tensor now, and gives a function that reads it."""
        tensor = self.take(name, *shape)
        kind = tensor.type.name
        if kind not in ("F32", "F16", "BF16"):
            raise UnsupportedModelError(f"the tensor {name!r} has the type {kind}, where only floats are supported")

        def read() -> NDArray[np.float32]:
            raw = np.empty(shape, {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}[kind])
            self.file.read_into(tensor, 0, raw)
            return (raw.astype(np.uint32) << 16).view(np.float32) if kind == "BF16" else raw.astype(np.float32)

        return read

    def ignore(self, name: str) -> None:
        """For a tensor that is known to play no part in what is computed."""
        self._unused.pop(name, None)

    def require_all_used(self) -> None:
        if self._unused:
            names = ", ".join(map(repr, list(self._unused)[:5]))
            raise UnsupportedModelError(f"{self.file.path} has tensors that the native backend does not use: {names}")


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
        self._matrices: dict[tuple[ModelFile, tuple[Tensor, ...]], Matrix] = {}
        self._rows: list[_Rows] = []
        self._arrays: list[tuple[Place, Callable[[], NDArray[Any]]]] = []

    def array(self, size: int, compute: Callable[[], NDArray[Any]]) -> Place:
        """`size` bytes, which `compute` fills when the weights load."""
        place = self.region.reserve(size)
        self._arrays.append((place, compute))
        return place

    def matrix(self, file: ModelFile, tensors: Sequence[Tensor], stack: int = 1) -> Matrix:
        """Asking again for the same tensors costs no more memory."""
        key = file, tuple(tensors)
        if key not in self._matrices:
            self._matrices[key] = self._plan_matrix(file, tensors, stack)
        return self._matrices[key]

    def _plan_matrix(self, file: ModelFile, tensors: Sequence[Tensor], stack: int) -> Matrix:
        name = tensors[0].type.name
        if name not in formats():
            raise UnsupportedModelError(f"the native backend lacks {name}, the type of the tensor {tensors[0].name!r}")
        layout, panel = layout_of(name), self.isa.panel
        blocks = -(-tensors[0].shape[-1] // layout.format.block)
        heights = [math.prod(tensor.shape[:-1]) // stack for tensor in tensors]
        *starts, height = np.cumsum([0, *(round_up(rows, panel) for rows in heights)]).tolist()
        row_bytes = blocks * layout.size
        place = self.region.reserve(stack * height * row_bytes)
        self._rows += [
            _Rows(file, tensor, index * rows, rows, place + (index * height + start) * row_bytes)
            for index in range(stack)
            for tensor, rows, start in zip(tensors, heights, starts, strict=True)
        ]
        return Matrix(place, name, blocks, height // panel, tuple(starts))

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
