"""Attention for the output rows alone, in layers that write no keys or values."""

from ingle.devices.cpu import records
from ingle.devices.cpu.jit.tracing import I64, Bytes, Function


def output_tasks() -> Function:
    """Copies the attention tasks, cut down to each feed's output rows. There is one unit."""

    def kernel(first: int, last: int, scratch: Bytes, step: I64, tasks: I64, out: I64) -> None:
        out[0] = 0
        for index in range(tasks[0]):
            task, kept = tasks + (1 + index * records.TASK_FIELDS), out + (1 + out[0] * records.TASK_FIELDS)
            feed = step + (records.STEP_HEADER + task[records.TASK_FEED] * records.FEED_FIELDS)
            start = max(
                task[records.TASK_ROW], feed[records.FEED_ROW] + feed[records.FEED_TOKENS] - feed[records.FEED_OUTPUTS]
            )
            end = task[records.TASK_ROW] + task[records.TASK_TOKENS]
            if start < end:
                for field in range(records.TASK_FIELDS):
                    kept[field] = task[field]
                kept[records.TASK_ROW], kept[records.TASK_TOKENS] = start, end - start
                out[0] += 1

    return kernel
