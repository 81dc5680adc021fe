"""The few operations that each instruction set spells differently."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from llvmlite import ir

from ingle.devices.cpu.jit.tiles import ROUNDER, bits_of, from_bits, maximum
from ingle.devices.cpu.jit.tracing import Tile, traced
from ingle.devices.cpu.jit.values import (
    FLOAT,
    INT8,
    INT16,
    INT32,
    ISA,
    LANES,
    builder,
    call,
    each,
    intrinsic,
    vector,
)

INTS, SHORTS, BYTES = vector(INT32), vector(INT16, 2 * LANES), vector(INT8, 4 * LANES)
GENERIC = ISA.name == "generic"


def _as(kind: Any, *cells: Any) -> list[Any]:
    return [builder.get().bitcast(cell, kind) for cell in cells]


def _portable_dot(parts: int, total: Any, left: Any, right: Any) -> Any:
    """Adds to each lane the products of its `parts` signed pieces."""
    b, wide = builder.get(), vector(INT32, parts * LANES)
    products = b.mul(*(b.sext(cell, wide) for cell in _as(BYTES if parts == 4 else SHORTS, left, right)))
    for part in range(parts):
        total = b.add(total, b.shuffle_vector(products, products, INTS(list(range(part, parts * LANES, parts)))))
    return total


def _byte_pairs(unsigned: Any, signed: Any) -> Any:
    return call("llvm.x86.avx2.pmadd.ub.sw", SHORTS, *_as(BYTES, unsigned, signed))


def _add_byte_pairs(pairs: Any, unsigned: Any, signed: Any) -> Any:
    b = builder.get()
    return b.bitcast(b.add(*_as(SHORTS, pairs), _byte_pairs(unsigned, signed)), INTS)


def _dot2(total: Any, left: Any, right: Any) -> Any:
    if ISA.unsigned_dot:
        return call(f"llvm.x86.avx512.vpdpwssd.{32 * LANES}", INTS, total, *_as(SHORTS, left, right))
    if ISA.name == "avx2":
        return builder.get().add(total, call("llvm.x86.avx2.pmadd.wd", INTS, *_as(SHORTS, left, right)))
    return _portable_dot(2, total, left, right)


def _dot4(total: Any, codes: Any, x: Any) -> Any:
    if ISA.unsigned_dot:
        return call(f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, total, *_as(BYTES, codes, x))
    if ISA.name == "avx2":  # only for signed codes. The instruction wants them unsigned, so the signs move to x
        x, codes = (call("llvm.x86.avx2.psign.b", BYTES, *_as(BYTES, cell, codes)) for cell in (x, codes))
        return _dot2(total, _byte_pairs(codes, x), SHORTS(1))
    if ISA.name == "neon":
        return call("llvm.aarch64.neon.sdot.v4i32.v16i8", INTS, total, *_as(BYTES, codes, x))
    return _portable_dot(4, total, codes, x)


def dot_bytes(total: Tile, steps: Iterator[tuple[Tile, Tile]], count: int, top: int) -> Tile:
    """Adds to each lane the products of its four bytes, for each of `count` steps of (codes, x).

    x is signed and never -128. Codes run from 0 to `top`; past 127 they are signed unless `ISA.unsigned_dot`.
    `steps` is consumed lazily, so each operand is computed just before its use.
    """
    if ISA.name == "avx2" and top <= 127:
        run = 2**15 // (2 * top * 127)  # this many steps fit in 16 bits
        for _ in range(0, count, run):
            total = dot_bytes_in_halves(total, 0, islice(steps, run))
        return total
    for codes, x in steps:
        total = each(_dot4, total, codes, x)
    return total


def dot_bytes_in_halves(total: Tile, halves: Tile, steps: Iterator[tuple[Tile, Tile]]) -> Tile:
    """AVX2's way: each 16-bit half of `halves` takes the products of its own two bytes, and only then joins `total`.

    The halves wrap around, so only their final values need fit.
    """
    for codes, x in steps:
        halves = each(_add_byte_pairs, halves, codes, x)
    return each(lambda t, h: _dot2(t, h, SHORTS(1)), total, halves)


def dot_shorts(total: Tile, left: Tile, right: Tile) -> Tile:
    """Adds to each lane the products of its two signed 16-bit halves."""
    return each(_dot2, total, left, right)


def look_up(table: Sequence[int], codes: Tile) -> Tile:
    """Replaces each byte, from 0 to 15, by its entry in `table`."""
    b, entries = builder.get(), BYTES(list(table) * (LANES // 4))
    names = {4: "aarch64.neon.tbl1.v16i8", 8: "x86.avx2.pshuf.b", 16: "x86.avx512.pshuf.b.512"}

    def emit(cell: Any) -> Any:
        (cell,) = _as(BYTES, cell)
        if not GENERIC:
            return b.bitcast(call(f"llvm.{names[LANES]}", BYTES, entries, cell), INTS)
        found = BYTES(None)
        for code, entry in enumerate(table):
            found = b.select(b.icmp_unsigned("==", cell, BYTES(code)), BYTES(entry), found)
        return b.bitcast(found, INTS)

    return each(emit, codes)


@traced
def fma(left: Tile, right: Tile, addend: Tile) -> Tile:
    if GENERIC:
        return left * right + addend
    return each(lambda *cells: intrinsic("fma", cells[0].type, *cells), left, right, addend)


def scale_integers(offset: Tile, scale: Tile, scaled_rounder: Tile) -> Tile:
    """n * scale, from the integers ROUNDER_BITS + n and the exact product -ROUNDER * scale.

    Read as floats those integers are ROUNDER + n, so one fused operation both converts and multiplies.
    """
    return (from_bits(offset) - ROUNDER) * scale if GENERIC else fma(from_bits(offset), scale, scaled_rounder)


def from_half(bits: Tile) -> Tile:
    """The float16 in the low half of each lane."""
    b = builder.get()
    if not GENERIC:
        return each(lambda c: b.fpext(b.bitcast(b.trunc(c, vector(INT16)), vector(ir.HalfType())), vector(FLOAT)), bits)
    shifted = (bits & 0x7FFF) << 13
    not_finite = maximum(((bits & 0x7C00) - 0x7800) >> 10 << 22, 0) >> 22  # 1 where the exponent is all ones
    return from_bits(bits_of(from_bits(shifted) * 2.0**112) | not_finite * 0x7F800000 | (bits & 0x8000) << 16)


@traced
def pause() -> None:
    """Tells the core that this thread is waiting."""
    if ISA.machine == "x86_64":
        call("llvm.x86.sse2.pause", ir.VoidType())
    elif ISA.machine == "aarch64":
        call("llvm.aarch64.isb", ir.VoidType(), INT32(15))
