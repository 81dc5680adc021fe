import gguf
import numpy as np
import pytest

from ingle.devices.cpu.jit.isa import supported
from ingle.devices.cpu.layout import layout_of
from ingle.devices.cpu.lowering import linear
from ingle.devices.cpu.lowering.plan import Plan
from ingle.devices.cpu.weights import Weights
from ingle.devices.formats import formats
from ingle.gguf.types import BY_NAME
from tests.kernels.harness import Machine, constant, every_isa, matrix_from

# Between them these use every branch of the block reader. The fastest instruction set runs all the others too.
REPRESENTATIVE = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_1", "Q4_K", "Q6_K", "IQ4_NL", "MXFP4", "Q1_0")
CASES = [(isa, name) for isa in supported() for name in formats() if name in REPRESENTATIVE or isa == supported()[0]]


def bonsai_values(name, blocks):
    """From the written layouts, which the `gguf` package lacks."""
    if name == "PTQ1_0":
        values = np.zeros((len(blocks), 128))
        for weight in range(128):
            first, byte, run = (0, 0, 16) if weight < 80 else (80, 16, 8) if weight < 120 else (120, 24, 2)
            n, m = divmod(weight - first, run)
            values[:, weight] = (3 * (blocks[:, byte + m].astype(int) * 3**n % 256) >> 8) - 1
        return values * blocks[:, 26:].copy().view("<f2")
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(int)
    values = 2 * bits - 1 if name == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    return values * blocks[:, :2].copy().view("<f2")


def dequantize(name, blocks):
    with np.errstate(all="ignore"):
        if name in ("Q1_0", "Q2_0", "PQ2_0", "PTQ1_0"):
            return bonsai_values(name, blocks).astype(np.float32)
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]).astype(np.float32)


def random_matrix(rng, name, rows, columns):
    """Random bytes, in the blocks among them whose values are of a sane size."""
    kind = BY_NAME[name]
    count = rows * columns // kind.block_size
    blocks = rng.integers(0, 256, (60 * count, kind.block_bytes), np.uint8)
    largest = np.abs(dequantize(name, blocks)).max(axis=1)
    blocks = blocks[(largest > 1e-2) & (largest < 3e3)][:count]
    return blocks, dequantize(name, blocks).reshape(rows, columns)


def as_quantized(x):
    """What the kernel multiplies: 8 bits, with a scale for each 32 values."""
    groups = x.reshape(len(x), -1, 32)
    scales = np.abs(groups).max(axis=2, keepdims=True) / 127
    return (np.round(groups / scales) * scales).reshape(x.shape)


@pytest.mark.parametrize(("isa", "name"), CASES, ids=lambda value: getattr(value, "name", value))
def test_a_type_unpacks_exactly_and_multiplies_the_same_in_any_batch(isa, name):
    rng, block = np.random.default_rng(0), BY_NAME[name].block_size
    height, width, count = 83, 301 if block == 1 else 512 + block, 107
    data, values = random_matrix(rng, name, height, width)
    bias = np.resize(rng.normal(size=height), 128).astype(np.float32)
    plan = Plan(Weights(isa), count)
    matrix = matrix_from(plan, data, name, height, width)
    x, found = (plan.rows(width, plan.tokens) for _ in range(2))
    out = plan.rows(height, plan.tokens)
    linear.look_up(plan, matrix, plan.token_ids, found)
    linear.Input(plan, x).times(matrix, out, constant(plan, bias))
    inputs = (rng.normal(size=(count, width)) * rng.choice([1, 30], (count, width), p=[0.99, 0.01])).astype(np.float32)
    if block > 1:
        inputs = as_quantized(inputs)
    with Machine(plan) as machine:
        machine[x][:] = inputs
        machine.run(np.arange(count) % height)
        np.testing.assert_array_equal(machine[found], values[np.arange(count) % height])
        whole, expected = machine[out].copy(), inputs.astype(np.float64) @ values.T + bias[:height]
        np.testing.assert_allclose(whole, expected, atol=2e-5 * np.abs(expected).max())
        for rows in (1, 2, 3, 4, 5, 6, 7, 8, 13):
            machine[x][:rows] = inputs[50 : 50 + rows]
            machine.run([0] * rows)
            np.testing.assert_array_equal(machine[out][:rows], whole[50 : 50 + rows])


@every_isa
@pytest.mark.parametrize(
    ("name", "least", "greatest", "scale_at"),
    [
        ("Q8_0", 0x80, 0x7F, 0),
        ("Q4_0", 0x00, 0xFF, 0),
        ("Q5_0", 0x00, 0xFF, 0),
        ("Q5_1", 0x00, 0xFF, 0),
        ("Q6_K", 0x00, 0xFF, 208),
    ],
)
def test_extreme_codes_do_not_saturate(isa, name, least, greatest, scale_at):
    width, blocks = BY_NAME[name].block_size, np.zeros((2, BY_NAME[name].block_bytes), np.uint8)
    blocks[0], blocks[1] = least, greatest
    blocks[:, 192:208] = 1  # Q6_K's sub-scales
    scales = np.ones(2 if name == "Q5_1" else 1, "<f2").view(np.uint8)
    blocks[:, scale_at : scale_at + len(scales)] = scales
    plan = Plan(Weights(isa), 4)
    x, out = plan.rows(width, plan.tokens), plan.rows(2, plan.tokens)
    linear.Input(plan, x).times(matrix_from(plan, blocks, name, 2, width), out, accumulate=True)
    with Machine(plan) as machine:
        machine[x][:], machine[out][:] = [[1], [-1], [0], [np.nan]], 5
        machine.run([0] * 4)
        np.testing.assert_allclose(machine[out], machine[x] @ dequantize(name, blocks).T + 5, rtol=1e-5)


@pytest.mark.parametrize("name", [name for name, kind in formats().items() if not kind.recode])
def test_packing_takes_the_size_of_the_file(name):
    layout = layout_of(name)
    assert layout.size <= BY_NAME[name].size_of(layout.format.block) + 2 * (name == "IQ4_XS")
