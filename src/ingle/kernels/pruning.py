"""Lays out attention from the output rows alone."""

from ingle.kernels import attention, rowwise
from ingle.kernels.graph import Cache, Graph, Rows, kernel
from ingle.kernels.tables import TASK_FIELDS


def attend(graph: Graph, queries: Rows, cache: Cache, scale: float) -> Rows:
    """The queries, and the result, are rows of `graph.outputs`."""
    tasks = graph.integers("output tasks", 1 + graph.slot_capacity * TASK_FIELDS)
    graph.call(kernel("pruning", "output_tasks"), 1, None, step=graph.step, tasks=graph.tasks, out=tasks)
    attended = attention.attend(graph, rowwise.put_back(graph, queries, "all queries"), cache, scale, tasks=tasks)
    return rowwise.take(graph, attended, graph.outputs, "wanted attended")
