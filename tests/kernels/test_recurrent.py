import numpy as np
import pytest

from ingle.backends.protocol import Feed
from ingle.devices.cpu.lowering import recurrent
from ingle.devices.cpu.lowering.plan import Plan
from ingle.devices.cpu.weights import Weights
from tests.kernels.harness import Machine, constant, every_isa

LENGTH = 41
CHUNKS = [(1, 1), (1, 0), (2, 1), (19, 3), (3, 3), (15, 0)]  # tokens, and how many of them are a draft


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def whole_and_in_chunks(plan, rows, arrays, out):
    with Machine(plan) as machine:
        for chunks in ([(LENGTH, 0)], CHUNKS):
            sequence, start, results = machine.new_sequence(), 0, []
            for size, draft in chunks:
                for target, array in zip(rows, arrays, strict=True):
                    machine[target][:size] = array[start : start + size]
                machine.step(Feed(sequence, [0] * size, 0, draft))
                results.append(machine[out][:size].copy())
                start += size
            yield np.concatenate(results)


@every_isa
@pytest.mark.parametrize(("width", "taps"), [(16, 2), (272, 4), (560, 8)])
def test_convolution(isa, width, taps):
    plan, x, weights = Plan(Weights(isa), LENGTH), normal(LENGTH, width), normal(width, taps)
    rows = recurrent.convolve(plan, plan.rows(width, plan.tokens), taps, lambda: weights, "identity")
    whole, pieces = whole_and_in_chunks(plan, [rows], [x], rows)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((taps - 1, 0), (0, 0))), taps, axis=0)
    np.testing.assert_allclose(whole, (windows * weights).sum(2), atol=1e-5)
    assert np.array_equal(whole, pieces)


@every_isa
@pytest.mark.parametrize(("heads", "key_heads", "size"), [(1, 1, 128), (18, 6, 32), (3, 1, 96)])
def test_delta_rule(isa, heads, key_heads, size):
    x = normal(LENGTH, 2 * key_heads + heads, size) / size**0.5
    (alpha, beta), biases = 8 * normal(2, LENGTH, heads), normal(heads)
    rates = -np.geomspace(0.01, 30, heads, dtype=np.float32)
    plan, arrays = Plan(Weights(isa), LENGTH), [x.reshape(LENGTH, -1), alpha, beta]
    rows = [plan.rows(array.shape[1], plan.tokens) for array in arrays]
    out = recurrent.delta_rule(plan, rows[0], key_heads, *rows[1:], constant(plan, rates), constant(plan, biases))
    whole, pieces = whole_and_in_chunks(plan, rows, arrays, out)

    decays, strengths = np.exp(rates * np.logaddexp(0, alpha + biases)), 1 / (1 + np.exp(-beta))
    expected = np.zeros((LENGTH, heads, size))
    for head in range(heads):
        state, shared = np.zeros((size, size)), head % key_heads
        for token, (query, key, value) in enumerate(x[:, [shared, key_heads + shared, 2 * key_heads + head]]):
            state *= decays[token, head]
            state += np.outer(key, strengths[token, head] * (value - key @ state))
            expected[token, head] = query @ state / size**0.5
    np.testing.assert_allclose(whole, expected.reshape(LENGTH, -1), atol=2e-7)
    assert np.array_equal(whole, pieces)
