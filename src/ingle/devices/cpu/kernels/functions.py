"""Elementary functions of tiles, to float32's precision and with no call to a C library."""

import math

from ingle.devices.cpu.jit.native import fma
from ingle.devices.cpu.jit.tiles import ROUNDER, bits_of, from_bits, magnitude_bits, maximum, minimum
from ingle.devices.cpu.jit.tracing import Tile, traced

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


def identity(x: Tile) -> Tile:
    return x


def tanh(x: Tile) -> Tile:
    return 2.0 * sigmoid(2.0 * x) - 1.0


def gelu(x: Tile) -> Tile:
    """The form with a hyperbolic tangent."""
    return x * sigmoid(x * fma(x * x, 0.044715, 1.0) * math.sqrt(8 / math.pi))


def _log1p(x: Tile) -> Tile:
    """For x from 0 to 1, by the series of 2 * atanh(z)."""
    z = x / (2.0 + x)
    series: Tile = 2 / 13
    for power in range(11, 0, -2):
        series = fma(series, z * z, 2 / power)
    return series * z


@traced
def log(x: Tile) -> Tile:
    """For positive x."""
    bits = bits_of(x)
    return ((bits >> 23) - 127) * math.log(2) + _log1p(from_bits(bits & 0x7FFFFF | 0x3F800000) - 1.0)


def softplus(x: Tile) -> Tile:
    return maximum(0.0, x) + _log1p(exp2(from_bits(magnitude_bits(x)) * -LOG2_E))
