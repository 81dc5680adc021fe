"""The first operations of a step: from its feeds, the tables that the other kernels go by (see `tables`)."""

from ingle.jit.memory import HUGE_PAGE
from ingle.jit.tiles import as_bytes, touch
from ingle.jit.tracing import I64, Bytes, Function, compiled
from ingle.kernels import tables as t


@compiled
def _set_batch(batch: I64, rows: int) -> None:
    batch[t.BATCH_ROWS], batch[t.BATCH_SEGMENTS], batch[t.BATCH_HEADER + t.SEGMENT_ROWS] = rows, min(rows, 1), rows


@compiled
def _add_task(tasks: I64, feed: int, row: int, tokens: int, part: int, last_span: int) -> None:
    task = tasks + (1 + tasks[0] * t.TASK_FIELDS)
    task[t.TASK_FEED], task[t.TASK_ROW], task[t.TASK_TOKENS] = feed, row, tokens
    task[t.TASK_PART], task[t.TASK_FIRST_SPAN], task[t.TASK_LAST_SPAN] = part, last_span - 1 if part else 0, last_span
    tasks[0] += 1


def plan() -> Function:
    """`tasks` is a count and then the records. Row r's slots run from `slots[r]` to `slots[r + 1]`."""

    def kernel(
        first: int, last: int, scratch: Bytes, step: I64, tokens: I64, outputs: I64, logits: I64, feeds: I64,
        positions: I64, output_rows: I64, tasks: I64, slots: I64,
    ) -> None:  # fmt: skip
        row = output = tasks[0] = 0
        spare = t.SPARE_SLOTS
        for index in range(step[t.STEP_FEEDS]):
            feed = step + (t.STEP_HEADER + index * t.FEED_FIELDS)
            count, position = feed[t.FEED_TOKENS], feed[t.FEED_POSITION]
            spans = (position + count + t.SPAN - 1) // t.SPAN
            # The first part may cover several spans, since folding them early is the same as folding them late.
            parts = min(spans, 1 + spare // count) if count <= t.TASK_MAX_TOKENS else 1
            spare -= (parts - 1) * count
            for start in range(0, count, t.TASK_MAX_TOKENS):
                for part in range(parts):
                    end = spans - parts + part + 1
                    _add_task(tasks, index, row + start, min(t.TASK_MAX_TOKENS, count - start), part, end)
            for i in range(count):
                feeds[row], positions[row], slots[row + 1] = index, position + i, slots[row] + parts
                if i >= count - feed[t.FEED_OUTPUTS]:
                    output_rows[output] = row
                    output += 1
                row += 1
        _set_batch(tokens, row)
        _set_batch(outputs, output)
        _set_batch(logits, output * step[t.STEP_LOGITS])

    return kernel


def commit() -> Function:
    """Has the system supply fresh memory, a huge page to a unit. Left alone, all threads would wait on the same one."""

    def kernel(first: int, last: int, scratch: Bytes, step: I64) -> None:
        for offset in range(first * HUGE_PAGE, last * HUGE_PAGE, 4096):
            touch(as_bytes(step[t.STEP_FRESH] + offset))

    return kernel
