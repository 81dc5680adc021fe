"""Lowers the routing of rows to experts. Matrix products then read only the experts that some row chose."""

from dataclasses import dataclass

from ingle.devices.cpu.lowering.linear import Input
from ingle.devices.cpu.lowering.plan import Batch, Plan, Rows, kernel
from ingle.devices.cpu.memory import Place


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


def route(plan: Plan, scores: Rows, used: int) -> Routing:
    experts, unsorted, size = scores.width, scores.batch, scores.batch.capacity * used
    assert 0 < used <= experts
    picks, owners, places, shares, sources = (
        plan.integers(f"routing {name}", size) for name in ("picks", "owners", "places", "shares", "sources")
    )
    batch = plan.batch("routed", size, sources, segments=experts)
    plan.need_scratch(8 * experts)
    code = kernel("experts", "choose")
    plan.call(code, 1, unsorted.place, scores=scores, experts=experts, used=used, choices=places, shares=shares)
    plan.call(
        kernel("experts", "sort"), 1, None, unsorted=unsorted.place, unsorted_sources=unsorted.sources,
        batch=batch.place, picks=picks, sources=sources, owners=owners, experts=experts, used=used, choices=places,
    )  # fmt: skip
    return Routing(experts, used, unsorted, batch, picks, owners, places, shares)


def combine(plan: Plan, x: Rows, routing: Routing) -> Rows:
    """The weighted sum of each unsorted row's rows in x."""
    out = plan.rows(x.width, routing.unsorted)
    plan.call(
        kernel("experts", "combine"), 1, out.batch.place, x=x, width=x.width, used=routing.used, places=routing.places,
        shares=routing.shares, out=out,
    )  # fmt: skip
    return out


def inputs(plan: Plan, x: Rows, routing: Routing | None) -> Input:
    """x for a stack of experts to multiply, whether its rows are sorted yet or not; or for a plain matrix."""
    if routing and x.batch is not routing.batch:
        return Input(plan, x, routing.batch, routing.picks)
    return Input(plan, x)
