"""Every tensor type that the native backend runs, as data (see `fields`)."""

from functools import cache
from typing import Any

import numpy as np

from ingle.devices.fields import Format, field, half, join, plus_128, runs
from ingle.devices.recoding import from_grid, ternary, with_fp8_scales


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
    eight, sixteen = np.arange(8), np.arange(16)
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
        "TQ1_0": ternary(54, half(52), (32, 5), (16, 5), (4, 4)),
        "PTQ1_0": ternary(28, half(26), (16, 5), (8, 5), (2, 4)),
        "NVFP4": with_fp8_scales(doubled_e2m1),
        "IQ1_S": from_grid("IQ1_S", half(0), field(34 + 2 * eight, 12, 3), 1 / 8, (1, 7, 9)),
        "IQ1_M": from_grid(
            "IQ1_M",
            field(48 + 2 * np.arange(4), 12, 4).ravel(),
            field(48 + sixteen // 4 * 2, sixteen % 4 * 3, 3),
            1 / 8,
            (1, 7, 9),
        ),
        "IQ2_XXS": from_grid("IQ2_XXS", half(0), field(9 + 8 * eight, 4, 4), 1 / 8, (8, 25, 43)),
        "IQ2_XS": from_grid("IQ2_XS", half(0), runs(66, 16, 4, 1), 1 / 8, (8, 25, 43)),
        "IQ2_S": from_grid("IQ2_S", half(0), runs(74, 16, 4, 1), 1 / 8, (8, 25, 43)),
        "IQ3_XXS": from_grid("IQ3_XXS", half(0), field(69 + 4 * eight, 4, 4), 1 / 4, (4, 12, 20, 28, 36, 44, 52, 62)),
        "IQ3_S": from_grid("IQ3_S", half(0), runs(106, 8, 4, 1), 1, (1, 3, 5, 7, 9, 11, 13, 15)),
    }
