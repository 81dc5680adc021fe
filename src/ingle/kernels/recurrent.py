"""Lays out the layers that keep a state of fixed size in place of keys and values."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ingle.errors import UnsupportedModelError
from ingle.jit.isa import InstructionSet
from ingle.jit.memory import Place
from ingle.kernels.graph import Graph, Rows, kernel, require_whole_registers
from ingle.kernels.tables import STEP_FEEDS

CHANNELS = 256  # of a convolution, in one unit of work
MAX_TAPS = 8  # a power of two
MAX_COLUMNS = 32


def state_columns(isa: InstructionSet) -> int:
    """Of a delta rule's state, in one unit of work."""
    return min(isa.panel, MAX_COLUMNS)


def convolve(graph: Graph, x: Rows, taps: int, weights: Callable[[], NDArray[np.float32]], activation: str) -> Rows:
    """In place, over each sequence's tokens so far. `weights` gives [channels, taps]."""
    require_whole_registers(x.width, "the width of a convolution")
    if taps > MAX_TAPS:
        raise UnsupportedModelError(f"the native backend's convolutions have at most {MAX_TAPS} taps, not {taps}")

    def by_slice() -> NDArray[np.float32]:
        return np.concatenate([part.T.ravel() for part in np.split(weights(), range(CHANNELS, x.width, CHANNELS))])

    graph.need_scratch(4 * MAX_TAPS * CHANNELS)
    graph.call(
        kernel("recurrent", "convolve", activation), -(-x.width // CHANNELS), graph.step + 8 * STEP_FEEDS, x=x,
        width=x.width, weights=graph.weights.array(4 * taps * x.width, by_slice), taps=taps, step=graph.step,
        offset=graph.state.reserve(4 * (taps - 1) * x.width).offset,
    )  # fmt: skip
    return x


def delta_rule(graph: Graph, x: Rows, key_heads: int, alpha: Rows, beta: Rows, rates: Place, biases: Place) -> Rows:
    """Gated DeltaNet. A row of x is the queries, the keys and the values, and the gates have a column for each head.

    The state decays by exp(rates * softplus(alpha + biases)), and is corrected with the strength sigmoid(beta).
    """
    heads = alpha.width
    size = x.width // (2 * key_heads + heads)
    if size % MAX_COLUMNS:
        raise UnsupportedModelError(
            f"the native backend needs a state's size to be a multiple of {MAX_COLUMNS}, not {size}"
        )
    decays, strengths = (graph.rows(name, heads, x.batch) for name in ("decays", "strengths"))
    graph.call(
        kernel("recurrent", "delta_gates"), 1, x.batch.place, alpha=alpha, beta=beta, rates=rates, biases=biases,
        heads=heads, decays=decays, strengths=strengths,
    )  # fmt: skip
    out, columns = graph.rows("recalled", heads * size, x.batch), state_columns(graph.isa)
    graph.need_scratch(4 * size * columns)
    graph.call(
        kernel("recurrent", "delta_rule"), out.width // columns, graph.step + 8 * STEP_FEEDS, x=x, heads=heads,
        key_heads=key_heads, size=size, decays=decays, strengths=strengths, scale=size**-0.5, step=graph.step,
        offset=graph.state.reserve(4 * out.width * size).offset, out=out,
    )  # fmt: skip
    return out
