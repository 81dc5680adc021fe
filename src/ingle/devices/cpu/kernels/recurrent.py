"""Layers that carry a state from token to token. A unit is one slice of the state, through all of one feed.

Each token does the same arithmetic wherever it falls in a feed, so results do not depend on how a text is cut.
"""

from ingle.devices.cpu import records
from ingle.devices.cpu.jit.native import fma
from ingle.devices.cpu.jit.tiles import as_f32, as_i64, full, load, prefetch, store
from ingle.devices.cpu.jit.tracing import F32, I64, Bytes, Function, Tile, compiled, traced
from ingle.devices.cpu.jit.values import ISA, LANES
from ingle.devices.cpu.kernels import functions
from ingle.devices.cpu.lowering.recurrent import CHANNELS, MAX_TAPS, state_columns

COLUMNS = state_columns(ISA)
REGISTERS, COLUMN_BYTES = COLUMNS // LANES, 4 * COLUMNS
ROWS_AHEAD = 3  # rows of activations are too far apart for the CPU to foresee


@compiled
def _drafted(feed: I64, token: int) -> int:
    """Which of the feed's states to write holds the state after this token; negative if none keeps it."""
    return token + 1 + feed[records.FEED_DRAFT] - feed[records.FEED_TOKENS]  # type: ignore[no-any-return]


