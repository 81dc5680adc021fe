"""Lowers matrix products (matmul) and embedding look-ups."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ingle.devices.cpu.layout import CHUNK, ROW_BLOCK, layout_of
from ingle.devices.cpu.lowering.plan import Batch, Plan, Rows, kernel
from ingle.devices.cpu.memory import Place
from ingle.devices.cpu.records import BATCH_SEGMENTS
from ingle.devices.cpu.weights import Matrix
from ingle.devices.formats import formats
from ingle.graph.ops import MatMul

_WIDENED_ROW_BYTES = 2 * CHUNK  # a chunk's codes as bytes, and as much again at most for its scales


class Input:
    """Rows for matrices to multiply, converted once for each form that those need. Only one input is alive at a time.

    With `picks`, row r of `batch` is row `picks[r]` of `x`.
    """

    def __init__(self, plan: Plan, x: Rows, batch: Batch | None = None, picks: Place | None = None) -> None:
        self.plan, self.x, self.batch, self.picks = plan, x, batch or x.batch, picks
        self._forms: dict[object, Place] = {}

    def times(self, matrix: Matrix, out: Rows, bias: Place | None = None, accumulate: bool = False) -> None:
        """Writes whole panels, so up to 63 columns past the matrix's own rows."""
        plan = self.plan
        assert matrix.blocks == -(-self.x.width // formats()[matrix.format_name].block)
        assert matrix.panels * plan.isa.panel <= out.stride
        assert self.batch.capacity <= out.batch.capacity
        plan.need_scratch(plan.isa.panel * (4 * ROW_BLOCK + _WIDENED_ROW_BYTES))
        plan.call(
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
        kind, zero = layout.format, layout.zero_on(self.plan.isa)
        code = kernel("inputs", "quantize", kind.group, kind.bias is not None, layout.in_halves_on(self.plan.isa))
        code = code if kind.quantized else kernel("inputs", "copy")
        if (code, zero) not in self._forms:
            size = -(-self.x.width // CHUNK) * batch.capacity * layout.input_row_bytes
            out = self._forms[code, zero] = self.plan.buffer(f"input {len(self._forms)}", size)
            self.plan.call(
                code, 1, batch.place, x=self.x, width=self.x.width, sources=self.picks, batch=batch.place, zero=zero,
                out=out,
            )  # fmt: skip
        return self._forms[code, zero]


def look_up(plan: Plan, matrix: Matrix, indices: Place, out: Rows, scale: float = 1.0) -> Rows:
    assert matrix.blocks * formats()[matrix.format_name].block <= out.stride
    plan.need_scratch(plan.isa.panel * _WIDENED_ROW_BYTES)
    code = kernel("packing", "look_up_rows", matrix.format_name)
    plan.call(
        code, 1, out.batch.place, weights=matrix.place, blocks=matrix.blocks, indices=indices, scale=scale, out=out
    )
    return out


def biases(plan: Plan, products: Sequence[MatMul], matrix: Matrix) -> Place | None:
    """One for each row of the matrix into which these products were stacked, or None if none has a bias."""
    shape = products[0].weight.experts, matrix.panels * plan.isa.panel
    parts = [(start, op.bias) for start, op in zip(matrix.starts, products, strict=True) if op.bias]

    def read() -> NDArray[np.float32]:
        joined = np.zeros(shape, np.float32)
        for start, bias in parts:
            joined[:, start : start + bias.shape[-1]] = bias.read()
        return joined

    return plan.weights.array(4 * math.prod(shape), read) if parts else None
