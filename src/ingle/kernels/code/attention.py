"""Attention over the paged cache (see `pages` for its form, and `tables` for tasks and slots).

Each span of the context gives a query a partial result: its greatest score, the sum of 2**(score - greatest), and the
values summed under those weights. Partial results are folded in the order of their spans, within a task or after.
"""

import math

from ingle.jit.native import dot_shorts, fma
from ingle.jit.tiles import (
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
    prefetch,
    spread,
    store,
    sum_of,
    to_float,
)
from ingle.jit.tracing import F32, I32, I64, U16, Bytes, Function, Tile, compiled, traced
from ingle.jit.values import ISA, LANES, PANEL, VECTORS
from ingle.kernels import tables as t
from ingle.kernels.code.functions import LOG2_E, exp2
from ingle.kernels.code.loops import in_tiles
from ingle.kernels.code.pages import KEYS, VALUE_LIMIT, VALUE_SCALES, store_shorts, to_fixed_length
from ingle.kernels.tables import PAGE, QUERY_BLOCK, SLOT_TAIL, SPAN

NO_SCORE = -1e30
WEIGHT_LIMIT = 32767.0
WEIGHT_BUDGET = 2**31 / VALUE_LIMIT - SPAN  # for a span's integer weights together, so that no sum overflows
SPAN_PAGES = SPAN // PAGE


def _product_tile(rows: int) -> Function:
    """out[rows, PANEL] = x[rows, :] @ (one strip from each of `count` pages), in pairs of int16."""

    @traced
    def add_pair(total: Tile, strip: I32, x: I32, x_stride: int, ahead: I32) -> Tile:
        prefetch(ahead, 4 * PANEL)
        return dot_shorts(total, load(strip, VECTORS), spread(x, rows, x_stride))

    @compiled
    def tile(
        row: int, pages: I64, count: int, offset: int, pairs: int, x: I32, x_stride: int, out: I32, out_stride: int,
        next_pages: I64, next_offset: int,
    ) -> None:  # fmt: skip
        total, inputs = full(0, rows, VECTORS), x + row * x_stride
        for page in range(count):
            strip, ahead = as_i32(pages[page] + offset), as_i32(next_pages[page] + next_offset)
            for pair in range(pairs):
                total = add_pair(total, strip + pair * PANEL, inputs + pair, x_stride, ahead + pair * PANEL)
            inputs += pairs
        store(out + row * out_stride, total, out_stride)

    return tile


_product = in_tiles((ISA.tile_rows, 3, 2, 1), _product_tile)


@traced
def _score(dots: I32, key_scales: F32, query_scale: float) -> None:
    store(as_f32(dots), to_float(load(dots)) * load(key_scales) * query_scale)


@traced
def _weigh(scores: F32, value_scales: F32, top: float, mass: Tile, total: Tile, peak: Tile) -> tuple[Tile, Tile, Tile]:
    """Turns scores into weights for the integer values, in place."""
    chance = exp2(load(scores) - top)
    weights = chance * load(value_scales)
    store(scores, weights)
    return mass + chance, total + weights, maximum(peak, weights)


@traced
def _weight_unit(total: Tile, peak: Tile) -> tuple[Tile, Tile]:
    unit = maximum(max_of(peak) / WEIGHT_LIMIT, maximum(1e-35, sum_of(total) / WEIGHT_BUDGET))
    return unit, 1.0 / unit


@compiled
def _soften(dots: I32, size: int, start: int, end: int, scales: F32, query_scale: float, out: U16, notes: F32) -> None:
    """Integer weights for `size` tokens, of which the query sees `start` to `end`. Notes get (top, mass, unit)."""
    scores = as_f32(dots)
    for i in range(0, size, LANES):
        _score(dots + i, scales + i, query_scale)
    for i in range(min(start, size)):
        scores[i] = -math.inf
    for i in range(max(end, 0), size):
        scores[i] = -math.inf
    tops = full(NO_SCORE)
    for i in range(0, size, LANES):
        tops = maximum(tops, load(scores + i))
    top, mass, total, peak = max_of(tops), full(0.0), full(0.0), full(0.0)
    for i in range(0, size, LANES):
        mass, total, peak = _weigh(scores + i, scales + (SPAN + i), top, mass, total, peak)
    notes[0], notes[1] = top, sum_of(mass)
    notes[2], inverse = _weight_unit(total, peak)
    for i in range(0, size, LANES):
        store_shorts(out + i, scores + i, inverse)


@compiled
def _clear(result: F32, size: int) -> None:
    for i in range(0, size, LANES):
        store(result + i, full(0.0))
    result[size], result[size + 1] = NO_SCORE, 0.0


@traced
def _fold_tail(tail: F32, top: float, mass: float) -> tuple[Tile, Tile]:
    """Returns what the old values and the new are to be multiplied by."""
    greatest = maximum(tail[0], top)
    old, new = exp2(tail[0] - greatest), exp2(top - greatest)
    tail[0], tail[1] = greatest, fma(tail[1], old, mass * new)
    return old, new


@traced
def _fold_values(result: F32, old: float, values: Tile, unit: float, new: float) -> None:
    store(result, fma(load(result), old, to_float(values) * unit * new))


