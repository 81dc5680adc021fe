"""An entry point of a model: some named results, and every operation that they need."""

from collections import Counter
from operator import attrgetter

from ingle.graph.ops import Op


class Graph:
    def __init__(self, **outputs: Op) -> None:
        self.outputs = outputs
        self.uses = Counter[Op]()  # how often each result is an input or an output
        pending = list(outputs.values())
        while pending:
            if (op := pending.pop()) not in self.uses:
                pending += op.inputs
            self.uses[op] += 1
        self.ops = sorted(self.uses, key=attrgetter("serial"))  # as the family wrote them, so inputs come first
