"""Attention for the output rows alone, in layers that write no keys or values."""

from ingle.jit.tracing import I64, Bytes, Function
from ingle.kernels import tables as t


def output_tasks() -> Function:
    """Copies the attention tasks, cut down to each feed's output rows. There is one unit."""

    def kernel(first: int, last: int, scratch: Bytes, step: I64, tasks: I64, out: I64) -> None:
        out[0] = 0
        for index in range(tasks[0]):
            task, kept = tasks + (1 + index * t.TASK_FIELDS), out + (1 + out[0] * t.TASK_FIELDS)
            feed = step + (t.STEP_HEADER + task[t.TASK_FEED] * t.FEED_FIELDS)
            start = max(task[t.TASK_ROW], feed[t.FEED_ROW] + feed[t.FEED_TOKENS] - feed[t.FEED_OUTPUTS])
            end = task[t.TASK_ROW] + task[t.TASK_TOKENS]
            if start < end:
                for field in range(t.TASK_FIELDS):
                    kept[field] = task[field]
                kept[t.TASK_ROW], kept[t.TASK_TOKENS] = start, end - start
                out[0] += 1

    return kernel
