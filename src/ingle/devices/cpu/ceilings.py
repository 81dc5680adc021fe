"""Measures the two things that bound inference on this machine."""

import timeit
from typing import NamedTuple

from ingle.devices.cpu.jit import library
from ingle.devices.cpu.jit.isa import selected
from ingle.devices.cpu.lowering.plan import kernel
from ingle.devices.cpu.memory import Memory, Region
from ingle.devices.cpu.program import Argument, Operation, Program
from ingle.devices.cpu.thread_pool import WORKER_LOOP, ThreadPool

READ_BYTES = 1 << 30  # far more than a cache holds
_UNITS, _ROUNDS = 1024, 2000
_HEIGHTS, _LOOK_AHEADS = (2, 3), (256, 8192)  # which are fastest depends on the CPU


class Ceilings(NamedTuple):
    bytes_per_second: float  # read from memory
    products_per_second: float  # of 8-bit integers, each with its addition


def measure_ceilings(threads: int) -> Ceilings:
    isa, region = selected(), Region()
    source = region.reserve(READ_BYTES)
    read = kernel("ceilings", "read_memory")
    tiles = {rows: kernel("ceilings", "multiply_bytes", rows) for rows in _HEIGHTS}
    code, memory = library.load([WORKER_LOOP, read, *tiles.values()], isa, threads), Memory(region)
    memory.blocks[region].bytes[:] = 1  # untouched pages would all be the same page
    pool = ThreadPool(code[WORKER_LOOP], threads, 4096)

    def best_seconds(chosen: library.Kernel, **arguments: Argument) -> float:
        program = Program([Operation(chosen, _UNITS, None, arguments)], code, memory)
        return min(timeit.repeat(lambda: pool.run(program), number=1, repeat=10))

    products = _UNITS * _ROUNDS * isa.panel * 32  # for each row of a tile
    try:
        unit_bytes = READ_BYTES // _UNITS
        reading = min(best_seconds(read, source=source, unit_bytes=unit_bytes, look_ahead=far) for far in _LOOK_AHEADS)
        multiplying = min(best_seconds(tile, rounds=_ROUNDS) / rows for rows, tile in tiles.items())
        return Ceilings(READ_BYTES / reading, products / multiplying)
    finally:
        pool.close()
