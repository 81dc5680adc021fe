"""Measures the two things that bound inference on this machine."""

import timeit
from typing import NamedTuple

from ingle.jit import library
from ingle.jit.isa import selected
from ingle.jit.memory import Memory, Region
from ingle.jit.pool import SERVE, Pool
from ingle.jit.program import Operation, Program
from ingle.kernels.graph import kernel

READ_BYTES = 1 << 30  # far more than a cache holds
_UNITS, _ROUNDS = 1024, 10_000


class Ceilings(NamedTuple):
    bytes_per_second: float  # read from memory
    products_per_second: float  # of 8-bit integers, each with its addition


def measure_ceilings(threads: int) -> Ceilings:
    isa, region = selected(), Region()
    source = region.reserve(READ_BYTES)
    reading = kernel("ceilings", "read_memory"), {"source": source, "unit_bytes": READ_BYTES // _UNITS}
    multiplying = kernel("ceilings", "multiply_bytes"), {"rounds": _ROUNDS}
    code, memory = library.load([SERVE, reading[0], multiplying[0]], isa, threads), Memory(region)
    memory.blocks[region].bytes[:] = 1  # untouched pages would all be the same page
    pool = Pool(code[SERVE], threads, 4096)

    def best_seconds(operation: Operation) -> float:
        program = Program([operation], code, memory)
        return min(timeit.repeat(lambda: pool.run(program), number=1, repeat=10))

    try:
        return Ceilings(
            READ_BYTES / best_seconds(Operation(reading[0], _UNITS, None, reading[1])),
            _UNITS * _ROUNDS * isa.tile_rows * isa.panel * 4
            / best_seconds(Operation(multiplying[0], _UNITS, None, multiplying[1])),
        )  # fmt: skip
    finally:
        pool.close()
