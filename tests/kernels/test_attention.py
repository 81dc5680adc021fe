import numpy as np
import pytest

from ingle.backends.protocol import Feed
from ingle.devices.cpu.lowering import attention
from ingle.devices.cpu.lowering.plan import Plan
from ingle.devices.cpu.weights import Weights
from tests.kernels.harness import Machine, constant, every_isa

LENGTH = 601


def reference(q, k, v, scale, window, sinks, causal):
    """q is [token, head, size]."""
    group, index = q.shape[1] // k.shape[1], np.arange(len(q))
    scores = np.einsum("qhd,khd->hqk", q, k.repeat(group, 1), dtype=np.float64) * scale
    distance = index[:, None] - index
    scores[:, (causal & (distance < 0)) | (distance >= (window or len(q)))] = -np.inf
    weights = np.exp(scores)
    weights /= weights.sum(2, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return np.einsum("hqk,khd->qhd", weights, v.repeat(group, 1)).reshape(len(q), -1)


def lay_out(isa, arrays, window=0, sinks=None, causal=True):
    plan = Plan(Weights(isa), LENGTH)
    rows = [plan.rows(array[0].size, plan.tokens) for array in arrays]
    cache = attention.write_kv(plan, rows[1], rows[2], arrays[1].shape[1], window)
    out = attention.attend(plan, rows[0], cache, 0.3, None if sinks is None else constant(plan, sinks), causal)
    return plan, rows, out


def feed_in_chunks(machine, rows, out, arrays, sizes):
    sequence, start, results = machine.new_sequence(), 0, []
    for size in sizes:
        for target, array in zip(rows, arrays, strict=True):
            machine[target][:size] = array[start : start + size].reshape(size, -1)
        machine.step(Feed(sequence, [0] * size, 0))
        results.append(machine[out][:size].copy())
        start += size
    machine.sequences.free(sequence)
    return np.concatenate(results)


@every_isa
@pytest.mark.parametrize(
    ("heads", "shared", "key_size", "value_size", "window", "with_sinks", "causal"),
    [
        (4, 2, 128, 128, 0, False, True),
        (7, 1, 80, 48, 0, True, True),
        (3, 3, 16, 96, 100, True, True),
        (2, 1, 32, 32, 0, False, False),
    ],
)
def test_attention_matches_numpy_in_any_chunks(isa, heads, shared, key_size, value_size, window, with_sinks, causal):
    rng = np.random.default_rng(1)
    shapes = (heads, key_size), (shared, key_size), (shared, value_size)
    arrays = [rng.normal(size=(LENGTH, *shape)).astype(np.float32) for shape in shapes]
    sinks = rng.normal(3, 2, heads).astype(np.float32) if with_sinks else None
    plan, rows, out = lay_out(isa, arrays, window, sinks, causal)
    with Machine(plan) as machine:
        feed_in_chunks(machine, rows, out, [array * np.nan for array in arrays], [LENGTH])  # spoils the pages
        whole = feed_in_chunks(machine, rows, out, arrays, [LENGTH])
        np.testing.assert_allclose(whole, reference(*arrays, 0.3, window, sinks, causal), atol=4e-3)
        if causal:
            sizes = [1, 62, 1, 1, 25, 160, 5, 1, 1, 240, 14, 2, 24, 63, 1]
            np.testing.assert_array_equal(feed_in_chunks(machine, rows, out, arrays, sizes), whole)


@every_isa
def test_sums_do_not_overflow_when_everything_agrees(isa):
    arrays = [np.full((LENGTH, 1, 256), value, np.float32) for value in (0.1, -0.1, 7)]
    plan, rows, out = lay_out(isa, arrays)
    with Machine(plan) as machine:
        np.testing.assert_allclose(feed_in_chunks(machine, rows, out, arrays, [LENGTH]), 7, rtol=1e-3)
