"""The KV write: keys and values go into the cache as 16-bit integers with a scale for each token and head.

Integers multiply twice as fast as float32, and at these ranges are as precise as float16. Keys and queries are scaled
to a fixed length, so by the Cauchy-Schwarz inequality no dot product of the two overflows 32 bits.
`attention_layout` says where they go in a page.
"""

from ingle.devices.cpu import attention_layout
from ingle.devices.cpu.attention_layout import KEY_SCALES, PAGE, VALUE_SCALES
from ingle.devices.cpu.jit.tiles import (
    as_bytes,
    as_f32,
    as_i32,
    as_i64,
    as_u16,
    from_bits,
    full,
    load,
    magnitude_bits,
    max_of,
    maximum,
    nearest,
    sqrt,
    store,
    sum_of,
)
from ingle.devices.cpu.jit.tracing import F32, I64, U16, Bytes, Function, Tile, compiled, traced
from ingle.devices.cpu.jit.values import LANES, PANEL
from ingle.devices.cpu.kernels.rows import add_squares
from ingle.devices.cpu.records import BATCH_ROWS, FEED_FIELDS, STEP_HEADER

KEY_LENGTH = 32700.0
VALUE_LIMIT = 8191.0

key_offset, value_offset = compiled(attention_layout.key_offset), compiled(attention_layout.value_offset)


@traced
def store_shorts(out: U16, x: F32, factor: float, registers: int = 1) -> None:
    store(out, nearest(load(x, registers) * factor))


@traced
def _scale_and_inverse(size: float, limit: float) -> tuple[Tile, Tile]:
    scale = maximum(1e-20, size) / limit
    return scale, 1.0 / scale


@compiled
def to_fixed_length(out: U16, x: F32, size: int) -> Tile:
    """Returns the scale."""
    squares = full(0.0)
    for i in range(0, size, LANES):
        squares = add_squares(squares, x + i)
    scale, inverse = _scale_and_inverse(sqrt(sum_of(squares)), KEY_LENGTH)
    for i in range(0, size, LANES):
        store_shorts(out + i, x + i, inverse)
    return scale


@traced
def _widest(so_far: Tile, x: F32) -> Tile:
    return maximum(so_far, magnitude_bits(load(x)))


@traced
def _largest(bits: Tile) -> Tile:
    return from_bits(max_of(bits))


def write_kv() -> Function:
    """A unit is one head of one row."""

    def kernel(
        first: int, last: int, scratch: Bytes, keys: F32, keys_stride: int, values: F32, values_stride: int,
        key_size: int, value_size: int, batch: I64, step: I64, feeds: I64, positions: I64, pages_field: int,
        offset: int, head_bytes: int,
    ) -> None:  # fmt: skip
        rows = batch[BATCH_ROWS]
        for unit in range(first, last):
            head, row = unit // rows, unit % rows
            pages = as_i64(step[STEP_HEADER + feeds[row] * FEED_FIELDS + pages_field])
            page, token = as_bytes(pages[positions[row] // PAGE] + offset + head * head_bytes), positions[row] % PAGE

            as_f32(page + KEY_SCALES)[token] = to_fixed_length(
                as_u16(scratch), keys + (row * keys_stride + head * key_size), key_size
            )
            for pair in range(key_size // 2):
                as_i32(page + key_offset(token, pair, key_size, PANEL))[0] = as_i32(scratch)[pair]

            value, widest = values + (row * values_stride + head * value_size), full(0)
            for i in range(0, value_size, LANES):
                widest = _widest(widest, value + i)
            as_f32(page + VALUE_SCALES)[token], inverse = _scale_and_inverse(_largest(widest), VALUE_LIMIT)
            for i in range(0, value_size, LANES):
                store_shorts(as_u16(scratch) + i, value + i, inverse)
            for i in range(value_size):
                as_u16(page + value_offset(token, i, key_size, PANEL))[0] = as_u16(scratch)[i]

    return kernel
