"""The values that traced code computes with. Each operation on one emits an LLVM instruction per register."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from ingle.devices.cpu.jit.isa import INSTRUCTION_SETS

ISA = INSTRUCTION_SETS[os.environ["INGLE_ISA"]]
LANES, VECTORS, PANEL = ISA.lanes, ISA.vectors, ISA.panel

INT8, INT16, INT32, INT64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOAT = ir.FloatType()
ELEMENTS = {"uint8": INT8, "uint16": INT16, "int32": INT32, "int64": INT64, "float32": FLOAT}

builder: ContextVar[Any] = ContextVar("builder")


def vector(element: Any, count: int = LANES) -> Any:
    return ir.VectorType(element, count)


def element_of(cell: Any) -> Any:
    return getattr(cell.type, "element", cell.type)


def shaped_like(cell: Any, element: Any) -> Any:
    return vector(element, cell.type.count) if isinstance(cell.type, ir.VectorType) else element


def call(name: str, result: Any, *cells: Any) -> Any:
    b = builder.get()
    signature = ir.FunctionType(result, [cell.type for cell in cells])
    return b.call(b.module.globals.get(name) or ir.Function(b.module, signature, name), cells)


def intrinsic(name: str, result: Any, *cells: Any) -> Any:
    """Calls one of LLVM's functions that are overloaded on the type of their operands."""
    kind = cells[-1].type
    prefix = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    return call(f"llvm.{name}.{prefix}{element_of(cells[-1]).intrinsic_name}", result, *cells)


def convert(cell: Any, element: Any) -> Any:
    """Between integer widths (signed), or from integer to float."""
    b, source = builder.get(), element_of(cell)
    if source == element:
        return cell
    change = b.sitofp if element == FLOAT else b.sext if element.width > source.width else b.trunc
    return change(cell, shaped_like(cell, element))


def splat(cell: Any) -> Any:
    b = builder.get()
    one = b.insert_element(vector(cell.type)(ir.Undefined), cell, INT32(0))
    return b.shuffle_vector(one, one, vector(INT32)(None))


def _operator(on_floats: str, on_integers: str, swapped: bool = False) -> Callable[[Any, Any], Any]:
    def emit(left: Any, right: Any) -> Any:
        return getattr(builder.get(), on_floats if element_of(left) == FLOAT else on_integers)(left, right)

    return lambda a, b: each(emit, b, a) if swapped else each(emit, a, b)


@dataclass
class Value:
    """A scalar, or a tile of registers: `cells[row][register]`, of float32 or int32 lanes.

    Operands broadcast as NumPy's do, over rows and registers, and a scalar fills every lane.
    Integers shift right without their sign.
    """

    cells: list[list[Any]]

    @property
    def only(self) -> Any:
        ((cell,),) = self.cells
        return cell

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", swapped=True)
    __and__, __or__, __xor__ = _operator("", "and_"), _operator("", "or_"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "lshr")


@dataclass
class Spread:
    """A tile of one register a row, where row r has `place[r * stride]` in every lane.

    Each row is read just before the instructions that use it, so that all of them together take one register.
    """

    place: Pointer
    rows: int
    stride: Any


def each(emit: Callable[..., Any], *operands: Any) -> Value:
    """Applies `emit` to the operands' cells, row by row, once they have one shape and one type."""
    heights = [len(o.cells) if isinstance(o, Value) else o.rows if isinstance(o, Spread) else 1 for o in operands]

    def row_of(operand: Any, r: int) -> Any:
        if isinstance(operand, Spread):
            return [splat(operand.place[operand.stride * r].only)]
        return operand.cells[r % len(operand.cells)] if isinstance(operand, Value) else operand

    return Value([_each_in_row(emit, [row_of(operand, r) for operand in operands]) for r in range(max(heights))])


def _each_in_row(emit: Callable[..., Any], operands: list[Any]) -> list[Any]:
    samples = [operand[0] for operand in operands if isinstance(operand, list)]
    tiled = any(isinstance(cell.type, ir.VectorType) for cell in samples)
    if any(element_of(cell) == FLOAT for cell in samples) or any(isinstance(operand, float) for operand in operands):
        element = FLOAT
    else:
        element = INT32 if tiled else max((cell.type for cell in samples), key=lambda kind: kind.width)

    def promoted(cell: Any) -> Any:
        cell = convert(cell, element)
        return splat(cell) if tiled and not isinstance(cell.type, ir.VectorType) else cell

    rows = [list(map(promoted, operand if isinstance(operand, list) else [element(operand)])) for operand in operands]
    return [emit(*(row[v % len(row)] for row in rows)) for v in range(max(map(len, rows)))]


def index_of(offset: Any) -> Any:
    return convert(offset.only, INT64) if isinstance(offset, Value) else INT64(offset)


@dataclass
class Pointer:
    """Adds and indexes in elements. The narrow elements are unsigned: they widen to int32 and are cut to fit."""

    address: Any
    dtype: str

    def __add__(self, offset: Any) -> Pointer:
        return Pointer(builder.get().gep(self.to(ELEMENTS[self.dtype]), [index_of(offset)]), self.dtype)

    def __getitem__(self, offset: Any) -> Value:
        return Value([[(self + offset).read(ELEMENTS[self.dtype])]])

    def __setitem__(self, offset: Any, value: Value) -> None:
        (self + offset).write(value.only)

    def to(self, kind: Any) -> Any:
        return builder.get().bitcast(self.address, kind.as_pointer())

    def read(self, kind: Any) -> Any:
        b = builder.get()
        cell = b.load(self.to(kind), align=1)
        return b.zext(cell, shaped_like(cell, INT32)) if self.dtype.startswith("u") else cell

    def write(self, cell: Any) -> None:
        cell = convert(cell, ELEMENTS[self.dtype])
        builder.get().store(cell, self.to(cell.type), align=1)
