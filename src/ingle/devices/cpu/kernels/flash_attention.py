"""Flash attention over the paged KV cache (see `attention_layout` for its form, and `records` for tasks and slots).

Each span of the context gives a query a partial result: its greatest score, the sum of 2**(score - greatest), and the
values summed under those weights. As in an online softmax, partial results are merged in the order of their spans,
within a task or after it.
"""

import math

from ingle.devices.cpu import records
from ingle.devices.cpu.attention_layout import KEY_SCALES, KEYS, PAGE, QUERY_BLOCK, VALUE_SCALES, scratch_offsets
from ingle.devices.cpu.jit.native import dot_shorts, fma
from ingle.devices.cpu.jit.tiles import (
    address_of,
    as_bytes,
    as_f32,
    as_i32,
    as_i64,
    as_u16,
    full,
    load,
    max_of,
    maximum,
    only_lanes,
    prefetch,
    spread,
    store,
    sum_of,
    to_float,
)
from ingle.devices.cpu.jit.tracing import F32, I32, I64, U16, Bytes, Function, Tile, compiled, traced
from ingle.devices.cpu.jit.values import ISA, LANES, PANEL, VECTORS
from ingle.devices.cpu.kernels.functions import LOG2_E, exp2
from ingle.devices.cpu.kernels.loops import in_tiles
from ingle.devices.cpu.kernels.write_kv import VALUE_LIMIT, key_offset, store_shorts, to_fixed_length, value_offset
from ingle.devices.cpu.records import SLOT_TAIL, SPAN

NO_SCORE = -1e30
WEIGHT_LIMIT = 32767.0
WEIGHT_BUDGET = 2**31 / VALUE_LIMIT - SPAN  # for a span's integer weights together, so that no sum overflows
SPAN_PAGES = SPAN // PAGE

_scratch_offsets = compiled(scratch_offsets)


def _product_tile(rows: int) -> Function:
    """out[rows, PANEL] = x[rows, :] @ (`count` strips, end to end), in pairs of int16.

    While it reads one strip it fetches the next in the list, which has an entry past the last.
    """

    @traced
    def add_pair(total: Tile, strip: I32, x: I32, x_stride: int, ahead: I32) -> Tile:
        prefetch(ahead, 4 * PANEL)
        return dot_shorts(total, load(strip, VECTORS), spread(x, rows, x_stride))

    @compiled
    def tile(row: int, strips: I64, count: int, pairs: int, x: I32, x_stride: int, out: I32, out_stride: int) -> None:
        total, inputs = full(0, rows, VECTORS), x + row * x_stride
        for index in range(count):
            strip, ahead = as_i32(strips[index]), as_i32(strips[index + 1])
            for pair in range(pairs):
                total = add_pair(total, strip + pair * PANEL, inputs + pair, x_stride, ahead + pair * PANEL)
            inputs += pairs
        store(out + row * out_stride, total, out_stride)

    return tile


_product = in_tiles((ISA.tile_rows, 3, 2, 1), _product_tile)


@traced
def _score(dots: I32, key_scales: F32, query_scale: float, start: int, end: int) -> Tile:
    """Turns a panel of dot products into scores, in place. Only its tokens from `start` to `end` are visible."""
    scores = to_float(load(dots, VECTORS)) * load(key_scales, VECTORS) * query_scale
    store(as_f32(dots), scores := only_lanes(scores, start, end, -math.inf))
    return scores


@traced
def _exponentiate(
    scores: F32, value_scales: F32, top: float, mass: Tile, total: Tile, peak: Tile
) -> tuple[Tile, Tile, Tile]:
    """Turns a panel of scores into weights for the integer values, in place."""
    for start in range(0, PANEL, LANES):
        exponentials = exp2(load(scores + start) - top)
        weights = exponentials * load(value_scales + start)
        store(scores + start, weights)
        mass, total, peak = mass + exponentials, total + weights, maximum(peak, weights)
    return mass, total, peak


@traced
def _weight_unit(total: Tile, peak: Tile) -> tuple[Tile, Tile]:
    unit = maximum(max_of(peak) * (1 / WEIGHT_LIMIT), maximum(1e-35, sum_of(total) * (1 / WEIGHT_BUDGET)))
    return unit, 1.0 / unit


