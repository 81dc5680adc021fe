"""The first operations of a step: from its feeds, the tables that the other kernels go by (see `records`)."""

from ingle.devices.cpu import records
from ingle.devices.cpu.jit.tiles import as_bytes, touch
from ingle.devices.cpu.jit.tracing import I64, Bytes, Function, compiled
from ingle.devices.cpu.memory import HUGE_PAGE


@compiled
def _set_batch(batch: I64, rows: int) -> None:
    batch[records.BATCH_ROWS], batch[records.BATCH_SEGMENTS] = rows, min(rows, 1)
    batch[records.BATCH_HEADER + records.SEGMENT_ROWS] = rows


@compiled
def _add_task(tasks: I64, feed: int, row: int, tokens: int, part: int, last_span: int) -> None:
    task = tasks + (1 + tasks[0] * records.TASK_FIELDS)
    task[records.TASK_FEED], task[records.TASK_ROW], task[records.TASK_TOKENS] = feed, row, tokens
    task[records.TASK_PART] = part
    task[records.TASK_FIRST_SPAN], task[records.TASK_LAST_SPAN] = last_span - 1 if part else 0, last_span
    tasks[0] += 1


def plan() -> Function:
    """`tasks` is a count and then the records. Row r's slots run from `slots[r]` to `slots[r + 1]`."""

    def kernel(
        first: int, last: int, scratch: Bytes, step: I64, tokens: I64, outputs: I64, logits: I64, feeds: I64,
        positions: I64, output_rows: I64, tasks: I64, slots: I64,
    ) -> None:  # fmt: skip
        row = output = tasks[0] = 0
        spare = records.SPARE_SLOTS
        for index in range(step[records.STEP_FEEDS]):
            feed = step + (records.STEP_HEADER + index * records.FEED_FIELDS)
            count, position = feed[records.FEED_TOKENS], feed[records.FEED_POSITION]
            spans = (position + count + records.SPAN - 1) // records.SPAN
            # The first part may cover several spans, since folding them early is the same as folding them late.
            parts = min(spans, 1 + spare // count) if count <= records.TASK_MAX_TOKENS else 1
            spare -= (parts - 1) * count
            for start in range(0, count, records.TASK_MAX_TOKENS):
                for part in range(parts):
                    end = spans - parts + part + 1
                    _add_task(tasks, index, row + start, min(records.TASK_MAX_TOKENS, count - start), part, end)
            for i in range(count):
                feeds[row], positions[row], slots[row + 1] = index, position + i, slots[row] + parts
                if i >= count - feed[records.FEED_OUTPUTS]:
                    output_rows[output] = row
                    output += 1
                row += 1
        _set_batch(tokens, row)
        _set_batch(outputs, output)
        _set_batch(logits, output * step[records.STEP_LOGITS])

    return kernel


def commit() -> Function:
    """Has the system supply fresh memory, a huge page to a unit. Left alone, all threads would wait on the same one."""

    def kernel(first: int, last: int, scratch: Bytes, step: I64) -> None:
        for offset in range(first * HUGE_PAGE, last * HUGE_PAGE, 4096):
            touch(as_bytes(step[records.STEP_FRESH] + offset))

    return kernel
