"""Putting rows of activations into the form that the matrix kernel reads (see `layout`). A unit is a row."""

from ingle.devices.cpu.jit.tiles import (
    ROUNDER,
    ROUNDER_BITS,
    address_of,
    as_f32,
    as_i32,
    from_bits,
    lane_numbers,
    load,
    magnitude_bits,
    max_of,
    maximum,
    nearest,
    store,
    sum_of,
    to_float,
)
from ingle.devices.cpu.jit.tracing import F32, I64, Bytes, Function, traced
from ingle.devices.cpu.jit.values import LANES, Value
from ingle.devices.cpu.layout import CHUNK, INPUT_ROUNDER, INPUT_SCALE, INPUT_TERMS, QUANTIZED_STRIP_BYTES, STRIP
from ingle.devices.cpu.records import BATCH_ROWS


def _row_kernel(convert: Function, columns: int, size: int) -> Function:
    """`convert` turns `columns` floats into `size` bytes."""
    row_bytes = CHUNK // columns * size

    def kernel(
        first: int, last: int, scratch: Bytes, x: F32, x_stride: int, width: int, sources: I64, batch: I64, zero: int,
        out: Bytes,
    ) -> None:  # fmt: skip
        for row in range(first, last):
            values = x + x_stride * (sources[row] if address_of(sources) else row)
            for start in range(0, width, CHUNK):
                target = out + (start // CHUNK * batch[BATCH_ROWS] + row) * row_bytes
                for column in range(start, min(start + CHUNK, width), columns):
                    convert(target, values + column, zero)
                    target += size

    return kernel


def copy() -> Function:
    @traced
    def convert(out: Bytes, x: F32, zero: int) -> None:
        store(as_f32(out), load(x))

    return _row_kernel(convert, LANES, 4 * LANES)


def quantize(group: int, biased: bool, in_halves: bool) -> Function:
    @traced
    def convert(out: Bytes, x: F32, zero: int) -> None:
        values = load(x, STRIP // LANES)
        largest = maximum(1e-30, from_bits(max_of(magnitude_bits(values))))
        scale = from_bits(magnitude_bits(largest * (1 / 127)) & ~3)  # two spare bits make ROUNDER * scale exact
        codes = nearest(values * (1.0 / scale))
        store(out, codes)
        as_f32(out + INPUT_SCALE)[0], as_f32(out + INPUT_ROUNDER)[0] = scale, scale * -ROUNDER
        for index, start in enumerate(range(0, STRIP, group)):
            members = Value([codes.cells[0][start // LANES : (start + group) // LANES]])
            total = sum_of(members)
            if biased:
                as_f32(out + INPUT_TERMS)[index] = to_float(total) * scale
            elif in_halves:
                upper = sum_of(members * (lane_numbers() >> 1 & 1))  # the last two columns of each quad
                # Each 16-bit half of the sum starts from minus the weights' zero point times its own inputs.
                low_half, high_half = (upper - total) * zero & 0xFFFF, upper * zero * -0x10000
                as_i32(out + INPUT_TERMS)[index] = low_half | high_half
            else:
                as_i32(out + INPUT_TERMS)[index] = ROUNDER_BITS - total * zero

    return _row_kernel(convert, STRIP, QUANTIZED_STRIP_BYTES)
