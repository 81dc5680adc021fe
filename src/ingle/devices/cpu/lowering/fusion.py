"""Finds the operations of a graph that one kernel call can do together."""

from ingle.graph import ops
from ingle.graph.graph import Graph

type Group = tuple[ops.Op, ...]


def fuse(graph: Graph) -> list[Group]:
    """The graph's operations in order, in groups of these kinds:

    - a matrix product or an RMS norm, and the residual addition that alone uses it;
    - consecutive matrix products of one input, such as the queries, keys and values;
    - any other operation, by itself.
    """
    uses = graph.uses
    accumulated = {
        op.x
        for op in graph.ops
        if isinstance(op, ops.Add) and op.factor == 1 and uses[op.x] == 1 and isinstance(op.x, ops.MatMul | ops.RmsNorm)
    }
    groups: list[Group] = []
    for op in graph.ops:
        if op in accumulated:
            continue
        if isinstance(op, ops.Add) and op.x in accumulated:
            groups.append((op.x, op))
        elif groups and _share_input(groups[-1][-1], op):
            groups[-1] += (op,)
        else:
            groups.append((op,))
    return groups


def _share_input(first: ops.Op, second: ops.Op) -> bool:
    if not (isinstance(first, ops.MatMul) and isinstance(second, ops.MatMul)):
        return False
    return first.x is second.x and first.route is second.route
