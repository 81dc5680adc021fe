"""Operations on each row by itself. A unit is a row, widths are whole registers, and `out` may be an input."""

from ingle.jit.native import fma
from ingle.jit.tiles import address_of, as_f32, full, load, sqrt, store, sum_of
from ingle.jit.tracing import F32, I64, Bytes, Function, Tile, traced
from ingle.jit.values import LANES
from ingle.kernels.code import functions
from ingle.kernels.tables import FEED_ADAPTERS, FEED_FIELDS, STEP_HEADER


@traced
def add_squares(total: Tile, x: F32) -> Tile:
    return fma(load(x), load(x), total)


@traced
def _inverse_rms(squares: Tile, width: int, epsilon: float) -> Tile:
    return 1.0 / sqrt(sum_of(squares) / width + epsilon)


@traced
def _scale(out: F32, x: F32, factor: float) -> None:
    store(out, load(x) * factor)


@traced
def _scale_and_weigh(out: F32, x: F32, factor: float, weight: F32) -> None:
    store(out, load(x) * factor * load(weight))


def rms_norm() -> Function:
    """Normalises each of a row's `parts` (its heads, say) of `width` values. The weight is optional."""

    def kernel(
        first: int, last: int, scratch: Bytes, x: F32, x_stride: int, out: F32, out_stride: int, weight: F32,
        width: int, parts: int, epsilon: float,
    ) -> None:  # fmt: skip
        for row in range(first, last):
            for part in range(parts):
                source, target = x + (row * x_stride + part * width), out + (row * out_stride + part * width)
                squares = full(0.0)
                for i in range(0, width, LANES):
                    squares = add_squares(squares, source + i)
                factor = _inverse_rms(squares, width, epsilon)
                for i in range(0, width, LANES):
                    if address_of(weight):
                        _scale_and_weigh(target + i, source + i, factor, weight + i)
                    else:
                        _scale(target + i, source + i, factor)

    return kernel


def gate(activation: str) -> Function:
    """out = activation(gates) * x"""

    @traced
    def apply(out: F32, gates: F32, x: F32) -> None:
        store(out, getattr(functions, activation)(load(gates)) * load(x))

    def kernel(
        first: int, last: int, scratch: Bytes, gates: F32, gates_stride: int, x: F32, x_stride: int, out: F32,
        out_stride: int, width: int,
    ) -> None:  # fmt: skip
        for row in range(first, last):
            for i in range(0, width, LANES):
                apply(out + (row * out_stride + i), gates + (row * gates_stride + i), x + (row * x_stride + i))

    return kernel


def take() -> Function:
    """out[r] = x[sources[r]], where `out` is not `x`."""

    def kernel(
        first: int, last: int, scratch: Bytes, x: F32, x_stride: int, sources: I64, out: F32, out_stride: int,
        width: int,
    ) -> None:  # fmt: skip
        for row in range(first, last):
            for i in range(0, width, LANES):
                store(out + (row * out_stride + i), load(x + (sources[row] * x_stride + i)))

    return kernel


def scale_for_adapter() -> Function:
    """Multiplies each row by `factor` and by the scale that its sequence gives this adapter."""

    def kernel(
        first: int, last: int, scratch: Bytes, x: F32, x_stride: int, width: int, sources: I64, feeds: I64, step: I64,
        adapter: int, factor: float,
    ) -> None:  # fmt: skip
        for row in range(first, last):
            feed = step + (STEP_HEADER + feeds[sources[row] if address_of(sources) else row] * FEED_FIELDS)
            scale = as_f32(feed[FEED_ADAPTERS])[adapter] * factor
            for i in range(row * x_stride, row * x_stride + width, LANES):
                _scale(x + i, x + i, scale)

    return kernel
