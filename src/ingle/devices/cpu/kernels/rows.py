"""Operations on each row by itself. A unit is a row, widths are whole registers, and `out` may be an input."""

from ingle.devices.cpu.jit.native import fma
from ingle.devices.cpu.jit.tiles import address_of, as_f32, full, load, maximum, minimum, sqrt, store, sum_of
from ingle.devices.cpu.jit.tracing import F32, I64, Bytes, Function, Tile, traced
from ingle.devices.cpu.jit.values import LANES
from ingle.devices.cpu.kernels import functions
from ingle.devices.cpu.records import FEED_ADAPTERS, FEED_FIELDS, STEP_HEADER


@traced
def add_squares(total: Tile, x: F32) -> Tile:
    return fma(load(x), load(x), total)


@traced
def add_scaled(total: Tile, x: F32, factor: float) -> Tile:
    return fma(load(x), factor, total)


@traced
def times(first: Tile, second: Tile) -> Tile:
    return first * second


@traced
def _inverse_rms(squares: Tile, width: int, epsilon: float) -> Tile:
    return 1.0 / sqrt(sum_of(squares) / width + epsilon)


@traced
def _scale(out: F32, x: F32, factor: float) -> None:
    store(out, load(x) * factor)


def rms_norm() -> Function:
    """Normalises a row's `parts` (its heads, say) of `width` values, `spacing` apart in x and adjacent in out.

    The weight is optional. The result is multiplied by `gain`, and set or added.
    """

    def kernel(
        first: int, last: int, scratch: Bytes, x: F32, x_stride: int, out: F32, out_stride: int, weight: F32,
        width: int, parts: int, spacing: int, epsilon: float, gain: float, accumulate: int,
    ) -> None:  # fmt: skip
        for row in range(first, last):
            for part in range(parts):
                source, target = x + (row * x_stride + part * spacing), out + (row * out_stride + part * width)
                squares = full(0.0)
                for i in range(0, width, LANES):
                    squares = add_squares(squares, source + i)
                factor = _inverse_rms(squares, width, epsilon) * gain
                for i in range(0, width, LANES):
                    values = times(load(source + i), factor)
                    if address_of(weight):
                        values = times(values, load(weight + i))
                    store(target + i, add_scaled(values, target + i, 1.0) if accumulate else values)

    return kernel


def layer_norm() -> Function:
    """In place."""

    @traced
    def centre(x: F32, mean: float) -> None:
        store(x, load(x) - mean)

    @traced
    def finish(x: F32, factor: float, weight: F32, bias: F32) -> None:
        store(x, fma(load(x) * factor, load(weight), load(bias)))

    def kernel(
        first: int, last: int, scratch: Bytes, x: F32, x_stride: int, weight: F32, bias: F32, width: int, epsilon: float
    ) -> None:
        for row in range(first, last):
            values, total, squares = x + row * x_stride, full(0.0), full(0.0)
            for i in range(0, width, LANES):
                total = add_scaled(total, values + i, 1.0)
            mean = sum_of(total) / width
            for i in range(0, width, LANES):
                centre(values + i, mean)
                squares = add_squares(squares, values + i)
            factor = _inverse_rms(squares, width, epsilon)
            for i in range(0, width, LANES):
                finish(values + i, factor, weight + i, bias + i)

    return kernel


def _clamped_swiglu(gates: Tile, x: Tile) -> Tile:
    gates = minimum(7.0, gates)
    return gates * functions.sigmoid(1.702 * gates) * (minimum(7.0, maximum(-7.0, x)) + 1.0)


def gate(activation: str) -> Function:
    """x *= activation(gates), in `parts` of `width` values that are `spacing` apart in the gates."""

    @traced
    def apply(x: F32, gates: F32) -> None:
        if activation == "clamped_swiglu":
            store(x, _clamped_swiglu(load(gates), load(x)))
        else:
            store(x, getattr(functions, activation)(load(gates)) * load(x))

    def kernel(
        first: int, last: int, scratch: Bytes, gates: F32, gates_stride: int, x: F32, x_stride: int, width: int,
        parts: int, spacing: int,
    ) -> None:  # fmt: skip
        for row in range(first, last):
            for part in range(parts):
                for i in range(0, width, LANES):
                    apply(x + (row * x_stride + part * width + i), gates + (row * gates_stride + part * spacing + i))

    return kernel


def activate(activation: str) -> Function:
    """x = outer * activation(inner * x)"""

    @traced
    def apply(x: F32, inner: float, outer: float) -> None:
        store(x, getattr(functions, activation)(load(x) * inner) * outer)

    def kernel(
        first: int, last: int, scratch: Bytes, x: F32, x_stride: int, width: int, inner: float, outer: float
    ) -> None:
        for row in range(first, last):
            for i in range(0, width, LANES):
                apply(x + (row * x_stride + i), inner, outer)

    return kernel


def add() -> Function:
    """out += factor * x"""

    def kernel(
        first: int, last: int, scratch: Bytes, x: F32, x_stride: int, out: F32, out_stride: int, width: int,
        factor: float,
    ) -> None:  # fmt: skip
        for row in range(first, last):
            source, target = x + row * x_stride, out + row * out_stride
            for i in range(0, width, LANES):
                store(target + i, add_scaled(load(target + i), source + i, factor))

    return kernel


def scale(activation: str) -> Function:
    """x[r] *= activation(factors[r, 0]), or with `picks` activation(factors[picks[r], 0])."""

    @traced
    def factor_at(place: F32) -> Tile:
        return getattr(functions, activation)(place[0])

    def kernel(
        first: int, last: int, scratch: Bytes, x: F32, x_stride: int, width: int, factors: F32, factors_stride: int,
        picks: I64,
    ) -> None:  # fmt: skip
        for row in range(first, last):
            factor = factor_at(factors + (picks[row] if address_of(picks) else row) * factors_stride)
            for i in range(row * x_stride, row * x_stride + width, LANES):
                _scale(x + i, x + i, factor)

    return kernel


def move() -> Function:
    """out[r] = x[sources[r]], or going `back`, out[sources[r]] = x[r]. Without `sources`, a plain copy."""

    def kernel(
        first: int, last: int, scratch: Bytes, x: F32, x_stride: int, sources: I64, out: F32, out_stride: int,
        width: int, back: int,
    ) -> None:  # fmt: skip
        for row in range(first, last):
            other = sources[row] if address_of(sources) else row
            source, target = (row, other) if back else (other, row)
            for i in range(0, width, LANES):
                store(out + (target * out_stride + i), load(x + (source * x_stride + i)))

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
