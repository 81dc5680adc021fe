"""Rotary position embedding (RoPE). A unit is a row, and a row of angles is [cosines, sines][pair]."""

import math

from ingle.devices.cpu.jit.tiles import to_float
from ingle.devices.cpu.jit.tracing import F32, I64, Bytes, Function
from ingle.devices.cpu.kernels.functions import log


def angles() -> Function:
    """See `RopeAngles`. `positions` is [row, axis_count].

    `frequencies` are in 2**-64 turns per position, so that whole turns drop out exactly as the product overflows.
    """

    def kernel(
        first: int, last: int, scratch: Bytes, frequencies: I64, axes: I64, pairs: int, magnitude: float,
        temperature_scale: float, temperature_period: int, positions: I64, axis_count: int, out: F32, out_stride: int,
    ) -> None:  # fmt: skip
        for row in range(first, last):
            target, position = out + row * out_stride, positions + row * axis_count
            length = magnitude * (1 + temperature_scale * log(to_float(position[0] // temperature_period + 1)))
            for pair in range(pairs):
                # The series for a sixteenth of the angle, and then four doublings.
                x = (frequencies[pair] * position[axes[pair]]) * (math.tau / 2.0**68)
                square = x * x
                sine = x * (1 + square * (-1 / 6 + square * (1 / 120 + square * (-1 / 5040))))
                cosine = 1 + square * (-1 / 2 + square * (1 / 24 + square * (-1 / 720 + square * (1 / 40320))))
                for _ in range(4):
                    sine, cosine = 2 * sine * cosine, cosine * cosine - sine * sine
                target[pair], target[pairs + pair] = cosine * length, sine * length

    return kernel


def rotate(adjacent: bool) -> Function:
    """In place. A pair is two adjacent values, or one from each half of the part of a head that is rotated."""
    spacing = 2 if adjacent else 1

    def kernel(
        first: int, last: int, scratch: Bytes, x: F32, x_stride: int, heads: int, head_size: int, pairs: int,
        angles: F32, angles_stride: int,
    ) -> None:  # fmt: skip
        partner = 1 if adjacent else pairs
        for row in range(first, last):
            cosines = angles + row * angles_stride
            sines = cosines + pairs
            for head in range(heads):
                values = x + (row * x_stride + head * head_size)
                for i in range(pairs):
                    a, b, cosine, sine = values[spacing * i], values[spacing * i + partner], cosines[i], sines[i]
                    values[spacing * i], values[spacing * i + partner] = a * cosine - b * sine, a * sine + b * cosine

    return kernel
