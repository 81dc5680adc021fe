"""An entry point of a model: some named results, and every operation that they need."""

from operator import attrgetter

from ingle.graph.ops import Op


class Graph:
    def __init__(self, **outputs: Op) -> None:
        self.outputs = outputs
        needed, pending = set[Op](), list(outputs.values())
        while pending:
            if (op := pending.pop()) not in needed:
                needed.add(op)
                pending += op.inputs
        self.ops = sorted(needed, key=attrgetter("serial"))  # as the family wrote them, so inputs come first
