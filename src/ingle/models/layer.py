"""Operations on a file's named tensors. Each checks the shapes of those that it uses."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from ingle.graph import ops
from ingle.graph.ops import Op
from ingle.graph.weights import Constant, Weight
from ingle.models.network import Network


def layers(net: Network) -> Iterator[Layer]:
    return (Layer(net, f"blk.{index}.", index) for index in range(net.depth))


@dataclass(frozen=True)
class Layer:
    """The tensors whose names begin with `prefix`: by default, those of no layer. Names leave out ".weight"."""

    net: Network
    prefix: str = ""
    index: int = -1
    route: ops.Route | None = None  # with one, each matrix is a stack of experts

    def has(self, name: str, suffix: str = "weight") -> bool:
        return f"{self.prefix}{name}.{suffix}" in self.net.tensors

    def columns(self, name: str) -> int:
        return self.net.extent(f"{self.prefix}{name}.weight", -1)

    def constant(self, name: str, *shape: int, suffix: str = ".weight") -> Constant:
        return self.net.tensors.constant(f"{self.prefix}{name}{suffix}", *shape)

    def weight(self, name: str, height: int, width: int) -> Weight:
        return self.net.tensors.weight(f"{self.prefix}{name}.weight", *self._stack, height, width)

    @property
    def epsilon(self) -> float:
        return self.net.number("attention.layer_norm_rms_epsilon")

    def norm(self, x: Op, name: str, heads: int = 1, head_size: int | None = None) -> Op:
        weight = self.constant(name, head_size or x.width // heads)
        return ops.RmsNorm(x, weight, self.epsilon, heads, head_size=head_size)

    def add(self, residual: Op, x: Op, norm: str | None = None, factor: float = 1.0) -> Op:
        """residual + factor * x, after the named norm if there is one."""
        if norm is None:
            return ops.Add(residual, x, factor)
        return ops.Add(residual, ops.RmsNorm(x, self.constant(norm, x.width), self.epsilon, gain=factor))

    def scale(self, x: Op, name: str, suffix: str = ".weight") -> Op:
        """By a tensor of one value, or of one for each expert."""
        return ops.Scale(x, self.constant(name, *self._stack or [1], suffix=suffix), self.route)

    def embed(self, scale: float = 1.0) -> Op:
        net = self.net
        table = self.weight("token_embd", net.vocab_size, net.width)
        x = net.folding.restore(ops.Lookup(table, scale=scale))
        for adapter in net.adapters:
            x = adapter.adapt_embedding(x, table, scale)
        return ops.GivenEmbeddings(x)

    def project(self, x: Op, **heights: int) -> list[Op]:
        """x times each named matrix, with its bias or factor if the file has one, and with any LoRA adapters."""
        weights = {name: self.weight(name, height, x.width) for name, height in heights.items()}
        results = self._products(x, weights)
        for name in filter(self._is_scaled, results):
            results[name] = self.scale(results[name], name, ".scale")
            self.net.ignore(f"{self.prefix}{name}.input_scale")  # only for products with 4-bit activations
        return [self._adapted(results[name], x, weight) for name, weight in weights.items()]

    def project_parts(self, x: Op, joined: str, **heights: int) -> list[Op]:
        """`project` for matrices that some files keep as one, named `joined`."""
        if not self.has(joined):
            return self.project(x, **heights)
        (whole,) = self.project(x, **{joined: sum(heights.values())})
        return ops.split(whole, *heights.values())

    def project_onto(self, residual: Op, x: Op, name: str, norm: str | None = None, factor: float = 1.0) -> Op:
        """`add` for the result of `project`. Where it can, the sum comes before the adapters, so that it is fused."""
        if norm or factor != 1 or self._is_scaled(name):
            return self.add(residual, self.project(x, **{name: residual.width})[0], norm, factor)
        weight = self.weight(name, residual.width, x.width)
        return self._adapted(ops.Add(residual, self._products(x, {name: weight})[name]), x, weight)

    def tied_logits(self, x: Op) -> Op:
        """From the matrix of embeddings, whose adapters do not apply here."""
        weight = self.weight("token_embd", self.net.vocab_size, x.width)
        return ops.MatMul(self.net.folding.prepare(x, weight), weight)

    def prune(self, x: Op) -> Op:
        """After the last layer has mixed tokens, only the rows whose output is wanted go on."""
        return ops.output_rows(x) if self.index == self.net.depth - 1 else x

    @property
    def _stack(self) -> tuple[int, ...]:
        return (self.route.scores.width,) if self.route else ()

    def _products(self, x: Op, weights: dict[str, Weight]) -> dict[str, Op]:
        folding, products = self.net.folding, dict[str, Op]()
        for _, group in groupby(weights, key=lambda name: folding.covers(weights[name])):
            names = list(group)
            source = folding.prepare(x, weights[names[0]])
            for name in names:
                shape = (*self._stack, weights[name].height)
                bias = self.constant(name, *shape, suffix=".bias") if self.has(name, "bias") else None
                products[name] = ops.MatMul(source, weights[name], bias, self.route)
        return products

    def _adapted(self, result: Op, x: Op, weight: Weight) -> Op:
        for adapter in self.net.adapters:
            result = adapter.adapt_product(result, x, weight, self.route)
        return result

    def _is_scaled(self, name: str) -> bool:
        """A factor beside a bias stays unused, so such a file is refused. A router's "scale" is a norm's weight."""
        return self.has(name, "scale") and not self.has(name, "bias") and name != "ffn_gate_inp"
