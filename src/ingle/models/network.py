"""What a family builds with: the file's settings and named tensors, joined to a graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from ingle.errors import ModelFileError
from ingle.gguf.reader import ModelFile, Tensor
from ingle.jit.memory import Place
from ingle.kernels import linear, rowwise
from ingle.kernels.graph import Graph, Rows
from ingle.kernels.weights import Matrix, Tensors
from ingle.models.adapters import Adapter

MAX_SIZE = 2**24  # of any width or count in a header


class Network:
    def __init__(self, file: ModelFile, graph: Graph, adapters: Mapping[str, ModelFile], context: int | None) -> None:
        self.metadata, self.tensors, self.graph = file.metadata, Tensors(file), graph
        self.architecture = self.metadata.string("general.architecture")
        self.adapters = [Adapter(graph, source, i, self.architecture) for i, source in enumerate(adapters.values())]
        self.width = self.size("embedding_length")
        self.trained_context = self.size("context_length", limit=2**31)
        self.context = context or self.trained_context
        self.vocab_size = self.tensors.shape("token_embd.weight")[0]
        self.causal = True  # an encoder sees the whole text at once, and generates nothing
        # Set by the family: the final hidden states of the output rows, and their logits.
        self.hidden: Rows
        self.logits: Rows | None = None

    def key(self, name: str) -> str:
        return f"{self.architecture}.{name}"

    def size(self, name: str, default: int | None = None, limit: int = MAX_SIZE) -> int:
        key = self.key(name)
        size = self.metadata.integer(key) if default is None else self.metadata.integer(key, default)
        if not 0 < size <= limit:
            raise ModelFileError(f"the model file's key {key!r} must be from 1 to {limit}, not {size}")
        return size

    def number(self, name: str, default: float | None = None) -> float:
        key = self.key(name)
        return self.metadata.number(key) if default is None else self.metadata.number(key, default)

    def layers(self) -> Iterator["Layer"]:
        count = self.size("block_count")
        return (Layer(self, f"blk.{index}.", index, index == count - 1) for index in range(count))

    @property
    def top(self) -> "Layer":
        """For the tensors that belong to no layer."""
        return Layer(self, "", -1, False)


@dataclass(frozen=True)
class Layer:
    """Operations on the tensors whose names begin with `prefix`. Names leave out ".weight"."""

    net: Network
    prefix: str
    index: int
    last: bool

    def has(self, name: str, suffix: str = "weight") -> bool:
        return f"{self.prefix}{name}.{suffix}" in self.net.tensors

    def vector(self, name: str, *shape: int, suffix: str = "weight") -> Place:
        read = self.net.tensors.floats(f"{self.prefix}{name}.{suffix}", *shape)
        return self.net.graph.weights.array(4 * int(np.prod(shape)), read)

    def norm(self, x: Rows, name: str, parts: int = 1, in_place: bool = False) -> Rows:
        graph, epsilon = self.net.graph, self.net.number("attention.layer_norm_rms_epsilon")
        weight = self.vector(name, x.width // parts)
        return rowwise.rms_norm(graph, x, weight, epsilon, x if in_place else graph.rows(name, x.width, x.batch), parts)

    def embed(self, name: str, width: int, scale: float = 1.0) -> Rows:
        net, graph = self.net, self.net.graph
        tensor = net.tensors.take(f"{self.prefix}{name}.weight", net.vocab_size, width)
        out = graph.rows(name, width, graph.tokens)
        linear.look_up(graph, graph.weights.matrix(net.tensors.file, [tensor]), graph.token_ids, out, scale)
        for adapter in net.adapters:
            adapter.add_to_embedding(tensor, out, scale)
        return out

    def project(self, x: Rows, **heights: int) -> list[Rows]:
        """x times each named matrix, plus its bias if the file has one. Those of one type run as one product."""
        graph, results = self.net.graph, []
        tensors = [self._take(name, height, x.width) for name, height in heights.items()]
        inputs = linear.Input(graph, x)
        for _, run in groupby(tensors, key=lambda tensor: tensor.type):
            parts = list(run)
            matrix = graph.weights.matrix(self.net.tensors.file, parts)
            out = graph.rows(parts[0].name.removeprefix(self.prefix), matrix.panels * graph.isa.panel, x.batch)
            inputs.times(matrix, out, self._bias(parts, matrix))
            results += [out.columns(start, _height(part)) for start, part in zip(matrix.starts, parts, strict=True)]
        for adapter in self.net.adapters:
            adapter.add_to_products(x, tensors, results)
        return results

    def project_onto(self, residual: Rows, x: Rows, name: str) -> Rows:
        """residual += x times the named matrix, plus its bias."""
        tensor = self._take(name, residual.width, x.width)
        matrix = self.net.graph.weights.matrix(self.net.tensors.file, [tensor])
        linear.Input(self.net.graph, x).times(matrix, residual, self._bias([tensor], matrix), accumulate=True)
        for adapter in self.net.adapters:
            adapter.add_to_products(x, [tensor], [residual])
        return residual

    def narrow(self, x: Rows, name: str) -> Rows:
        """After the last layer has mixed tokens, only the rows whose output is wanted go on."""
        return rowwise.take(self.net.graph, x, self.net.graph.outputs, f"wanted {name}") if self.last else x

    def _take(self, name: str, height: int, width: int) -> Tensor:
        return self.net.tensors.take(f"{self.prefix}{name}.weight", height, width)

    def _bias(self, parts: Sequence[Tensor], matrix: Matrix) -> Place | None:
        tensors, size = self.net.tensors, matrix.panels * self.net.graph.isa.panel
        readers: dict[int, Callable[[], NDArray[np.float32]]] = {
            start: tensors.floats(name, _height(part))
            for start, part in zip(matrix.starts, parts, strict=True)
            if (name := part.name.removesuffix("weight") + "bias") in tensors
        }

        def read() -> NDArray[np.float32]:
            bias = np.zeros(size, np.float32)
            for start, reader in readers.items():
                values = reader()
                bias[start : start + len(values)] = values
            return bias

        return self.net.graph.weights.array(4 * size, read) if readers else None


def _height(tensor: Tensor) -> int:
    return tensor.shape[-2] if len(tensor.shape) > 1 else 1
