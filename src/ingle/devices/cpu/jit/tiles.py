"""The operations on tiles that read the same on every instruction set."""

from functools import reduce
from typing import Any

from llvmlite import ir

from ingle.devices.cpu.jit.tracing import F32, I32, I64, U16, Bytes, Tile, traced
from ingle.devices.cpu.jit.values import (
    ELEMENTS,
    FLOAT,
    INT8,
    INT32,
    INT64,
    LANES,
    Pointer,
    Spread,
    Value,
    builder,
    call,
    convert,
    each,
    element_of,
    intrinsic,
    shaped_like,
    splat,
    vector,
)

# A float this large has no bits below the point, and its low bits are the integer added to it, from -2**22 to 2**22.
ROUNDER = 1.5 * 2**23
ROUNDER_BITS = 0x4B400000


def _viewer(dtype: str) -> Any:
    def view(place: Any) -> Pointer:
        if isinstance(place, Pointer):
            return Pointer(place.address, dtype)
        return Pointer(builder.get().inttoptr(place.only, INT8.as_pointer()), dtype)

    return traced(view)


# Each takes a pointer or an integer address.
as_bytes, as_u16, as_i32, as_i64, as_f32 = map(_viewer, ("uint8", "uint16", "int32", "int64", "float32"))


@traced
def address_of(place: Bytes) -> Any:
    """0 for an optional argument that was left out."""
    return Value([[builder.get().ptrtoint(place.address, INT64)]])


@traced
def full(value: Any, rows: int = 1, registers: int = 1) -> Tile:
    cell = value.only if isinstance(value, Value) else (FLOAT if isinstance(value, float) else INT32)(value)
    return Value([[splat(cell)] * registers] * rows)


@traced
def load(place: Bytes | U16 | I32 | F32, registers: int = 1, rows: int = 1, stride: int = 0) -> Tile:
    kind = vector(ELEMENTS[place.dtype])
    return Value([[(place + stride * r + LANES * v).read(kind) for v in range(registers)] for r in range(rows)])


@traced
def store(place: Bytes | U16 | I32 | F32, tile: Tile, stride: int = 0) -> None:
    for r, row in enumerate(tile.cells):
        for v, cell in enumerate(row):
            (place + stride * r + LANES * v).write(cell)


def spread(place: I32 | F32, rows: int, stride: int) -> Tile:
    """Only for use as an operand beside a tile."""
    return Spread(place, rows, stride)


def gather(place: I32 | I64, byte_stride: int, registers: int) -> Tile:
    """Lane n has the element `n * byte_stride` bytes after `place`."""
    cells = [vector(INT32)(ir.Undefined)] * registers
    for n in range(registers * LANES):
        element = Pointer((as_bytes(place) + byte_stride * n).address, place.dtype)[0]
        cells[n // LANES] = builder.get().insert_element(cells[n // LANES], element.only, INT32(n % LANES))
    return Value([cells])


@traced
def prefetch(place: Bytes, size: int = 64) -> None:
    """Asks for `size` bytes to be brought into the first-level cache. Any address is safe."""
    for line in range(0, size, 64):
        call("llvm.prefetch.p0", ir.VoidType(), (as_bytes(place) + line).to(INT8), INT32(0), INT32(3), INT32(1))


@traced
def touch(place: Bytes) -> None:
    """A write that changes nothing."""
    builder.get().cmpxchg(place.address, INT8(0), INT8(0), "monotonic", "monotonic")


def _reinterpret(tile: Tile, element: Any) -> Tile:
    return each(lambda cell: builder.get().bitcast(cell, shaped_like(cell, element)), tile)


def bits_of(floats: Tile) -> Tile:
    return _reinterpret(floats, INT32)


def from_bits(integers: Tile) -> Tile:
    return _reinterpret(integers, FLOAT)


@traced
def to_float(integers: Tile) -> Tile:
    return each(lambda cell: convert(cell, FLOAT), integers)


@traced
def nearest(floats: Tile) -> Tile:
    """The nearest integer, for magnitudes under 2**22."""
    return bits_of(floats + ROUNDER) - ROUNDER_BITS


def _chooser(comparison: str) -> Any:
    def emit(first: Any, second: Any) -> Any:
        b = builder.get()
        compare = b.fcmp_ordered if element_of(first) == FLOAT else b.icmp_signed
        return b.select(compare(comparison, first, second), first, second)

    def choose(first: Tile, second: Tile) -> Tile:
        return each(emit, first, second)

    return traced(choose)


# A NaN in the second operand comes through.
maximum, minimum = _chooser(">"), _chooser("<")


@traced
def sqrt(floats: Tile) -> Tile:
    return each(lambda cell: intrinsic("sqrt", cell.type, cell), floats)


def _across(combine: Any, tile: Tile) -> Any:
    """Folds a tile to a scalar, always in the same order."""
    b = builder.get()
    folded = reduce(combine, (Value([[cell]]) for row in tile.cells for cell in row))
    for shift in range(LANES.bit_length() - 2, -1, -1):
        partner = vector(INT32)([lane ^ (1 << shift) for lane in range(LANES)])
        folded = combine(folded, Value([[b.shuffle_vector(folded.only, folded.only, partner)]]))
    return Value([[b.extract_element(folded.only, INT32(0))]])


@traced
def sum_of(tile: Tile) -> Any:
    return _across(lambda a, b: a + b, tile)


@traced
def max_of(tile: Tile) -> Any:
    return _across(maximum, tile)


def magnitude_bits(floats: Tile) -> Tile:
    """Integers that order as the magnitudes do, with NaN above them all."""
    return bits_of(floats) & 0x7FFFFFFF


def lane_numbers(registers: int = 1) -> Tile:
    return Value([[vector(INT32)(list(range(v * LANES, (v + 1) * LANES))) for v in range(registers)]])


def only_lanes(tile: Tile, start: int, end: int, otherwise: float) -> Tile:
    """Keeps a row's lanes from `start` to `end`, counted across its registers."""
    b = builder.get()
    lanes = lane_numbers(len(tile.cells[0]))
    kept = each(lambda lane, count: b.icmp_unsigned("<", lane, count), lanes - start, maximum(end - start, 0))
    other = splat(FLOAT(otherwise))
    return Value([[b.select(keep, cell, other) for keep, cell in zip(kept.cells[0], tile.cells[0], strict=True)]])