def convolve(activation: str) -> Function:
    """In place, each channel by itself: x[n] = activation(sum over k of weights[k] * x[n + 1 - taps + k]).

    The state is the last inputs, as [taps - 1][width]. A slice is CHANNELS wide.
    """

    @traced
    def add_tap(total: Tile, weights: F32, x: F32) -> Tile:
        return fma(load(weights), load(x), total)

    @traced
    def finish(out: F32, total: Tile) -> None:
        store(out, getattr(functions, activation)(total))

    def kernel(
        first: int, last: int, scratch: Bytes, x: F32, x_stride: int, width: int, weights: F32, taps: int, step: I64,
        offset: int,
    ) -> None:  # fmt: skip
        ring = as_f32(scratch)  # input n is in row (n + taps - 1) % MAX_TAPS
        slices = (width + CHANNELS - 1) // CHANNELS
        for unit in range(first, last):
            feed, start = step + (records.STEP_HEADER + unit // slices * records.FEED_FIELDS), unit % slices * CHANNELS
            states, count = as_i64(feed[records.FEED_STATES]), min(CHANNELS, width - start)
            for tap in range(taps - 1):
                before = as_f32(states[0] + offset) + (tap * width + start)
                for i in range(0, count, LANES):
                    store(ring + (tap * CHANNELS + i), load(before + i) if states[0] else full(0.0))
            for token in range(feed[records.FEED_TOKENS]):
                values = x + ((feed[records.FEED_ROW] + token) * x_stride + start)
                for i in range(0, count, LANES):
                    prefetch(values + (ROWS_AHEAD * x_stride + i))
                    store(ring + ((token + taps - 1 & MAX_TAPS - 1) * CHANNELS + i), load(values + i))
                    total = full(0.0)
                    for tap in range(taps):
                        earlier = ring + ((token + tap & MAX_TAPS - 1) * CHANNELS + i)
                        total = add_tap(total, weights + (start * taps + tap * count + i), earlier)
                    finish(values + i, total)
                if _drafted(feed, token) >= 0:
                    after = as_f32(states[1 + _drafted(feed, token)] + offset) + start
                    for tap in range(taps - 1):
                        for i in range(0, count, LANES):
                            kept = ring + ((token + 1 + tap & MAX_TAPS - 1) * CHANNELS + i)
                            store(after + (tap * width + i), load(kept))

    return kernel


def delta_gates() -> Function:
    """For each head of a row: how much of its state stays, and how strongly the token is written. A unit is a row."""

    @traced
    def apply(decays: F32, strengths: F32, alpha: F32, beta: F32, rates: F32, biases: F32) -> None:
        store(decays, functions.exp2(functions.softplus(load(alpha) + load(biases)) * load(rates) * functions.LOG2_E))
        store(strengths, functions.sigmoid(load(beta)))

    def kernel(
        first: int, last: int, scratch: Bytes, alpha: F32, alpha_stride: int, beta: F32, beta_stride: int, rates: F32,
        biases: F32, heads: int, decays: F32, decays_stride: int, strengths: F32, strengths_stride: int,
    ) -> None:  # fmt: skip
        for row in range(first, last):
            for i in range(0, heads, LANES):
                apply(
                    decays + (row * decays_stride + i), strengths + (row * strengths_stride + i),
                    alpha + (row * alpha_stride + i), beta + (row * beta_stride + i), rates + i, biases + i,
                )  # fmt: skip

    return kernel


@traced
def _recall(total: Tile, state: F32, key: F32) -> Tile:
    return fma(load(state, REGISTERS), key[0], total)


@traced
def _correction(values: F32, recalled: Tile, decay: float, strength: float) -> Tile:
    return (load(values, REGISTERS) - recalled * decay) * strength


@traced
def _update(
    result: Tile, recalled: Tile, new: F32, old: F32, decay: float, change: Tile, key: F32, query: F32, next_key: F32
) -> tuple[Tile, Tile]:
    """One row of the state."""
    factors = key[0], query[0], next_key[0]
    state = fma(load(old, REGISTERS), decay, change * factors[0])
    store(new, state)
    return fma(state, factors[1], result), fma(state, factors[2], recalled)


@traced
def _store_scaled(out: F32, result: Tile, factor: float) -> None:
    store(out, result * factor)


def delta_rule() -> Function:
    """S = decay * S; S += outer(key, strength * (value - key @ S)); out = scale * query @ S.

    Columns of S do not interact, so a slice is COLUMNS of one head, stored as [size][COLUMNS]. It stays in the
    first-level cache, and each token makes one pass over it, in which the next token's key is applied as well.
    Head h uses the keys and queries of head h % key_heads.
    """

    def kernel(
        first: int, last: int, scratch: Bytes, x: F32, x_stride: int, heads: int, key_heads: int, size: int,
        decays: F32, decays_stride: int, strengths: F32, strengths_stride: int, scale: float, step: I64, offset: int,
        out: F32, out_stride: int,
    ) -> None:  # fmt: skip
        """A row of x is the queries, the keys and then the values."""
        slices = heads * size // COLUMNS
        for unit in range(first, last):
            feed, column = step + (records.STEP_HEADER + unit // slices * records.FEED_FIELDS), unit % slices * COLUMNS
            head, states, row = column // size, as_i64(feed[records.FEED_STATES]), feed[records.FEED_ROW]
            query = x + (row * x_stride + head % key_heads * size)
            key, values = query + key_heads * size, x + (row * x_stride + 2 * key_heads * size + column)
            old = as_f32(states[0] + offset) + column * size
            if not states[0]:
                old = as_f32(scratch)
                for i in range(size):
                    store(old + i * COLUMNS, full(0.0, 1, REGISTERS))
            recalled = full(0.0, 1, REGISTERS)
            for i in range(size):
                prefetch(old + (i + size) * COLUMNS, COLUMN_BYTES)
                recalled = _recall(recalled, old + i * COLUMNS, key + i)
            for token in range(feed[records.FEED_TOKENS]):
                new = as_f32(states[1 + max(0, _drafted(feed, token))] + offset) + column * size
                next_key = key + x_stride if token + 1 < feed[records.FEED_TOKENS] else key
                for i in range(0, size, 16):
                    prefetch(query + (ROWS_AHEAD * x_stride + i))
                    prefetch(key + (ROWS_AHEAD * x_stride + i))
                prefetch(values + ROWS_AHEAD * x_stride, COLUMN_BYTES)
                decay, strength = decays[row * decays_stride + head], strengths[row * strengths_stride + head]
                change = _correction(values, recalled, decay, strength)
                result = recalled = full(0.0, 1, REGISTERS)
                for i in range(size):
                    at = i * COLUMNS
                    result, recalled = _update(
                        result, recalled, new + at, old + at, decay, change, key + i, query + i, next_key + i
                    )
                _store_scaled(out + (row * out_stride + column), result, scale)
                old, row, query, key, values = new, row + 1, query + x_stride, next_key, values + x_stride

    return kernel
