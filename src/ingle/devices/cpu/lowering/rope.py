"""Lowers rotary position embedding (RoPE)."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from ingle.devices.cpu.lowering.plan import GIVEN_POSITIONS, Plan, Rows, kernel
from ingle.devices.cpu.memory import Place
from ingle.graph.ops import POSITION_AXES, RopeAngles


def angles(plan: Plan, op: RopeAngles) -> Rows:
    """From each token's place in its sequence. A step whose caller gives positions computes them again from those."""
    pairs, out = len(op.axes), plan.rows(op.width, plan.tokens)

    @cache
    def fixed_point() -> NDArray[np.int64]:
        turns = np.nan_to_num(op.frequencies() / (2 * np.pi), posinf=0, neginf=0) % 1
        return (turns * 2.0**62).astype(np.int64) << 2

    def compute(positions: Place, axis_count: int, axes: NDArray[np.int64], turning: NDArray[np.bool_]) -> None:
        plan.call(
            kernel("rope", "angles"), 1, out.batch.place, positions=positions, axis_count=axis_count, pairs=pairs,
            frequencies=plan.weights.array(8 * pairs, lambda: fixed_point() * turning),
            axes=plan.weights.array(8 * pairs, lambda: axes), magnitude=op.magnitude,
            temperature_scale=op.temperature_scale, temperature_period=op.temperature_period, out=out,
        )  # fmt: skip

    compute(plan.positions, 1, np.zeros_like(op.axes), turning=op.axes < POSITION_AXES - 1)  # text is 0 on the last
    with plan.only_for(GIVEN_POSITIONS):
        compute(plan.given_positions, POSITION_AXES, op.axes, turning=np.ones(pairs, np.bool_))
    return out


def rotate(plan: Plan, x: Rows, heads: int, angles: Rows, adjacent: bool) -> Rows:
    """In place."""
    head_size = x.width // heads
    assert angles.width <= head_size
    code = kernel("rope", "rotate", adjacent)
    plan.call(code, 1, x.batch.place, x=x, heads=heads, head_size=head_size, pairs=angles.width // 2, angles=angles)
    return x
