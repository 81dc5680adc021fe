"""Lays out signed Hadamard transforms of blocks of a row."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingle.kernels.graph import Graph, Rows, kernel, require_whole_registers


class Transform:
    """For rows as wide as `signs`: H(signs * x), or the inverse, signs * H(x).

    With `heads` = (a, b), a row is read as [a][b] runs of equal length and taken in the order [b][a].
    """

    def __init__(
        self, graph: Graph, block: int, signs: NDArray[Any], inverse: bool = False, heads: tuple[int, int] = (1, 1)
    ) -> None:
        require_whole_registers(block, "the block of a Hadamard transform")
        self.graph, self.block, self.width = graph, block, len(signs)
        assert self.width % block == 0 == block & (block - 1)
        lanes, array = graph.isa.lanes, graph.weights.array
        index = np.arange(lanes)
        matrix = (-1.0) ** np.bitwise_count(index[:, None] & index) * block**-0.5
        order = np.arange(0, self.width, lanes, dtype=np.int64).reshape(*heads, -1).swapaxes(0, 1)
        signed = array(4 * self.width, lambda: signs.astype(np.float32))
        plain = array(4 * self.width, lambda: np.ones(self.width, np.float32))
        self._tables = {
            "matrix": array(4 * matrix.size, lambda: matrix.astype(np.float32)),
            "order": array(order.nbytes, order.ravel),
            "before": plain if inverse else signed,
            "after": signed if inverse else plain,
        }

    def __call__(self, x: Rows, name: str) -> Rows:
        assert x.width == self.width
        out, blocks = self.graph.rows(name, x.width, x.batch), x.width // self.block
        self.graph.need_scratch(4 * self.block)
        code = kernel("hadamard", "transform")
        self.graph.call(code, blocks, x.batch.place, x=x, block=self.block, blocks=blocks, out=out, **self._tables)
        return out