@compiled
def _softmax(
    dots: I32, size: int, rows: int, visible: I32, scales: F32, query_scales: F32, out: U16, statistics: F32
) -> None:
    """Turns the dot products with `size` tokens into integer weights. Query r sees `visible[2r]` to `visible[2r + 1]`.

    A query's statistics are its greatest score, the sum of its exponentials, its weights' unit, and the unit's inverse.

    Each pass ends in a slow reduction. Doing it for all queries before the next pass lets those overlap.
    """
    scores = as_f32(dots)
    for row in range(rows):
        tops = full(NO_SCORE, 1, VECTORS)
        for i in range(0, size, PANEL):
            start, end = visible[2 * row] - i, visible[2 * row + 1] - i
            tops = maximum(tops, _score(dots + (row * SPAN + i), scales + i, query_scales[row], start, end))
        statistics[4 * row] = max_of(tops)
    for row in range(rows):
        stats, mass, total, peak = statistics + 4 * row, full(0.0), full(0.0), full(0.0)
        top = stats[0]
        for i in range(0, size, PANEL):
            mass, total, peak = _exponentiate(scores + (row * SPAN + i), scales + (SPAN + i), top, mass, total, peak)
        stats[1] = sum_of(mass)
        stats[2], stats[3] = _weight_unit(total, peak)
    for row in range(rows):
        inverse = statistics[4 * row + 3]
        for i in range(row * SPAN, row * SPAN + size, PANEL):
            store_shorts(out + i, scores + i, inverse, VECTORS)


@compiled
def _clear(result: F32, size: int) -> None:
    for i in range(0, size, LANES):
        store(result + i, full(0.0))
    result[size], result[size + 1] = NO_SCORE, 0.0


@traced
def _merge_statistics(tail: F32, top: float, mass: float) -> tuple[Tile, Tile]:
    """Returns what the old values and the new are to be multiplied by."""
    greatest = maximum(tail[0], top)
    old, new = exp2(tail[0] - greatest), exp2(top - greatest)
    tail[0], tail[1] = greatest, fma(tail[1], old, mass * new)
    return old, new


@traced
def _merge_values(result: F32, old: float, values: Tile, unit: float, new: float) -> None:
    store(result, fma(load(result), old, to_float(values) * unit * new))


