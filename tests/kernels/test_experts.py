import numpy as np
import pytest

from ingle.kernels import experts
from ingle.kernels.graph import Graph
from tests.kernels.harness import Machine, every_isa, matrix_from

WIDTH, HEIGHT = 48, 80


def mixture(isa, x, scores, stack, used):
    graph = Graph(isa, len(x) + 3)
    rows = [graph.rows(name, array.shape[1], graph.tokens) for name, array in (("x", x), ("scores", scores))]
    routing = experts.route(graph, rows[1], used)
    products = graph.rows("products", HEIGHT, routing.batch)
    matrix = matrix_from(graph, stack, "F32", *stack.shape, stack=len(stack))
    experts.inputs(graph, rows[0], routing).times(matrix, products)
    out = experts.combine(graph, products, routing)
    with Machine(graph) as machine:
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
