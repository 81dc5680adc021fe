"""Lays out the routing of rows to experts. Matrix products then read only the experts that some row chose."""

from dataclasses import dataclass

from ingle.jit.memory import Place
from ingle.kernels.graph import Batch, Graph, Rows, kernel
from ingle.kernels.linear import Input


@dataclass(frozen=True)
class Routing:
    """Good until the next is made."""

    experts: int
    used: int  # by each row
    unsorted: Batch
    batch: Batch  # a row for each choice, sorted by expert
    picks: Place  # for each of those: its row in `unsorted`
    owners: Place  # and its expert
    places: Place  # [unsorted row, used]: a row of `batch`
    shares: Place  # float32 [unsorted row, used]


def route(graph: Graph, scores: Rows, used: int) -> Routing:
    experts, unsorted, size = scores.width, scores.batch, scores.batch.capacity * used
    assert 0 < used <= experts
    picks, owners, places, shares, sources = (
        graph.integers(f"routing {name}", size) for name in ("picks", "owners", "places", "shares", "sources")
    )
    batch = graph.batch("routed", size, sources, segments=experts)
    graph.need_scratch(8 * experts)
    code = kernel("experts", "choose")
    graph.call(code, 1, unsorted.place, scores=scores, experts=experts, used=used, choices=places, shares=shares)
    graph.call(
        kernel("experts", "sort"), 1, None, unsorted=unsorted.place, unsorted_sources=unsorted.sources,
        batch=batch.place, picks=picks, sources=sources, owners=owners, experts=experts, used=used, choices=places,
    )  # fmt: skip
    return Routing(experts, used, unsorted, batch, picks, owners, places, shares)


def combine(graph: Graph, x: Rows, routing: Routing) -> Rows:
    """The weighted sum of each unsorted row's rows in x."""
    out = graph.rows("combined", x.width, routing.unsorted)
    graph.call(
        kernel("experts", "combine"), 1, out.batch.place, x=x, width=x.width, used=routing.used, places=routing.places,
        shares=routing.shares, out=out,
    )  # fmt: skip
    return out


def inputs(graph: Graph, x: Rows, routing: Routing | None) -> Input:
    """x for a stack of experts to multiply, whether its rows are sorted yet or not; or for a plain matrix."""
    if routing and x.batch is not routing.batch:
        return Input(graph, x, routing.batch, routing.picks)
    return Input(graph, x)