@compiled
def _gather_scales(scales: F32, pages: I64, count: int, head_at: int, used: int) -> None:
    for page in range(count):
        stored = as_f32(pages[page] + head_at)
        for i in range(0, PAGE, PANEL):
            store(scales + (page * PAGE + i), load(stored + (KEY_SCALES // 4 + i), VECTORS))
            store(scales + (SPAN + page * PAGE + i), load(stored + (VALUE_SCALES // 4 + i), VECTORS))
    for i in range(used, count * PAGE):  # left by an earlier owner of the page
        scales[SPAN + i] = 0.0


@compiled
def _list_strips(strips: I64, pages: I64, count: int, head_at: int, used: int, key_size: int, value_size: int) -> int:
    """Those of keys, and then each strip of dimensions of the values, page by page. Returns how many are of keys."""
    key_strips = (used + PANEL - 1) // PANEL
    for strip in range(key_strips):
        strips[strip] = pages[strip * PANEL // PAGE] + head_at + key_offset(strip * PANEL % PAGE, 0, key_size, PANEL)
    for strip in range(value_size // PANEL):
        strip_at = head_at + value_offset(0, strip * PANEL, key_size, PANEL)
        for page in range(count):
            strips[key_strips + strip * count + page] = pages[page] + strip_at
    return key_strips


def attend() -> Function:
    """A unit is one task for one head of keys, with all the query heads that share it."""

    def kernel(
        first: int, last: int, scratch: Bytes, queries: F32, queries_stride: int, heads: int, group: int,
        key_size: int, value_size: int, scale: float, window: int, causal: int, step: I64, positions: I64, tasks: I64,
        slots: I64, pages_field: int, offset: int, head_bytes: int, partials: F32,
    ) -> None:  # fmt: skip
        """`value_size` is padded to whole panels. A `window` of 0 is none."""
        at = _scratch_offsets(group, key_size, value_size)
        scales, statistics, visible = as_f32(scratch + at[0]), as_f32(scratch + at[1]), as_i32(scratch + at[2])
        dots, weights, sums = as_i32(scratch + at[3]), as_i32(scratch + at[4]), as_i32(scratch + at[5])
        shorts, query_scales, strips = as_i32(scratch + at[6]), as_f32(scratch + at[7]), as_i64(scratch + at[8])
        slot_size, key_pairs = value_size + SLOT_TAIL, key_size // 2
        for unit in range(first, last):
            head, task = unit // tasks[0], tasks + (1 + unit % tasks[0] * records.TASK_FIELDS)
            feed = step + (records.STEP_HEADER + task[records.TASK_FEED] * records.FEED_FIELDS)
            row, count = task[records.TASK_ROW], task[records.TASK_TOKENS] * group
            table, head_at = as_i64(feed[pages_field]), offset + head * head_bytes
            results = partials + (task[records.TASK_PART] * heads + head * group) * slot_size
            for query in range(count):
                token, member = row + query // group, query % group
                source = queries + (token * queries_stride + (head * group + member) * key_size)
                length = to_fixed_length(as_u16(shorts + query * key_pairs), source, key_size)
                query_scales[query] = length * scale * LOG2_E
                _clear(results + (slots[token] * heads + member) * slot_size, value_size)

            feed_end = feed[records.FEED_POSITION] + feed[records.FEED_TOKENS]
            task_start = max(0, positions[row] + 1 - window) if window else 0
            task_end = positions[row] + task[records.TASK_TOKENS] if causal else feed_end
            end_page = (task_end + PAGE - 1) // PAGE
            for span in range(task[records.TASK_FIRST_SPAN], task[records.TASK_LAST_SPAN]):
                first_page = max(span * SPAN_PAGES, task_start // PAGE)
                page_count = min((span + 1) * SPAN_PAGES, end_page) - first_page
                if page_count <= 0:
                    continue
                pages, origin, size = table + first_page, first_page * PAGE, page_count * PAGE
                used = min(size, task_end - origin)
                _gather_scales(scales, pages, page_count, head_at, used)
                key_strips = _list_strips(strips, pages, page_count, head_at, used, key_size, value_size)
                later = table + min(first_page + page_count, end_page - 1)
                strips[key_strips + value_size // PANEL * page_count] = later[0] + head_at + KEYS
                for page in range(min(SPAN_PAGES, end_page - first_page - page_count)):
                    prefetch(as_bytes(later[page] + head_at), KEYS)

                for block in range(0, count, QUERY_BLOCK):
                    rows, x = min(QUERY_BLOCK, count - block), shorts + block * key_pairs
                    for i in range(key_strips):
                        _product(0, rows, (strips + i, 1, key_pairs, x, key_pairs, dots + i * PANEL, SPAN))
                    for i in range(rows):
                        position = positions[row] + (block + i) // group
                        visible[2 * i] = position + 1 - window - origin if window else 0
                        visible[2 * i + 1] = (position + 1 if causal else feed_end) - origin
                    _softmax(dots, size, rows, visible, scales, query_scales + block, as_u16(weights), statistics)
                    for i in range(0, value_size, PANEL):
                        values = strips + (key_strips + i // PANEL * page_count)
                        _product(0, rows, (values, page_count, PAGE // 2, weights, SPAN // 2, sums + i, value_size))
                    for i in range(rows):
                        token, member = row + (block + i) // group, (block + i) % group
                        result, stats = results + (slots[token] * heads + member) * slot_size, statistics + 4 * i
                        old, new = _merge_statistics(result + value_size, stats[0], stats[1])
                        for j in range(0, value_size, LANES):
                            _merge_values(result + j, old, load(sums + (i * value_size + j)), stats[2], new)

    return kernel


@traced
def _finish(out: F32, result: F32, kept: float, mass: float) -> None:
    store(out, load(result) * (kept / mass))


def merge() -> Function:
    """Merges each row's slots and divides by the mass. A sink is a score with no value. A unit is a head of a row."""

    def kernel(
        first: int, last: int, scratch: Bytes, partials: F32, slots: I64, heads: int, value_size: int,
        padded_size: int, sinks: F32, out: F32, out_stride: int,
    ) -> None:  # fmt: skip
        slot_size = padded_size + SLOT_TAIL
        for unit in range(first, last):
            row, head = unit // heads, unit % heads
            result = partials + (slots[row] * heads + head) * slot_size
            tail = result + padded_size
            for slot in range(slots[row] + 1, slots[row + 1]):
                part = partials + (slot * heads + head) * slot_size
                old, new = _merge_statistics(tail, part[padded_size], part[padded_size + 1])
                for i in range(0, value_size, LANES):
                    _merge_values(result + i, old, load(part + i), 1.0, new)
            kept = _merge_statistics(tail, sinks[head] * LOG2_E, 1.0)[0] if address_of(sinks) else 1.0
            for i in range(0, value_size, LANES):
                _finish(out + (row * out_stride + head * value_size + i), result + i, kept, tail[1])

    return kernel
