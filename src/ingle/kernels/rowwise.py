"""Lays out the operations that treat each row by itself. Each returns its result's rows."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ingle.jit.memory import Place
from ingle.kernels.graph import Batch, Graph, Rows, kernel, require_whole_registers


def rms_norm(graph: Graph, x: Rows, weight: Place | None, epsilon: float, out: Rows, parts: int = 1) -> Rows:
    width = x.width // parts
    require_whole_registers(width, "the width of a normalised vector")
    code = kernel("rows", "rms_norm")
    graph.call(code, 1, x.batch.place, x=x, out=out, weight=weight, width=width, parts=parts, epsilon=epsilon)
    return out


def gate(graph: Graph, activation: str, gates: Rows, x: Rows) -> Rows:
    """x *= activation(gates)"""
    assert gates.width == x.width
    graph.call(kernel("rows", "gate", activation), 1, x.batch.place, gates=gates, x=x, out=x, width=x.width)
    return x


def take(graph: Graph, x: Rows, batch: Batch, name: str) -> Rows:
    """The tokens' rows that `batch` stands for."""
    out = graph.rows(name, x.width, batch)
    graph.call(kernel("rows", "take"), 1, batch.place, x=x, sources=batch.sources, out=out, width=x.width)
    return out


def scale_for_adapter(graph: Graph, x: Rows, adapter: int, factor: float) -> Rows:
    graph.call(
        kernel("rows", "scale_for_adapter"), 1, x.batch.place, x=x, width=x.width, sources=x.batch.sources,
        feeds=graph.feeds, step=graph.step, adapter=adapter, factor=factor,
    )  # fmt: skip
    return x


def angles(graph: Graph, pairs: int, speeds: Callable[[], NDArray[np.float64]], magnitude: float) -> Rows:
    """The cosines and sines of each token's position times `speeds`, which are in radians."""

    def fixed_point() -> NDArray[np.int64]:
        turns = np.nan_to_num(speeds() / (2 * np.pi)) % 1
        return (turns * 2.0**62).astype(np.int64) << 2

    out = graph.rows(f"angles {len(graph.operations)}", 2 * pairs, graph.tokens)
    graph.call(
        kernel("rotary", "angles"), 1, out.batch.place, speeds=graph.weights.array(8 * pairs, fixed_point),
        pairs=pairs, magnitude=magnitude, positions=graph.positions, out=out,
    )  # fmt: skip
    return out


def rotate(graph: Graph, x: Rows, heads: int, turns: Rows, adjacent: bool) -> Rows:
    head_size = x.width // heads
    assert turns.width <= head_size
    code = kernel("rotary", "rotate", adjacent)
    graph.call(code, 1, x.batch.place, x=x, heads=heads, head_size=head_size, pairs=turns.width // 2, angles=turns)
    return x
