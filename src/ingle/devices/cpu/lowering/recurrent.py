"""Lowers the layers that keep a state of fixed size in place of keys and values."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ingle.base.errors import UnsupportedModelError
from ingle.devices.cpu.jit.isa import InstructionSet
from ingle.devices.cpu.lowering.plan import Plan, Rows, kernel, require_whole_registers
from ingle.devices.cpu.lowering.rowwise import rms_norm
from ingle.devices.cpu.memory import Place
from ingle.devices.cpu.records import STEP_FEEDS

CHANNELS = 256  # of a convolution, in one unit of work
MAX_TAPS = 8  # a power of two
MAX_COLUMNS = 32


def state_columns(isa: InstructionSet) -> int:
    """Of a delta rule's state, in one unit of work."""
    return min(isa.panel, MAX_COLUMNS)


def convolve(plan: Plan, x: Rows, taps: int, weights: Callable[[], NDArray[np.float32]], activation: str) -> Rows:
    """In place, over each sequence's tokens so far. `weights` gives [channels, taps]."""
    require_whole_registers(x.width, "the width of a convolution")
    if taps > MAX_TAPS:
        raise UnsupportedModelError(f"the native backend's convolutions have at most {MAX_TAPS} taps, not {taps}")

    def by_slice() -> NDArray[np.float32]:
        return np.concatenate([part.T.ravel() for part in np.split(weights(), range(CHANNELS, x.width, CHANNELS))])

    plan.need_scratch(4 * MAX_TAPS * CHANNELS)
    plan.call(
        kernel("recurrent", "convolve", activation), -(-x.width // CHANNELS), plan.step + 8 * STEP_FEEDS, x=x,
        width=x.width, weights=plan.weights.array(4 * taps * x.width, by_slice), taps=taps, step=plan.step,
        offset=plan.state.reserve(4 * (taps - 1) * x.width).offset,
    )  # fmt: skip
    return x


def normalise_heads(plan: Plan, x: Rows, heads: int, size: int, epsilon: float) -> Rows:
    """Scales the first `heads` of each row to a length of 1, in place. An L2 norm is an RMS norm over sqrt(size)."""
    part = x.columns(0, heads * size)
    rms_norm(plan, part, None, epsilon / size, part, heads, gain=size**-0.5)
    return x


def delta_rule(plan: Plan, x: Rows, key_heads: int, alpha: Rows, beta: Rows, rates: Place, biases: Place) -> Rows:
    """See `GatedDeltaRule`. The queries and keys in x are normalised already."""
    heads = alpha.width
    size = x.width // (2 * key_heads + heads)
    if size % MAX_COLUMNS:
        raise UnsupportedModelError(
            f"the native backend needs a state's size to be a multiple of {MAX_COLUMNS}, not {size}"
        )
    decays, strengths = plan.rows(heads, x.batch), plan.rows(heads, x.batch)
    plan.call(
        kernel("recurrent", "delta_gates"), 1, x.batch.place, alpha=alpha, beta=beta, rates=rates, biases=biases,
        heads=heads, decays=decays, strengths=strengths,
    )  # fmt: skip
    out, columns = plan.rows(heads * size, x.batch), state_columns(plan.isa)
    plan.need_scratch(4 * size * columns)
    plan.call(
        kernel("recurrent", "delta_rule"), out.width // columns, plan.step + 8 * STEP_FEEDS, x=x, heads=heads,
        key_heads=key_heads, size=size, decays=decays, strengths=strengths, scale=size**-0.5, step=plan.step,
        offset=plan.state.reserve(4 * out.width * size).offset, out=out,
    )  # fmt: skip
    return out
