"""Sending each row to a few experts, and adding up what they make of it. Tables of choices are [row][used]."""

from ingle.devices.cpu import records
from ingle.devices.cpu.jit.tiles import address_of, as_i64, full, store
from ingle.devices.cpu.jit.tracing import F32, I64, Bytes, Function
from ingle.devices.cpu.jit.values import LANES
from ingle.devices.cpu.kernels.functions import LOG2_E, exp2
from ingle.devices.cpu.kernels.rows import add_scaled


def choose() -> Function:
    """A row's `used` best experts, best first, and the softmax of their scores. They are real experts even for NaN."""

    def kernel(
        first: int, last: int, scratch: Bytes, scores: F32, scores_stride: int, experts: int, used: int, choices: I64,
        shares: F32,
    ) -> None:  # fmt: skip
        for row in range(first, last):
            chosen, best = choices + row * used, shares + row * used
            for expert in range(experts):
                score = scores[row * scores_stride + expert]
                if expert < used or score > best[used - 1]:
                    rank = min(expert, used - 1)
                    while rank and score > best[rank - 1]:
                        chosen[rank], best[rank] = chosen[rank - 1], best[rank - 1]
                        rank -= 1
                    chosen[rank], best[rank] = expert, score
            top, total = best[0], 0.0
            for rank in range(used):
                best[rank] = exp2((best[rank] - top) * LOG2_E)
                total += best[rank]
            for rank in range(used):
                best[rank] /= total

    return kernel


def sort() -> Function:
    """Makes `batch`, with a row for each choice and a segment for each chosen expert. There is one unit.

    Each of its rows gets its row in `unsorted`, its token's row and its expert. Each choice is replaced by its row.
    """

    def kernel(
        first: int, last: int, scratch: Bytes, unsorted: I64, unsorted_sources: I64, experts: int, used: int,
        choices: I64, batch: I64, picks: I64, sources: I64, owners: I64,
    ) -> None:  # fmt: skip
        rows, cursors = unsorted[records.BATCH_ROWS], as_i64(scratch)
        for expert in range(experts):
            cursors[expert] = 0
        for i in range(rows * used):
            cursors[choices[i]] += 1
        start = segments = 0
        for expert in range(experts):
            count, cursors[expert] = cursors[expert], start
            if count:
                segment = batch + (records.BATCH_HEADER + segments * records.SEGMENT_FIELDS)
                segment[records.SEGMENT_MATRIX] = expert
                segment[records.SEGMENT_START], segment[records.SEGMENT_ROWS] = start, count
                start, segments = start + count, segments + 1
        batch[records.BATCH_ROWS], batch[records.BATCH_SEGMENTS] = start, segments
        for row in range(rows):
            token = unsorted_sources[row] if address_of(unsorted_sources) else row
            for i in range(row * used, (row + 1) * used):
                expert = choices[i]
                place = choices[i] = cursors[expert]
                picks[place], sources[place], owners[place], cursors[expert] = row, token, expert, place + 1

    return kernel


def combine() -> Function:
    """A row's terms are added in the order of its own choices, which no other row affects."""

    def kernel(
        first: int, last: int, scratch: Bytes, x: F32, x_stride: int, width: int, used: int, places: I64, shares: F32,
        out: F32, out_stride: int,
    ) -> None:  # fmt: skip
        for row in range(first, last):
            for i in range(0, width, LANES):
                total = full(0.0)
                for choice in range(row * used, (row + 1) * used):
                    total = add_scaled(total, x + (places[choice] * x_stride + i), shares[choice])
                store(out + (row * out_stride + i), total)

    return kernel
