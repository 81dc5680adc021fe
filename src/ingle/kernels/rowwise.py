"""Lays out the operations that treat each row by itself. Each returns its result's rows."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ingle.jit.memory import Place
from ingle.kernels.graph import Batch, Graph, Rows, kernel, require_whole_registers


def rms_norm(
    graph: Graph, x: Rows, weight: Place | None, epsilon: float, out: Rows, parts: int = 1, *, gain: float = 1.0,
    accumulate: bool = False,
) -> Rows:  # fmt: skip
    """Where x is wider than `out`, only the start of each of its parts counts."""
    width = out.width // parts
    require_whole_registers(width, "the width of a normalised vector")
    graph.call(
        kernel("rows", "rms_norm"), 1, x.batch.place, x=x, out=out, weight=weight, width=width, parts=parts,
        spacing=x.width // parts, epsilon=epsilon, gain=gain, accumulate=accumulate,
    )  # fmt: skip
    return out


def layer_norm(graph: Graph, x: Rows, weight: Place, bias: Place, epsilon: float) -> Rows:
    require_whole_registers(x.width, "the width of a normalised vector")
    code = kernel("rows", "layer_norm")
    graph.call(code, 1, x.batch.place, x=x, weight=weight, bias=bias, width=x.width, epsilon=epsilon)
    return x


def gate(graph: Graph, activation: str, gates: Rows, x: Rows, parts: int = 1) -> Rows:
    """x *= activation(gates). Where the gates are wider than x, only the end of each of their parts counts."""
    width, spacing = x.width // parts, gates.width // parts
    require_whole_registers(width, "the width of a gated vector")
    graph.call(
        kernel("rows", "gate", activation), 1, x.batch.place, gates=gates.columns(spacing - width, width), x=x,
        width=width, parts=parts, spacing=spacing,
    )  # fmt: skip
    return x


def activate(graph: Graph, activation: str, x: Rows, inner: float = 1.0, outer: float = 1.0) -> Rows:
    """x = outer * activation(inner * x)"""
    graph.call(kernel("rows", "activate", activation), 1, x.batch.place, x=x, width=x.width, inner=inner, outer=outer)
    return x


def add(graph: Graph, out: Rows, x: Rows, factor: float = 1.0) -> Rows:
    """out += factor * x"""
    assert out.width == x.width
    graph.call(kernel("rows", "add"), 1, out.batch.place, x=x, out=out, width=x.width, factor=factor)
    return out


def scale(graph: Graph, x: Rows, factors: Rows, picks: Place | None = None, activation: str = "identity") -> Rows:
    """Multiplies row r by a function of the first value in row r, or row `picks[r]`, of `factors`."""
    graph.call(kernel("rows", "scale", activation), 1, x.batch.place, x=x, width=x.width, factors=factors, picks=picks)
    return x


def take(graph: Graph, x: Rows, batch: Batch, name: str) -> Rows:
    """The tokens' rows that `batch` stands for."""
    return _move(graph, x, graph.rows(name, x.width, batch), batch, back=False)


def put_back(graph: Graph, x: Rows, name: str) -> Rows:
    """The reverse of `take`. The other tokens' rows hold nothing of use."""
    return _move(graph, x, graph.rows(name, x.width, graph.tokens), x.batch, back=True)


def _move(graph: Graph, x: Rows, out: Rows, some: Batch, back: bool) -> Rows:
    graph.call(kernel("rows", "take"), 1, some.place, x=x, sources=some.sources, out=out, width=x.width, back=back)
    return out


def scale_for_adapter(graph: Graph, x: Rows, adapter: int, factor: float) -> Rows:
    graph.call(
        kernel("rows", "scale_for_adapter"), 1, x.batch.place, x=x, width=x.width, sources=x.batch.sources,
        feeds=graph.feeds, step=graph.step, adapter=adapter, factor=factor,
    )  # fmt: skip
    return x


def angles(
    graph: Graph, pairs: int, speeds: Callable[[], NDArray[np.float64]], magnitude: float, warming: float = 0.0,
    period: int = 1,
) -> Rows:  # fmt: skip
    """The cosines and sines of each token's position times `speeds`, which are in radians."""

    def fixed_point() -> NDArray[np.int64]:
        turns = np.nan_to_num(speeds() / (2 * np.pi), posinf=0, neginf=0) % 1
        return (turns * 2.0**62).astype(np.int64) << 2

    out = graph.rows(f"angles {len(graph.operations)}", 2 * pairs, graph.tokens)
    graph.call(
        kernel("rotary", "angles"), 1, out.batch.place, speeds=graph.weights.array(8 * pairs, fixed_point),
        pairs=pairs, magnitude=magnitude, warming=warming, period=period, positions=graph.positions, out=out,
    )  # fmt: skip
    return out


def rotate(graph: Graph, x: Rows, heads: int, turns: Rows, adjacent: bool) -> Rows:
    head_size = x.width // heads
    assert turns.width <= head_size
    code = kernel("rotary", "rotate", adjacent)
    graph.call(code, 1, x.batch.place, x=x, heads=heads, head_size=head_size, pairs=turns.width // 2, angles=turns)
    return x
