"""Each tensor type as data: which bits of a block in the file are which field, and how fields make a weight.

    weight = scale * (sub_scale - sub_zero) * (code - zero) + bias_sign * bias * sub_bias

A field is an array of bit positions in the block, lowest first. `~position` is that bit inverted.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Bits: TypeAlias = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Format:
    codes: Bits  # [columns of a block, bits]
    scale: Bits | None = None  # a float16, or with 8 bits the power of two 2**(n - 128). None: codes are floats
    zero: int = 0
    bias: Bits | None = None  # a float16. A format with a bias has no zero
    bias_sign: float = 1.0
    sub_scales: Bits | None = None  # [groups of 16 or 32 columns, bits]
    sub_zero: int = 0
    sub_biases: Bits | None = None
    code_shift: int = 0  # the stored code is shifted left this far
    table: tuple[int, ...] | None = None  # the code, 0 to 255, that each stored 4-bit one stands for
    brain_float: bool = False
    # For a type whose fields are not plain bits: turns [blocks, bytes] from the file into the blocks described here.
    recode: Callable[[NDArray[np.uint8]], NDArray[np.uint8]] | None = None

    @property
    def block(self) -> int:
        return len(self.codes)

    @property
    def quantized(self) -> bool:
        return self.scale is not None

    @property
    def group(self) -> int:
        """How many columns are summed as integers before they are scaled."""
        return 32 if self.sub_scales is None else self.block // len(self.sub_scales)

    @property
    def top(self) -> int:
        return max(self.table) if self.table else int(2 ** self.codes.shape[1] - 1) << self.code_shift


def field(byte: Any, shift: Any, width: int) -> Bits:
    return np.add.outer(8 * np.asarray(byte) + shift, np.arange(width))


def half(byte: int) -> Bits:
    return field(byte, 0, 16)


def join(low: Bits, high: Bits) -> Bits:
    return np.concatenate([low, high], axis=-1)


def plus_128(signed_bytes: Bits) -> Bits:
    return join(signed_bytes[..., :7], ~signed_bytes[..., 7:])


def runs(byte: int, count: int, width: int, run: int) -> Bits:
    """`count` fields that fill the low bits of `run` bytes, then the next bits of the same bytes, and so on."""
    index, per_run = np.arange(count), run * 8 // width
    return field(byte + index // per_run * run + index % run, index % per_run // run * width, width)


def _six_bit_scales() -> dict[str, Any]:
    """The twelve bytes of sub-scales and sub-biases that Q4_K and Q5_K share."""
    four = np.arange(4)
    scales, biases = (
        np.concatenate([field(start + four, 0, 6), join(field(12 + four, nibble, 4), field(start + four, 6, 2))])
        for start, nibble in ((4, 0), (8, 4))
    )
    return {"scale": half(0), "bias": half(2), "bias_sign": -1.0, "sub_scales": scales, "sub_biases": biases}


@cache
def formats() -> dict[str, Format]:
    non_linear = tuple(v + 128 for v in (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
    doubled_e2m1 = tuple(12 + sign * v for sign in (1, -1) for v in (0, 1, 2, 3, 4, 6, 8, 12))
    sixteen = np.arange(16)
    return {
        "F32": Format(field(4 * np.arange(4), 0, 32)),
        "F16": Format(field(2 * np.arange(4), 0, 16)),
        "BF16": Format(field(2 * np.arange(4), 0, 16), brain_float=True),
        "Q8_0": Format(plus_128(runs(2, 32, 8, 1)), half(0), zero=128),
        "Q4_0": Format(runs(2, 32, 4, 16), half(0), zero=8),
        "Q4_1": Format(runs(4, 32, 4, 16), half(0), bias=half(2)),
        "Q5_0": Format(join(runs(6, 32, 4, 16), runs(2, 32, 1, 1)), half(0), zero=16),
        "Q5_1": Format(join(runs(8, 32, 4, 16), runs(4, 32, 1, 1)), half(0), bias=half(2)),
        "Q2_K": Format(
            runs(16, 256, 2, 32),
            half(80),
            bias=half(82),
            bias_sign=-1.0,
            sub_scales=field(sixteen, 0, 4),
            sub_biases=field(sixteen, 4, 4),
        ),
        "Q3_K": Format(
            join(runs(32, 256, 2, 32), runs(0, 256, 1, 32)),
            half(108),
            zero=4,
            sub_scales=join(runs(96, 16, 4, 8), runs(104, 16, 2, 4)),
            sub_zero=32,
        ),
        "Q4_K": Format(runs(16, 256, 4, 32), **_six_bit_scales()),
        "Q5_K": Format(join(runs(48, 256, 4, 32), runs(16, 256, 1, 32)), **_six_bit_scales()),
        "Q6_K": Format(
            join(runs(0, 256, 4, 64), runs(128, 256, 2, 32)),
            half(208),
            zero=32,
            sub_scales=plus_128(runs(192, 16, 8, 1)),
            sub_zero=128,
        ),
        "IQ4_NL": Format(runs(2, 32, 4, 16), half(0), zero=128, table=non_linear),
        "IQ4_XS": Format(
            runs(8, 256, 4, 16),
            half(0),
            zero=128,
            table=non_linear,
            sub_scales=join(runs(4, 8, 4, 1), runs(2, 8, 2, 1)),
            sub_zero=32,
        ),
        "MXFP4": Format(runs(1, 32, 4, 16), field(0, 0, 8), zero=12, table=doubled_e2m1),
        "TQ2_0": Format(runs(0, 256, 2, 32), half(64), zero=1),
        "Q1_0": Format(runs(2, 128, 1, 1), half(0), zero=1, code_shift=1),
        "Q2_0": Format(runs(2, 64, 2, 1), half(0), zero=1),
        "PQ2_0": Format(runs(2, 128, 2, 1), half(0), zero=1),
    }