def attend() -> Function:
    """A unit is one task for one head of keys, with all the query heads that share it."""

    def kernel(
        first: int, last: int, scratch: Bytes, queries: F32, queries_stride: int, heads: int, group: int,
        key_size: int, value_size: int, scale: float, window: int, causal: int, step: I64, positions: I64, tasks: I64,
        slots: I64, pages_field: int, offset: int, head_bytes: int, partials: F32,
    ) -> None:  # fmt: skip
        """`value_size` is padded to whole panels. A `window` of 0 is none."""
        scales = as_f32(scratch)  # [keys, values][SPAN]
        notes = scales + 2 * SPAN  # [QUERY_BLOCK][4]
        dots = as_i32(notes + 4 * QUERY_BLOCK)  # [QUERY_BLOCK][SPAN]
        weights = dots + QUERY_BLOCK * SPAN  # int16 [QUERY_BLOCK][SPAN]
        sums = weights + QUERY_BLOCK * SPAN // 2  # [QUERY_BLOCK][value_size]
        shorts = sums + QUERY_BLOCK * value_size  # int16 [queries][key_size]
        query_scales = as_f32(shorts + t.TASK_MAX_TOKENS * group * key_size // 2)
        slot_size, key_pairs = value_size + SLOT_TAIL, key_size // 2
        for unit in range(first, last):
            head, task = unit // tasks[0], tasks + (1 + unit % tasks[0] * t.TASK_FIELDS)
            feed, row = step + (t.STEP_HEADER + task[t.TASK_FEED] * t.FEED_FIELDS), task[t.TASK_ROW]
            table, keys_at = as_i64(feed[pages_field]), offset + head * head_bytes + KEYS
            values_at, count = keys_at + 2 * PAGE * key_size, task[t.TASK_TOKENS] * group
            results = partials + (task[t.TASK_PART] * heads + head * group) * slot_size
            for query in range(count):
                token, member = row + query // group, query % group
                source = queries + (token * queries_stride + (head * group + member) * key_size)
                length = to_fixed_length(as_u16(shorts + query * key_pairs), source, key_size)
                query_scales[query] = length * scale * LOG2_E
                _clear(results + (slots[token] * heads + member) * slot_size, value_size)

            feed_end = feed[t.FEED_POSITION] + feed[t.FEED_TOKENS]
            task_start = max(0, positions[row] + 1 - window) if window else 0
            task_end = positions[row] + task[t.TASK_TOKENS] if causal else feed_end
            end_page = (task_end + PAGE - 1) // PAGE
            for span in range(task[t.TASK_FIRST_SPAN], task[t.TASK_LAST_SPAN]):
                first_page = max(span * SPAN_PAGES, task_start // PAGE)
                page_count = min((span + 1) * SPAN_PAGES, end_page) - first_page
                if page_count <= 0:
                    continue
                pages, origin, size = table + first_page, first_page * PAGE, page_count * PAGE
                used = min(size, task_end - origin)
                for page in range(page_count):
                    stored = as_f32(as_bytes(pages[page] + keys_at - KEYS))
                    for i in range(0, PAGE, LANES):
                        store(scales + (page * PAGE + i), load(stored + i))
                        store(scales + (SPAN + page * PAGE + i), load(stored + (VALUE_SCALES // 4 + i)))
                for i in range(used, size):  # left by an earlier owner of the page
                    scales[SPAN + i] = 0.0

                for block in range(0, count, QUERY_BLOCK):
                    rows, x = min(QUERY_BLOCK, count - block), shorts + block * key_pairs
                    for i in range(0, used, PANEL):  # meanwhile, the values are fetched
                        one, at = pages + i // PAGE, i % PAGE * 2 * key_size
                        arguments = (one, 1, keys_at + at, key_pairs, x, key_pairs, dots + i, SPAN, one, values_at + at)
                        _product(0, rows, arguments)
                    for i in range(rows):
                        position = positions[row] + (block + i) // group
                        start = position + 1 - window - origin if window else 0
                        end = (position + 1 if causal else feed_end) - origin
                        out = as_u16(weights) + i * SPAN
                        _soften(dots + i * SPAN, size, start, end, scales, query_scales[block + i], out, notes + 4 * i)
                    later = table + min(first_page + SPAN_PAGES, end_page - page_count)
                    for i in range(0, value_size, PANEL):  # meanwhile, the next span's keys are fetched
                        at, half = 2 * PAGE * i, PAGE // 2
                        _product(
                            0, rows,
                            (pages, page_count, values_at + at, half, weights, SPAN // 2, sums + i, value_size, later,
                             keys_at + at),
                        )  # fmt: skip
                    for i in range(rows):
                        token, member = row + (block + i) // group, (block + i) % group
                        result, note = results + (slots[token] * heads + member) * slot_size, notes + 4 * i
                        old, new = _fold_tail(result + value_size, note[0], note[1])
                        for j in range(0, value_size, LANES):
                            _fold_values(result + j, old, load(sums + (i * value_size + j)), note[2], new)

    return kernel


@traced
def _finish(out: F32, result: F32, kept: float, mass: float) -> None:
    store(out, load(result) * (kept / mass))


def merge() -> Function:
    """Folds each row's slots and divides by the mass. A sink is a score with no value. A unit is a head of a row."""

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
                old, new = _fold_tail(tail, part[padded_size], part[padded_size + 1])
                for i in range(0, value_size, LANES):
                    _fold_values(result + i, old, load(part + i), 1.0, new)
            kept = _fold_tail(tail, sinks[head] * LOG2_E, 1.0)[0] if address_of(sinks) else 1.0
            for i in range(0, value_size, LANES):
                _finish(out + (row * out_stride + head * value_size + i), result + i, kept, tail[1])

    return kernel
