"""Elementary functions of tiles, to float32's precision and with no call to a C library."""

import math

from ingle.jit.native import fma
from ingle.jit.tiles import ROUNDER, bits_of, from_bits, maximum, minimum
from ingle.jit.tracing import Tile, traced

LOG2_E = math.log2(math.e)


@traced
def exp2(x: Tile) -> Tile:
    """Exactly 1 at 0, and exactly 0 from -127 down. It stops growing at 2**127."""
    x = minimum(127.0, maximum(-127.0, x))
    rounded = x + ROUNDER
    fraction = x - (rounded - ROUNDER)
    series: Tile = math.log(2) ** 6 / math.factorial(6)
    for power in range(5, -1, -1):
        series = fma(series, fraction, math.log(2) ** power / math.factorial(power))
    return series * from_bits((bits_of(rounded) + 127) << 23)


def sigmoid(x: Tile) -> Tile:
    return 1.0 / (1.0 + exp2(x * -LOG2_E))


def silu(x: Tile) -> Tile:
    return x * sigmoid(x)
