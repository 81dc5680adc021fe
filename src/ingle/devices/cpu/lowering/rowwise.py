"""Lowers the operations that treat each row by itself. Each returns its result's rows."""

from ingle.devices.cpu.lowering.plan import Batch, Plan, Rows, kernel, require_whole_registers
from ingle.devices.cpu.memory import Place


def rms_norm(
    plan: Plan, x: Rows, weight: Place | None, epsilon: float, out: Rows, parts: int = 1, *, gain: float = 1.0,
    accumulate: bool = False,
) -> Rows:  # fmt: skip
    """Where x is wider than `out`, only the start of each of its parts counts."""
    width = out.width // parts
    require_whole_registers(width, "the width of a normalised vector")
    plan.call(
        kernel("rows", "rms_norm"), 1, x.batch.place, x=x, out=out, weight=weight, width=width, parts=parts,
        spacing=x.width // parts, epsilon=epsilon, gain=gain, accumulate=accumulate,
    )  # fmt: skip
    return out


def layer_norm(plan: Plan, x: Rows, weight: Place, bias: Place, epsilon: float) -> Rows:
    require_whole_registers(x.width, "the width of a normalised vector")
    code = kernel("rows", "layer_norm")
    plan.call(code, 1, x.batch.place, x=x, weight=weight, bias=bias, width=x.width, epsilon=epsilon)
    return x


def gate(plan: Plan, activation: str, gates: Rows, x: Rows, parts: int = 1) -> Rows:
    """x *= activation(gates). Where the gates are wider than x, only the end of each of their parts counts."""
    width, spacing = x.width // parts, gates.width // parts
    require_whole_registers(width, "the width of a gated vector")
    plan.call(
        kernel("rows", "gate", activation), 1, x.batch.place, gates=gates.columns(spacing - width, width), x=x,
        width=width, parts=parts, spacing=spacing,
    )  # fmt: skip
    return x


def activate(plan: Plan, activation: str, x: Rows, inner: float = 1.0, outer: float = 1.0) -> Rows:
    """x = outer * activation(inner * x)"""
    plan.call(kernel("rows", "activate", activation), 1, x.batch.place, x=x, width=x.width, inner=inner, outer=outer)
    return x


def add(plan: Plan, out: Rows, x: Rows, factor: float = 1.0) -> Rows:
    """out += factor * x"""
    assert out.width == x.width
    plan.call(kernel("rows", "add"), 1, out.batch.place, x=x, out=out, width=x.width, factor=factor)
    return out


def scale(plan: Plan, x: Rows, factors: Rows, picks: Place | None = None, activation: str = "identity") -> Rows:
    """Multiplies row r by a function of the first value in row r, or row `picks[r]`, of `factors`."""
    plan.call(kernel("rows", "scale", activation), 1, x.batch.place, x=x, width=x.width, factors=factors, picks=picks)
    return x


def gather(plan: Plan, x: Rows, batch: Batch) -> Rows:
    """The tokens' rows that `batch` stands for."""
    return _move(plan, x, plan.rows(x.width, batch), batch, batch.sources)


def scatter(plan: Plan, x: Rows, out: Rows) -> Rows:
    """The reverse of `gather`. The other rows of `out` stay as they are."""
    return _move(plan, x, out, x.batch, x.batch.sources, back=True)


def copy(plan: Plan, x: Rows) -> Rows:
    return _move(plan, x, plan.rows(x.width, x.batch), x.batch, None)


def _move(plan: Plan, x: Rows, out: Rows, moved: Batch, sources: Place | None, back: bool = False) -> Rows:
    plan.call(kernel("rows", "move"), 1, moved.place, x=x, sources=sources, out=out, width=x.width, back=back)
    return out


def scale_for_adapter(plan: Plan, x: Rows, adapter: int, factor: float) -> Rows:
    plan.call(
        kernel("rows", "scale_for_adapter"), 1, x.batch.place, x=x, width=x.width, sources=x.batch.sources,
        feeds=plan.feeds, step=plan.step, adapter=adapter, factor=factor,
    )  # fmt: skip
    return x
