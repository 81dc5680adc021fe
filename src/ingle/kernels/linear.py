"""Lays out matrix products and row look-ups."""

from ingle.jit.memory import Place
from ingle.kernels.formats import formats
from ingle.kernels.graph import Batch, Graph, Rows, kernel
from ingle.kernels.layout import CHUNK, ROW_BLOCK, layout_of
from ingle.kernels.tables import BATCH_SEGMENTS
from ingle.kernels.weights import Matrix

_WIDENED_ROW_BYTES = 2 * CHUNK  # a chunk's codes as bytes, and as much again at most for its scales


class Input:
    """Rows for matrices to multiply, converted once for each form that those need. Only one input is alive at a time.

    With `picks`, row r of `batch` is row `picks[r]` of `x`.
    """

    def __init__(self, graph: Graph, x: Rows, batch: Batch | None = None, picks: Place | None = None) -> None:
        self.graph, self.x, self.batch, self.picks = graph, x, batch or x.batch, picks
        self._forms: dict[object, Place] = {}

    def times(self, matrix: Matrix, out: Rows, bias: Place | None = None, accumulate: bool = False) -> None:
        """Writes whole panels, so up to 63 columns past the matrix's own rows."""
        graph = self.graph
        assert matrix.blocks == -(-self.x.width // formats()[matrix.format_name].block)
        assert matrix.panels * graph.isa.panel <= out.stride
        assert self.batch.capacity <= out.batch.capacity
        graph.need_scratch(graph.isa.panel * (4 * ROW_BLOCK + _WIDENED_ROW_BYTES))
        graph.call(
            kernel("matmul", "matmul", matrix.format_name),
            matrix.panels,
            self.batch.place + 8 * BATCH_SEGMENTS,
            weights=matrix.place,
            panels=matrix.panels,
            blocks=matrix.blocks,
            x=self._converted(matrix.format_name),
            batch=self.batch.place,
            bias=bias,
            accumulate=accumulate,
            out=out,
        )

    def _converted(self, format_name: str) -> Place:
        layout, batch = layout_of(format_name), self.batch
        kind, zero = layout.format, layout.zero_on(self.graph.isa)
        code = kernel("inputs", "quantize", kind.group, kind.bias is not None, layout.in_halves_on(self.graph.isa))
        code = code if kind.quantized else kernel("inputs", "copy")
        if (code, zero) not in self._forms:
            size = -(-self.x.width // CHUNK) * batch.capacity * layout.input_row_bytes
            out = self._forms[code, zero] = self.graph.buffer(f"input {len(self._forms)}", size)
            self.graph.call(
                code, 1, batch.place, x=self.x, width=self.x.width, sources=self.picks, batch=batch.place, zero=zero,
                out=out,
            )  # fmt: skip
        return self._forms[code, zero]


def look_up(graph: Graph, matrix: Matrix, indices: Place, out: Rows, scale: float = 1.0) -> None:
    assert matrix.blocks * formats()[matrix.format_name].block <= out.stride
    graph.need_scratch(graph.isa.panel * _WIDENED_ROW_BYTES)
    code = kernel("packing", "look_up_rows", matrix.format_name)
    graph.call(
        code, 1, out.batch.place, weights=matrix.place, blocks=matrix.blocks, indices=indices, scale=scale, out=out
    )
