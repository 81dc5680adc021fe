"""The normalised Walsh-Hadamard transform, in Sylvester's order. A unit is one block of one row."""

from ingle.devices.cpu.jit.native import fma
from ingle.devices.cpu.jit.tiles import as_f32, full, load, store
from ingle.devices.cpu.jit.tracing import F32, I64, Bytes, Function, traced
from ingle.devices.cpu.jit.values import LANES
from ingle.devices.cpu.kernels.rows import times


@traced
def _within_register(out: F32, x: F32, matrix: F32) -> None:
    """As a product with the matrix for one register, which needs no shuffles."""
    total = full(0.0)
    for lane in range(LANES):
        total = fma(load(matrix + lane * LANES), x[lane], total)
    store(out, total)


@traced
def _butterfly(low: F32, high: F32) -> None:
    a, b = load(low), load(high)
    store(low, a + b)
    store(high, a - b)


def transform() -> Function:
    """out = after * H(before * x), where register i of the input starts at column `order[i]` of x."""

    def kernel(
        first: int, last: int, scratch: Bytes, x: F32, x_stride: int, order: I64, before: F32, after: F32, matrix: F32,
        block: int, blocks: int, out: F32, out_stride: int,
    ) -> None:  # fmt: skip
        values = as_f32(scratch)
        for unit in range(first, last):
            row, start = unit // blocks, unit % blocks * block
            for i in range(0, block, LANES):
                source = x + (row * x_stride + order[(start + i) // LANES])
                store(values + i, times(load(source), load(before + (start + i))))
            for i in range(0, block, LANES):
                _within_register(values + i, values + i, matrix)
            half = LANES
            while half < block:
                for group in range(0, block, 2 * half):
                    for i in range(group, group + half, LANES):
                        _butterfly(values + i, values + (i + half))
                half *= 2
            for i in range(0, block, LANES):
                store(out + (row * out_stride + start + i), times(load(values + i), load(after + (start + i))))

    return kernel
