import numpy as np
import pytest

from ingle.devices.cpu.lowering import experts
from ingle.devices.cpu.lowering.plan import Plan
from ingle.devices.cpu.weights import Weights
from tests.kernels.harness import Machine, every_isa, matrix_from

WIDTH, HEIGHT = 48, 80


def mixture(isa, x, scores, stack, used):
    plan = Plan(Weights(isa), len(x) + 3)
    rows = [plan.rows(array.shape[1], plan.tokens) for array in (x, scores)]
    routing = experts.route(plan, rows[1], used)
    products = plan.rows(HEIGHT, routing.batch)
    matrix = matrix_from(plan, stack, "F32", *stack.shape, stack=len(stack))
    experts.inputs(plan, rows[0], routing).times(matrix, products)
    out = experts.combine(plan, products, routing)
    with Machine(plan) as machine:
        machine[rows[0]][: len(x)], machine[rows[1]][: len(x)] = x, scores
        machine.run([0] * len(x))
        return machine[out][: len(x)].copy()


def arrays(rows, count):
    random = np.random.default_rng(count)
    return [
        random.standard_normal(shape, np.float32) for shape in ((rows, WIDTH), (rows, count), (count, HEIGHT, WIDTH))
    ]


@every_isa
@pytest.mark.parametrize(("rows", "count", "used"), [(1, 37, 5), (203, 3, 2), (19, 4, 4), (7, 130, 1)])
def test_mixture(isa, rows, count, used):
    x, scores, stack = arrays(rows, count)
    chosen = np.argsort(-scores)[:, :used]
    shares = np.exp(np.take_along_axis(scores, chosen, 1))
    expected = np.einsum("ru,ruhw,rw->rh", shares / shares.sum(1, keepdims=True), stack[chosen], x)
    np.testing.assert_allclose(mixture(isa, x, scores, stack, used), expected, atol=1e-4)


@every_isa
def test_scores_that_are_not_numbers_spoil_only_their_own_rows(isa):
    x, scores, stack = arrays(6, 9)
    clean = mixture(isa, x, scores, stack, 3)
    scores[0], scores[1, 0], scores[2], scores[3, 4] = np.nan, np.nan, -np.inf, np.inf
    found = mixture(isa, x, scores, stack, 3)
    assert np.isnan(found[:4]).all()
    assert np.array_equal(found[4:], clean[4:])
