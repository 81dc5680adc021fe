"""Lays out attention, and the cache that it reads."""

import numpy as np
from numpy.typing import NDArray

from ingle.errors import UnsupportedModelError
from ingle.jit.memory import Place, round_up
from ingle.kernels import tables as t
from ingle.kernels.graph import Cache, Graph, Rows, kernel, require_whole_registers


def remember(graph: Graph, keys: Rows, values: Rows, heads: int, window: int = 0) -> Cache:
    key_size, value_size = keys.width // heads, values.width // heads
    for size in (key_size, value_size):
        require_whole_registers(size, "the size of an attention head")
    if window and graph.window not in (0, window):
        raise UnsupportedModelError("the native backend needs all windowed layers to have the same window")
    graph.window = window or graph.window
    padded = round_up(value_size, graph.isa.panel)
    head_bytes = t.page_bytes(key_size, padded)
    arguments = {
        "pages_field": t.FEED_WINDOW_PAGES if window else t.FEED_FULL_PAGES,
        "offset": (graph.window_page if window else graph.full_page).reserve(heads * head_bytes).offset,
        "head_bytes": head_bytes,
        "key_size": key_size,
    }
    graph.need_scratch(2 * max(key_size, value_size))
    graph.call(
        kernel("pages", "remember"), heads, graph.tokens.place, keys=keys, values=values, value_size=value_size,
        batch=graph.tokens.place, step=graph.step, feeds=graph.feeds, positions=graph.positions, **arguments,
    )  # fmt: skip
    graph.caches.append(Cache(heads, key_size, value_size, padded, window, arguments))
    return graph.caches[-1]


def attend(
    graph: Graph,
    queries: Rows,
    cache: Cache,
    scale: float,
    sinks: Place | None = None,
    causal: bool = True,
    tasks: Place | None = None,
) -> Rows:
    """Without `causal`, a query sees to the end of its feed. Only rows that `tasks` cover get a result."""
    tasks = tasks or graph.tasks
    heads, padded = queries.width // cache.key_size, cache.padded_value_size
    group = heads // cache.heads
    assert queries.width == group * cache.heads * cache.key_size
    partials = graph.buffer("partials", 4 * graph.slot_capacity * heads * (padded + t.SLOT_TAIL))
    per_query, per_block_row = 2 * cache.key_size + 4, 24 + 6 * t.SPAN + 4 * padded
    per_span = 16 * t.SPAN + 8 * padded  # its scales, and the list of its strips
    graph.need_scratch(per_span + t.QUERY_BLOCK * per_block_row + t.TASK_MAX_TOKENS * group * per_query)
    graph.call(
        kernel("attention", "attend"), cache.heads, tasks, queries=queries, heads=heads, group=group,
        value_size=padded, scale=scale, window=cache.window, causal=causal, step=graph.step,
        positions=graph.positions, tasks=tasks, slots=graph.slots, partials=partials, **cache.arguments,
    )  # fmt: skip
    out = graph.rows("attended", heads * cache.value_size, graph.tokens)
    graph.call(
        kernel("attention", "merge"), heads, graph.tokens.place, partials=partials, slots=graph.slots, heads=heads,
        value_size=cache.value_size, padded_size=padded, sinks=sinks, out=out,
    )  # fmt: skip
    return out


def erase_unused(graph: Graph, page: NDArray[np.uint8], windowed: bool, used: int) -> None:
    """Zeroes what lies in a page after its first `used` tokens. `code/pages.py` describes the order."""
    tokens, panel = np.arange(t.PAGE), graph.isa.panel
    for cache in (cache for cache in graph.caches if bool(cache.window) == windowed):
        keys = np.tile(tokens.reshape(-1, panel).repeat(4, axis=1), cache.key_size // 2)
        values = np.tile(tokens.reshape(-1, 2).repeat(2, axis=1), panel)
        owners = [tokens.repeat(4)] * 2 + [keys] + [values] * (cache.padded_value_size // panel)
        kept = np.concatenate(owners, axis=None) < used
        page[cache.arguments["offset"] :][: cache.heads * len(kept)].reshape(cache.heads, -1)[:] *= kept
