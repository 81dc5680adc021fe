"""Loops that do nothing but read memory, or multiply bytes, to find how fast this machine can."""

from ingle.devices.cpu.jit.native import dot_bytes
from ingle.devices.cpu.jit.tiles import as_i32, full, load, prefetch, spread, store
from ingle.devices.cpu.jit.tracing import I32, Bytes, Function, Tile, traced
from ingle.devices.cpu.jit.values import PANEL, VECTORS


def read_memory() -> Function:
    @traced
    def take_in(total: Tile, place: Bytes, look_ahead: int) -> Tile:
        prefetch(place + look_ahead, 256)
        for start in range(0, 64, PANEL):
            total += load(as_i32(place) + start, VECTORS)
        return total

    def kernel(first: int, last: int, scratch: Bytes, source: Bytes, unit_bytes: int, look_ahead: int) -> None:
        total = full(0, 1, VECTORS)
        for offset in range(first * unit_bytes, last * unit_bytes, 256):
            total = take_in(total, source + offset, look_ahead)
        store(as_i32(scratch), total)

    return kernel


def multiply_bytes(rows: int) -> Function:
    """A round is `rows` * PANEL * 32 products."""

    @traced
    def multiply(total: Tile, operands: I32) -> Tile:
        steps = ((load(operands + q * PANEL, VECTORS), spread(operands + q, rows, PANEL)) for q in range(8))
        return dot_bytes(total, steps, 8, 15)

    def kernel(first: int, last: int, scratch: Bytes, rounds: int) -> None:
        total = full(0, rows, VECTORS)
        for index in range(first * rounds, last * rounds):
            total = multiply(total, as_i32(scratch) + index % 2 * PANEL)
        store(as_i32(scratch), total, PANEL)

    return kernel
