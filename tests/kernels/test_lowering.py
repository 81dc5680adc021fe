"""Whole graphs against NumPy: a value must not change, whatever is fused, overwritten or recycled."""

import numpy as np
from numpy.testing import assert_allclose

from ingle.devices.cpu.jit.isa import selected
from ingle.devices.cpu.lowering.lower import lower
from ingle.devices.cpu.weights import Weights
from ingle.graph import ops
from ingle.graph.graph import Graph
from tests.kernels.harness import Machine, weight_from

WIDTH, TOKENS = 64, [3, 1, 4, 1, 5]
TABLE, MATRIX = np.random.default_rng(0).standard_normal((2, WIDTH, WIDTH), np.float32) / 8
table, matrix = (weight_from(data, "F32", WIDTH, WIDTH) for data in (TABLE, MATRIX))


def results_of(plan):
    with Machine(plan) as machine:
        machine.run(TOKENS)
        return {name: machine[rows][: len(TOKENS)].copy() for name, rows in plan.results.items()}


def kernels_of(plan):
    return [operation.kernel.factory for operation in plan.operations]


def test_random_graphs_with_shared_values():
    rng = np.random.default_rng(1)
    for _ in range(10):
        values = {ops.Lookup(table): TABLE[TOKENS].astype(np.float64)}
        for kind in rng.integers(5, size=25):
            a, b = (list(values)[-min(len(values), rng.geometric(0.5))] for _ in range(2))
            x, y = values[a], values[b]
            if kind == 0:
                values[ops.Add(a, ops.MatMul(b, matrix))] = x + y @ MATRIX.T
            elif kind == 1:
                values[ops.Add(a, ops.RmsNorm(b, None, 0.1))] = x + y / np.sqrt((y**2).mean(1, keepdims=True) + 0.1)
            elif kind == 2:
                values[ops.Activate(ops.Columns(a, 0, WIDTH), "tanh")] = np.tanh(x)
            elif kind == 3:
                values[ops.Gate(a, b, "sigmoid")] = x / (1 + np.exp(-y))
            else:
                values[ops.MatMul(a, matrix)] = x @ MATRIX.T
        wanted = {str(index): op for index, op in enumerate(values) if index % 5 == 0}
        found = results_of(lower(Graph(**wanted), Weights(selected()), 8))
        for name, op in wanted.items():
            assert_allclose(found[name], values[op], rtol=1e-3, atol=1e-3)


def test_a_deep_residual_network_is_fused_and_reuses_its_buffers():
    def plan_of(depth):
        x = ops.Lookup(table)
        for _ in range(depth):
            x = ops.Add(x, ops.MatMul(ops.RmsNorm(x, None, 0.1), matrix))
        return lower(Graph(x=x), Weights(selected()), 8)

    assert plan_of(2000).work.size == plan_of(1).work.size
    assert kernels_of(plan_of(1))[-3:] == ["rms_norm", "copy", "matmul"]


def test_entry_points_share_their_weights():
    weights, x = Weights(selected()), ops.Lookup(table)
    once = lower(Graph(y=ops.MatMul(x, matrix)), weights, 8)
    size = weights.region.size
    twice = lower(Graph(y=ops.MatMul(ops.MatMul(x, matrix), matrix)), weights, 8)
    assert weights.region.size == size
    assert_allclose(results_of(once)["y"], TABLE[TOKENS] @ MATRIX.T, atol=1e-5)
    assert_allclose(results_of(twice)["y"], TABLE[TOKENS] @ MATRIX.T @ MATRIX.T, atol=1e-5)
