import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ingle.devices.cpu.lowering import rope, rowwise
from ingle.devices.cpu.lowering.hadamard import Transform
from ingle.devices.cpu.lowering.plan import Plan
from ingle.devices.cpu.weights import Weights
from ingle.graph.ops import HadamardTransform, RopeAngles
from tests.kernels.harness import Machine, constant, every_isa

ROWS = 5


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def result_of(isa, lay_out, *arrays):
    plan = Plan(Weights(isa), ROWS)
    rows = [plan.rows(array.shape[1], plan.tokens) for array in arrays]
    out = lay_out(plan, *rows)
    with Machine(plan) as machine:
        for target, array in zip(rows, arrays, strict=True):
            machine[target][:] = array
        machine.run([0] * ROWS)
        return machine[out].copy()


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x.astype(np.float64)))


@every_isa
def test_rms_norm_adds_the_start_of_each_part(isa):
    x, out, weight = normal(ROWS, 3 * 80), normal(ROWS, 3 * 48), normal(48)

    def lay_out(plan, x, out):
        return rowwise.rms_norm(plan, x, constant(plan, weight), 0.1, out, 3, gain=0.7, accumulate=True)

    parts = x.reshape(ROWS, 3, 80)[..., :48]
    normalised = parts / np.sqrt((parts**2).mean(2, keepdims=True) + 0.1) * weight
    assert_allclose(result_of(isa, lay_out, x, out), out + 0.7 * normalised.reshape(ROWS, -1), atol=1e-5)


@every_isa
def test_layer_norm_far_from_zero(isa):
    x, (weight, bias) = normal(ROWS, 112) + 300, normal(2, 112)
    found = result_of(isa, lambda g, x: rowwise.layer_norm(g, x, constant(g, weight), constant(g, bias), 1e-3), x)
    centred = x - x.mean(1, np.float64, keepdims=True)
    assert_allclose(found, centred / np.sqrt(centred.var(1, keepdims=True) + 1e-3) * weight + bias, atol=2e-4)


GATES = {
    "silu": lambda g, x: g * sigmoid(g) * x,
    "gelu": lambda g, x: g / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) * x,
    "clamped_swiglu": lambda g, x: np.minimum(g, 7) * sigmoid(1.702 * np.minimum(g, 7)) * (x.clip(-7, 7) + 1),
}


@every_isa
@pytest.mark.parametrize("activation", GATES)
def test_gates_at_the_end_of_each_part(isa, activation):
    gates, x = normal(ROWS, 3 * 48) * np.array([[0], [0.01], [2], [10], [1e4]], np.float32), 5 * normal(ROWS, 3 * 16)
    found = result_of(isa, lambda plan, gates, x: rowwise.gate(plan, activation, gates, x, 3), gates, x)
    expected = GATES[activation](gates.reshape(ROWS, 3, 48)[..., 32:].reshape(ROWS, -1).astype(np.float64), x)
    assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@every_isa
def test_soft_cap_on_an_odd_width(isa):
    x = normal(ROWS, 37) * np.array([[0], [1], [30], [300], [1e9]], np.float32)
    found = result_of(isa, lambda plan, x: rowwise.activate(plan, "tanh", x, 1 / 30, 30.0), x)
    assert_allclose(found, 30 * np.tanh(x / 30), atol=2e-5)


@every_isa
@pytest.mark.parametrize("adjacent", [False, True])
def test_rotation_of_part_of_each_head(isa, adjacent):
    x, speeds = normal(ROWS, 3 * 32), np.geomspace(1e5, 1e-3, 11)
    angles = RopeAngles(lambda: speeds, np.zeros(11, np.int64), 1.2, 0.4, 2)

    def lay_out(plan, x):
        return rope.rotate(plan, x, 3, rope.angles(plan, angles), adjacent)

    expected, position = x.reshape(ROWS, 3, 32).copy(), np.arange(ROWS)[:, None, None]
    real, imaginary = (np.s_[..., :22:2], np.s_[..., 1:22:2]) if adjacent else (np.s_[..., :11], np.s_[..., 11:22])
    turn = 1.2 * (1 + 0.4 * np.log(position // 2 + 1)) * np.exp(1j * position * speeds)
    turned = (expected[real] + 1j * expected[imaginary]) * turn
    expected[real], expected[imaginary] = turned.real, turned.imag
    assert_allclose(result_of(isa, lay_out, x), expected.reshape(ROWS, -1), atol=1e-5)


@every_isa
@pytest.mark.parametrize(("block", "inverse", "heads"), [(16, False, (1, 1)), (256, True, (1, 1)), (64, False, (4, 3))])
def test_hadamard(isa, block, inverse, heads):
    x, signs, matrix = normal(ROWS, 768), np.sign(normal(768)), np.ones((1, 1))
    while len(matrix) < block:
        matrix = np.kron([[1, 1], [1, -1]], matrix) / math.sqrt(2)
    matrix = np.kron(np.eye(768 // block), matrix)
    ordered = x.reshape(ROWS, *heads, -1).swapaxes(1, 2).reshape(ROWS, -1)
    found = result_of(isa, lambda plan, x: Transform(plan, HadamardTransform(block, signs, inverse, heads))(x), x)
    assert_allclose(found, ordered @ matrix * signs if inverse else (ordered * signs) @ matrix, atol=1e-5)
