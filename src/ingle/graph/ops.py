"""The operations of a network. Each is immutable, names its inputs, and stands for its own result.

A result is float32 [rows, width]. The width is fixed, and the number of rows changes from step to step.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, count
from typing import Any, Literal, dataclass_transform

import numpy as np
from numpy.typing import NDArray

from ingle.graph.weights import Constant, Weight

POSITION_AXES = 4  # of multimodal RoPE: time, height, width and a spare. Text has its position on the first three

type Activation = Literal["identity", "silu", "gelu", "sigmoid", "tanh", "clamped_swiglu"]


class RowSet(enum.Enum):
    TOKENS = enum.auto()  # every token of the step
    OUTPUTS = enum.auto()  # those whose result the caller wants
    LOGITS = enum.auto()  # the same as OUTPUTS, or none in a step that needs only hidden states


_serials = count()


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def operation[T](cls: type[T]) -> type[T]:
    """Operations are compared by identity, and have no repr, which would spell out the whole network."""
    return dataclass(frozen=True, eq=False, repr=False, match_args=False)(cls)


@operation
class Op:
    serial: int = field(default_factory=_serials.__next__, init=False)  # greater than those of its inputs
    inputs: list[Op] = field(init=False)
    rows: RowSet | Route = field(init=False)  # with a `Route`, one row for each pair of a token and its expert
    width: int = field(init=False)

    def __post_init__(self) -> None:
        vars(self).update(inputs=[value for value in vars(self).values() if isinstance(value, Op)])
        rows, width = self.shape()
        vars(self).update(rows=rows, width=width)

    def shape(self) -> tuple[RowSet | Route, int]:
        """By default, that of the first input."""
        first = self.inputs[0]
        return first.rows, first.width


# Embeddings


@operation
class Lookup(Op):
    """`scale` times the table's row for each token's id or position."""

    table: Weight
    index: Literal["token", "position"] = "token"
    scale: float = 1.0

    def shape(self) -> tuple[RowSet, int]:
        return RowSet.TOKENS, self.table.width


@operation
class GivenEmbeddings(Op):
    """x, but for the tokens whose embeddings the caller supplies, such as the patches of a picture."""

    x: Op


# Choosing rows and columns


@operation
class Columns(Op):
    x: Op
    start: int
    count: int

    def shape(self) -> tuple[RowSet | Route, int]:
        return self.x.rows, self.count


def split(x: Op, *widths: int) -> list[Op]:
    assert sum(widths) == x.width
    return [Columns(x, start, width) for start, width in zip(accumulate(widths, initial=0), widths, strict=False)]


@operation
class OutputRows(Op):
    x: Op

    def shape(self) -> tuple[RowSet, int]:
        return RowSet.OUTPUTS, self.x.width


def output_rows(x: Op) -> Op:
    return OutputRows(x) if x.rows is RowSet.TOKENS else x


@operation
class LogitRows(Op):
    """Output rows, on their way to the language-model head."""

    x: Op

    def shape(self) -> tuple[RowSet, int]:
        return RowSet.LOGITS, self.x.width


# Linear layers


@operation
class MatMul(Op):
    """x @ weight.T + bias. With a `route`, the weight is a stack, and each row meets its own experts."""

    x: Op
    weight: Weight
    bias: Constant | None = None
    route: Route | None = None

    def shape(self) -> tuple[RowSet | Route, int]:
        return self.route or self.x.rows, self.weight.height


@operation
class Lora(Op):
    """base + s * factor * x @ a.T @ b.T, where s is the scale that the row's sequence gives this adapter.

    Without x it adapts an embedding: the token's row of `a` takes the place of x @ a.T.
    """

    base: Op
    x: Op | None
    a: Weight
    b: Weight
    adapter: int
    factor: float
    route: Route | None = None


@dataclass(frozen=True, eq=False)
class HadamardTransform:
    """H(signs * x), or the inverse, signs * H(x), where H is made of normalised Hadamard blocks.

    With `heads` = (a, b), a row is read as [a][b] runs of equal length and taken in the order [b][a].
    """

    block: int
    signs: NDArray[Any]
    inverse: bool = False
    heads: tuple[int, int] = (1, 1)


@operation
class Hadamard(Op):
    x: Op
    transform: HadamardTransform


# Norms and elementwise operations


@operation
class RmsNorm(Op):
    """gain * weight * x / sqrt(mean(x**2) + epsilon), for each of a row's `heads` equal parts.

    With a `head_size`, only that many leading values of each part are used and kept.
    """

    x: Op
    weight: Constant | None
    epsilon: float
    heads: int = 1
    gain: float = 1.0
    head_size: int | None = None

    def shape(self) -> tuple[RowSet | Route, int]:
        return self.x.rows, self.heads * self.head_size if self.head_size else self.x.width


@operation
class LayerNorm(Op):
    x: Op
    weight: Constant
    bias: Constant
    epsilon: float


@operation
class Add(Op):
    """residual + factor * x"""

    residual: Op
    x: Op
    factor: float = 1.0


@operation
class AddConstant(Op):
    """Adds the constant's first row to every row."""

    x: Op
    constant: Constant


