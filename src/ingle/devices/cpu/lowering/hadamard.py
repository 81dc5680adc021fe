"""Lowers signed Hadamard transforms of blocks of a row."""

import numpy as np

from ingle.base.errors import ModelFileError
from ingle.devices.cpu.lowering.plan import ALIGNMENT, Plan, Rows, kernel, require_whole_registers
from ingle.graph.ops import HadamardTransform


class Transform:
    """The tables of one transform, which any number of calls share."""

    def __init__(self, plan: Plan, transform: HadamardTransform) -> None:
        block, signs, inverse, heads = transform.block, transform.signs, transform.inverse, transform.heads
        if len(signs) % (ALIGNMENT * heads[0] * heads[1]):  # if merely unsupported, llama.cpp would be offered the file
            raise ModelFileError(f"the file's Hadamard keys give no transform for a width of {len(signs)}")
        require_whole_registers(block, "the block of a Hadamard transform")
        self.plan, self.block, self.width = plan, block, len(signs)
        assert self.width % block == 0 == block & (block - 1)
        lanes, array = plan.isa.lanes, plan.weights.array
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

    def __call__(self, x: Rows) -> Rows:
        assert x.width == self.width
        out, blocks = self.plan.rows(x.width, x.batch), x.width // self.block
        self.plan.need_scratch(4 * self.block)
        code = kernel("hadamard", "transform")
        self.plan.call(code, blocks, x.batch.place, x=x, block=self.block, blocks=blocks, out=out, **self._tables)
        return out
