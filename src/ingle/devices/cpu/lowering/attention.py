"""Lowers attention, and the writes to the KV cache that it reads."""

import numpy as np
from numpy.typing import NDArray

from ingle.base.errors import UnsupportedModelError
from ingle.devices.cpu import attention_layout, records
from ingle.devices.cpu.lowering import rowwise
from ingle.devices.cpu.lowering.plan import Cache, Plan, Rows, kernel, require_whole_registers
from ingle.devices.cpu.memory import Place, round_up


def write_kv(plan: Plan, keys: Rows, values: Rows, heads: int, window: int = 0) -> Cache:
    key_size, value_size = keys.width // heads, values.width // heads
    for size in (key_size, value_size):
        require_whole_registers(size, "the size of an attention head")
    if window and plan.window not in (0, window):
        raise UnsupportedModelError("the native backend needs all windowed layers to have the same window")
    plan.window = window or plan.window
    padded = round_up(value_size, plan.isa.panel)
    head_bytes = attention_layout.head_bytes(key_size, padded)
    arguments = {
        "pages_field": records.FEED_WINDOW_PAGES if window else records.FEED_FULL_PAGES,
        "offset": (plan.window_page if window else plan.full_page).reserve(heads * head_bytes).offset,
        "head_bytes": head_bytes,
        "key_size": key_size,
    }
    plan.need_scratch(2 * max(key_size, value_size))
    plan.call(
        kernel("write_kv", "write_kv"), heads, plan.tokens.place, keys=keys, values=values, value_size=value_size,
        batch=plan.tokens.place, step=plan.step, feeds=plan.feeds, positions=plan.positions, **arguments,
    )  # fmt: skip
    plan.caches.append(Cache(heads, key_size, value_size, padded, window, arguments))
    return plan.caches[-1]


def attend(
    plan: Plan,
    queries: Rows,
    cache: Cache,
    scale: float,
    sinks: Place | None = None,
    causal: bool = True,
    tasks: Place | None = None,
) -> Rows:
    """Without `causal`, a query sees to the end of its feed. Only rows that `tasks` cover get a result."""
    tasks = tasks or plan.tasks
    heads, padded = queries.width // cache.key_size, cache.padded_value_size
    group = heads // cache.heads
    assert queries.width == group * cache.heads * cache.key_size
    partials = plan.buffer("partials", 4 * plan.slot_capacity * heads * (padded + records.SLOT_TAIL))
    plan.need_scratch(attention_layout.scratch_offsets(group, cache.key_size, padded)[-1])
    plan.call(
        kernel("flash_attention", "attend"), cache.heads, tasks, queries=queries, heads=heads, group=group,
        value_size=padded, scale=scale, window=cache.window, causal=causal, step=plan.step,
        positions=plan.positions, tasks=tasks, slots=plan.slots, partials=partials, **cache.arguments,
    )  # fmt: skip
    out = plan.rows(heads * cache.value_size, plan.tokens)
    plan.call(
        kernel("flash_attention", "merge"), heads, plan.tokens.place, partials=partials, slots=plan.slots, heads=heads,
        value_size=cache.value_size, padded_size=padded, sinks=sinks, out=out,
    )  # fmt: skip
    return out


def attend_from_outputs(
    plan: Plan, queries: Rows, cache: Cache, scale: float, sinks: Place | None, causal: bool
) -> Rows:
    """`attend` where the queries, and the result, are only the output rows."""
    tasks = plan.integers("output tasks", 1 + plan.slot_capacity * records.TASK_FIELDS)
    plan.call(kernel("pruning", "output_tasks"), 1, None, step=plan.step, tasks=plan.tasks, out=tasks)
    all_queries = rowwise.scatter(plan, queries, plan.rows(queries.width, plan.tokens))
    return rowwise.gather(plan, attend(plan, all_queries, cache, scale, sinks, causal, tasks), plan.outputs)


def erase_unused(plan: Plan, page: NDArray[np.uint8], windowed: bool, used: int) -> None:
    """Zeroes what lies in a page after its first `used` tokens."""
    for cache in (cache for cache in plan.caches if bool(cache.window) == windowed):
        kept = attention_layout.token_of_each_byte(cache.key_size, cache.padded_value_size, plan.isa.panel) < used
        page[cache.arguments["offset"] :][: cache.heads * len(kept)].reshape(cache.heads, -1)[:] *= kept
