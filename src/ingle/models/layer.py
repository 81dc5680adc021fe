"""Operations on a file's named tensors. Each checks the shapes of those that it uses."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import numpy as np
from numpy.typing import NDArray

from ingle.gguf.reader import Tensor
from ingle.jit.memory import Place
from ingle.kernels import linear, rowwise
from ingle.kernels.experts import Routing, inputs
from ingle.kernels.graph import Rows, require_whole_registers
from ingle.kernels.weights import Matrix
from ingle.models.network import Network


def layers(net: Network) -> Iterator[Layer]:
    return (Layer(net, f"blk.{index}.", index) for index in range(net.depth))


@dataclass(frozen=True)
class Layer:
    """The tensors whose names begin with `prefix`: by default, those of no layer. Names leave out ".weight"."""

    net: Network
    prefix: str = ""
    index: int = -1
    routing: Routing | None = None  # with one, each matrix is a stack of experts

    def has(self, name: str, suffix: str = "weight") -> bool:
        return f"{self.prefix}{name}.{suffix}" in self.net.tensors

    def columns(self, name: str) -> int:
        return self.net.extent(f"{self.prefix}{name}.weight", -1)

    def floats(self, name: str, *shape: int, suffix: str = ".weight") -> Callable[[], NDArray[np.float32]]:
        return self.net.tensors.floats(f"{self.prefix}{name}{suffix}", *shape)

    def vector(self, name: str, *shape: int, suffix: str = ".weight") -> Place:
        return self.net.graph.weights.array(4 * math.prod(shape), self.floats(name, *shape, suffix=suffix))

    @property
    def epsilon(self) -> float:
        return self.net.number("attention.layer_norm_rms_epsilon")

    def norm(self, x: Rows, name: str, parts: int = 1, out: Rows | None = None) -> Rows:
        graph = self.net.graph
        out = out or graph.rows(name, x.width, x.batch)
        return rowwise.rms_norm(graph, x, self.vector(name, out.width // parts), self.epsilon, out, parts)

    def add(self, residual: Rows, x: Rows, norm: str | None = None, factor: float = 1.0) -> Rows:
        """residual += factor * x, after the named norm if there is one."""
        if norm is None:
            return rowwise.add(self.net.graph, residual, x, factor)
        weight = self.vector(norm, x.width)
        return rowwise.rms_norm(self.net.graph, x, weight, self.epsilon, residual, gain=factor, accumulate=True)

    def scale(self, x: Rows, name: str, suffix: str = ".weight") -> Rows:
        """By a tensor of one value, or of one for each expert."""
        factors = self.vector(name, *self._stack or [1], suffix=suffix)
        picks = self.routing.owners if self.routing else None
        return rowwise.scale(self.net.graph, x, Rows(factors, 1, len(self._stack), x.batch), picks)

    def look_up(self, name: str, height: int, width: int, indices: Place, scale: float = 1.0) -> Rows:
        net, graph = self.net, self.net.graph
        require_whole_registers(width, "the width of an embedding")
        tensor, out = self._take(name, height, width), graph.rows(name, width, graph.tokens)
        linear.look_up(graph, graph.weights.matrix(net.tensors.file, [tensor]), indices, out, scale)
        return out

    def embed(self, scale: float = 1.0) -> Rows:
        net = self.net
        x = net.folding.restore(self.look_up("token_embd", net.vocab_size, net.width, net.graph.token_ids, scale))
        for adapter in net.adapters:
            adapter.add_to_embedding(self._take("token_embd", net.vocab_size, net.width), x, scale)
        return x

    def project(self, x: Rows, **heights: int) -> list[Rows]:
        """x times each named matrix, with its factor or bias if the file has one. Those of one type run as one."""
        net, graph = self.net, self.net.graph
        tensors = {name: self._take(name, height, x.width) for name, height in heights.items()}
        results: dict[str, Rows] = {}
        for _, group in groupby(tensors, key=lambda name: net.folding.covers(tensors[name])):
            names = list(group)
            source = self._inputs(x, tensors[names[0]])
            for _, run in groupby(names, key=lambda name: tensors[name].type):
                parts = {name: heights[name] for name in run}
                matrix = self._matrix([tensors[name] for name in parts])
                out = graph.rows(next(iter(parts)), matrix.panels * graph.isa.panel, source.batch)
                source.times(matrix, out, self._bias(parts, matrix))
                results |= {name: out.columns(at, parts[name]) for at, name in zip(matrix.starts, parts, strict=True)}
        for name in filter(self._is_scaled, results):
            self.scale(results[name], name, ".scale")
            net.ignore(f"{self.prefix}{name}.input_scale")  # only for products with 4-bit activations
        for adapter in net.adapters:
            adapter.add_to_products(x, list(tensors.values()), list(results.values()), self.routing)
        return list(results.values())

    def project_parts(self, x: Rows, joined: str, **heights: int) -> list[Rows]:
        """`project` for matrices that some files keep as one, named `joined`."""
        if not self.has(joined):
            return self.project(x, **heights)
        (whole,) = self.project(x, **{joined: sum(heights.values())})
        return list(map(whole.columns, accumulate(heights.values(), initial=0), heights.values(), strict=False))

    def project_onto(self, residual: Rows, x: Rows, name: str, norm: str | None = None, factor: float = 1.0) -> Rows:
        """`add` for the result of `project`."""
        if norm or factor != 1 or self._is_scaled(name):
            return self.add(residual, self.project(x, **{name: residual.width})[0], norm, factor)
        tensor = self._take(name, residual.width, x.width)
        matrix = self._matrix([tensor])
        self._inputs(x, tensor).times(matrix, residual, self._bias({name: residual.width}, matrix), accumulate=True)
        for adapter in self.net.adapters:
            adapter.add_to_products(x, [tensor], [residual])
        return residual

    def unembed(self, x: Rows) -> Rows:
        """Logits from the matrix of embeddings, whose adapters do not apply here."""
        tensor = self._take("token_embd", self.net.vocab_size, x.width)
        out = self.net.graph.rows("logits", self.net.vocab_size, x.batch)
        self._inputs(x, tensor).times(self._matrix([tensor]), out)
        return out

    def narrow(self, x: Rows, name: str) -> Rows:
        """After the last layer has mixed tokens, only the rows whose output is wanted go on."""
        graph = self.net.graph
        last = self.index == self.net.depth - 1
        return rowwise.take(graph, x, graph.outputs, f"wanted {name}") if last and x.batch is graph.tokens else x

    @property
    def _stack(self) -> tuple[int, ...]:
        return (self.routing.experts,) if self.routing else ()

    def _take(self, name: str, height: int, width: int) -> Tensor:
        return self.net.tensors.take(f"{self.prefix}{name}.weight", *self._stack, height, width)

    def _matrix(self, tensors: Sequence[Tensor]) -> Matrix:
        return self.net.graph.weights.matrix(self.net.tensors.file, tensors, *self._stack)

    def _inputs(self, x: Rows, tensor: Tensor) -> linear.Input:
        require_whole_registers(x.width, f"the width of the tensor {tensor.name!r}")
        return inputs(self.net.graph, self.net.folding.prepare(x, tensor), self.routing)

    def _is_scaled(self, name: str) -> bool:
        """A factor beside a bias stays unused, so such a file is refused. A router's "scale" is a norm's weight."""
        return self.has(name, "scale") and not self.has(name, "bias") and name != "ffn_gate_inp"

    def _bias(self, heights: dict[str, int], matrix: Matrix) -> Place | None:
        shape = (*self._stack, matrix.panels * self.net.graph.isa.panel)
        readers = {
            (start, start + height): self.floats(name, *self._stack, height, suffix=".bias")
            for start, (name, height) in zip(matrix.starts, heights.items(), strict=True)
            if self.has(name, "bias")
        }

        def read() -> NDArray[np.float32]:
            bias = np.zeros(shape, np.float32)
            for (start, end), reader in readers.items():
                bias[..., start:end] = reader()
            return bias

        return self.net.graph.weights.array(4 * math.prod(shape), read) if readers else None
