"""Types whose fields are not plain bits. Each block gets decoded fields appended at load, for the packer to pick from.

The values stay exact. They take more memory than in the file, and loading is slower.
"""

import numpy as np
from numpy.typing import NDArray

from ingle.devices.fields import Bits, Format, field, half, join, runs
from ingle.gguf.types import BY_NAME

type Blocks = NDArray[np.uint8]


def ternary(block_bytes: int, scale: Bits, *sections: tuple[int, int]) -> Format:
    """A section is (bytes, digits in each). A byte is a base-3 fraction, and its digits lie a section's width apart."""

    def recode(blocks: Blocks) -> Blocks:
        parts, start = [blocks], 0
        for size, digits in sections:
            for digit in range(digits):
                rest = blocks[:, start : start + size] * np.uint8(3**digit)
                parts.append((rest > 85).view(np.uint8) + (rest > 170))
            start += size
        return np.hstack(parts)

    count = sum(size * digits for size, digits in sections)
    return Format(field(block_bytes + np.arange(count), 0, 2), scale, zero=1, recode=recode)


def with_fp8_scales(table: tuple[int, ...]) -> Format:
    """NVFP4: four unsigned E4M3 scales, each of which is a whole multiple of 2**-9, and then the codes."""
    exponent, mantissa = np.arange(256) >> 3 & 15, np.arange(256) & 7
    multiples = np.where(exponent, (8 + mantissa) << np.maximum(exponent - 1, 0), mantissa).astype("<u4")
    multiples[0x7F] = 0  # not a number
    unit = np.array([2.0**-10], "<f2").view(np.uint8)  # halved, as the table is doubled

    def recode(blocks: Blocks) -> Blocks:
        return np.hstack([blocks, multiples[blocks[:, :4]].view(np.uint8), np.tile(unit, (len(blocks), 1))])

    sub_scales = field(36 + 4 * np.arange(4), 0, 18)
    return Format(runs(4, 64, 4, 8), half(52), zero=table[0], table=table, sub_scales=sub_scales, recode=recode)


def from_grid(name: str, scale: Bits, sub_scales: Bits, factor: float, magnitudes: tuple[int, ...]) -> Format:
    """A type where weight = factor * scale * (2 * sub_scale + 1) * (plus or minus one of `magnitudes`).

    The `gguf` package has the grids. Given a block whose scales come to 1, its dequantizer yields the bare levels.
    """
    kind, zero = BY_NAME[name], magnitudes[-1]
    table = np.resize([zero + sign * magnitude for sign in (1, -1) for magnitude in magnitudes], 16)

    def recode(blocks: Blocks) -> Blocks:
        import gguf

        kept, neutral = np.ones((2, 8 * kind.block_bytes), np.uint8) * [[1], [0]]
        kept[scale] = kept[sub_scales] = 0
        neutral[scale] = np.unpackbits(np.array([1 / factor], "<f2").view(np.uint8), bitorder="little")
        bare = blocks & np.packbits(kept, bitorder="little") | np.packbits(neutral, bitorder="little")
        levels = gguf.dequantize(bare, gguf.GGMLQuantizationType[name]).astype(np.int8) + np.int8(zero)
        code_of = np.zeros(2 * zero + 1, np.uint8)
        code_of[table] = np.arange(16)
        return np.hstack([blocks, code_of[levels]])

    always_one = ~field(np.full(len(sub_scales), kind.block_bytes), 7, 1)  # the top bit of a code's byte is clear
    return Format(
        field(kind.block_bytes + np.arange(kind.block_size), 0, 4),
        scale,
        scale_factor=factor,
        zero=zero,
        table=tuple(table.tolist()),
        sub_scales=join(always_one, sub_scales),
        recode=recode,
    )
