"""How a tensor type is described: which bits of a block are which field, and how the fields make a weight.

    weight = scale_factor * scale * (sub_scale - sub_zero) * (code - zero) + bias_sign * bias * sub_bias

A field is an array of bit positions in the block, lowest first. `~position` is that bit inverted.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Bits = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Format:
    codes: Bits  # [columns of a block, bits]
    scale: Bits | None = None  # a float16, or with 8 bits the power of two 2**(n - 128). None: codes are floats
    scale_factor: float = 1.0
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
    starts: Bits = np.asarray(8 * byte + shift)
    return starts[..., None] + np.arange(width)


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