@operation
class Scale(Op):
    """x times one number or, with a `route`, times one for each expert."""

    x: Op
    factors: Constant
    route: Route | None = None


@operation
class Activate(Op):
    """outer * activation(inner * x)"""

    x: Op
    activation: Activation
    inner: float = 1.0
    outer: float = 1.0


@operation
class Gate(Op):
    """x * activation(gates), as in SwiGLU. Of wider gates, the end of each of their `heads` equal parts is used."""

    x: Op
    gates: Op
    activation: Activation
    heads: int = 1


@operation
class GateRows(Op):
    """Each row of x times the sigmoid of its gate, which is one value."""

    x: Op
    gates: Op


# Attention


@operation
class RopeAngles(Op):
    """For each token, [cosines, sines] of its position times each pair's frequency, multiplied by `magnitude`.

    The magnitude is further multiplied by 1 + temperature_scale * log(1 + position // temperature_period).
    """

    frequencies: Callable[[], NDArray[np.float64]]  # in radians; called when the weights load
    axes: NDArray[np.int64]  # for each pair, which of the POSITION_AXES it follows
    magnitude: float = 1.0
    temperature_scale: float = 0.0
    temperature_period: int = 1

    def shape(self) -> tuple[RowSet, int]:
        return RowSet.TOKENS, 2 * len(self.axes)


@operation
class Rope(Op):
    """Rotary position embedding. A pair is two `adjacent` values, or else one from each half (the NeoX style)."""

    x: Op
    angles: Op
    heads: int
    adjacent: bool


@operation
class WriteKv(Op):
    """Appends to the sequences' KV cache. It has no rows of its own: it stands for this layer's whole cache."""

    keys: Op
    values: Op
    heads: int
    window: int = 0  # a query sees itself and the tokens before it, this many in all; 0 for no limit

    @property
    def key_size(self) -> int:
        return self.keys.width // self.heads


@operation
class Attention(Op):
    """softmax(scale * queries @ keys.T) @ values, with grouped queries. A sink is a score that has no value."""

    queries: Op
    cache: WriteKv
    scale: float
    sinks: Constant | None = None
    causal: bool = True

    def shape(self) -> tuple[RowSet | Route, int]:
        heads, value_size = self.queries.width // self.cache.key_size, self.cache.values.width // self.cache.heads
        return self.queries.rows, heads * value_size


# Mixtures of experts


@operation
class Route(Op):
    """Chooses each row's `used` best experts, and weighs them by the softmax of their scores."""

    scores: Op
    used: int


@operation
class CombineExperts(Op):
    """The weighted sum of each token's rows in x."""

    x: Op
    route: Route

    def shape(self) -> tuple[RowSet | Route, int]:
        return self.route.rows, self.x.width


# Layers with recurrent state


@operation
class CausalConv(Op):
    """A depthwise convolution over each sequence's tokens so far. The weights are [channels, taps]."""

    x: Op
    weights: Constant
    activation: Activation


@operation
class GatedDeltaRule(Op):
    """Gated DeltaNet. A row of `qkv` is the queries, keys and values. Queries and keys are L2-normalised first.

    The state decays by exp(rates * softplus(alpha + biases)), and is corrected with the strength sigmoid(beta).
    """

    qkv: Op
    alpha: Op  # a column for each head, like beta
    beta: Op
    rates: Constant
    biases: Constant
    key_heads: int
    epsilon: float

    @property
    def head_size(self) -> int:
        return self.qkv.width // (2 * self.key_heads + self.alpha.width)

    def shape(self) -> tuple[RowSet | Route, int]:
        return self.qkv.rows, self.alpha.width * self.head_size
