"""LoRA: each adapted matrix W acts as W + scale * alpha / rank * B @ A, with a scale for each sequence."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ingle.errors import ModelFileError
from ingle.gguf.reader import ModelFile, Tensor
from ingle.kernels import linear, rowwise
from ingle.kernels.experts import Routing, inputs
from ingle.kernels.graph import Graph, Rows
from ingle.kernels.weights import Matrix, Tensors

MAX_ALPHA = 1e9


class Adapter:
    def __init__(self, graph: Graph, file: ModelFile, index: int, architecture: str) -> None:
        expected = {"general.type": "adapter", "adapter.type": "lora", "general.architecture": architecture}
        for key, value in expected.items():
            if (found := file.metadata.string(key, None)) != value:
                raise ModelFileError(f"{file.path} is not a LoRA for this model: its {key} is {found!r}, not {value!r}")
        if "adapter.alora.invocation_tokens" in file.metadata:
            raise ModelFileError(f"{file.path} is an activated LoRA, which applies only after its invocation tokens")
        self.graph, self.tensors, self.index = graph, Tensors(file), index
        self.alpha = file.metadata.number("adapter.lora.alpha", 0.0)
        if abs(self.alpha) > MAX_ALPHA:
            raise ModelFileError(f"{file.path} has an alpha of {self.alpha}, and the limit is {MAX_ALPHA}")
        self.operations: set[int] = set()  # its own, by position: a step that does not use it leaves them out

    def add_to_products(
        self, x: Rows, bases: Sequence[Tensor], outs: Sequence[Rows], routing: Routing | None = None
    ) -> None:
        experts = routing.experts if routing else 1
        for base, out in zip(bases, outs, strict=True):
            if rank := self._rank(base):
                with self._owning():
                    thin = self.graph.rows("adapter", rank, out.batch)
                    inputs(self.graph, x, routing).times(self._matrix(base, "a", experts, rank, x.width), thin)
                    self._widen(base, experts, thin, out, 1.0)

    def add_to_embedding(self, base: Tensor, out: Rows, scale: float) -> None:
        if rank := self._rank(base):
            with self._owning():
                thin = self.graph.rows("adapter", rank, out.batch)
                linear.look_up(self.graph, self._matrix(base, "a", 1, base.shape[0], rank), self.graph.token_ids, thin)
                self._widen(base, 1, thin, out, scale)

    def _widen(self, base: Tensor, experts: int, thin: Rows, out: Rows, scale: float) -> None:
        rowwise.scale_for_adapter(self.graph, thin, self.index, scale * (self.alpha / thin.width or 1.0))
        matrix = self._matrix(base, "b", experts, out.width, thin.width)
        linear.Input(self.graph, thin).times(matrix, out, accumulate=True)

    def _rank(self, base: Tensor) -> int:
        """0 leaves the tensor unused, if there is one, and the adapter is then refused."""
        name = f"{base.name}.lora_b"
        return (0, *self.tensors.shape(name))[-1] if name in self.tensors else 0

    def _matrix(self, base: Tensor, side: str, experts: int, *shape: int) -> Matrix:
        tensor = self.tensors.take(f"{base.name}.lora_{side}", experts, *shape)
        return self.graph.weights.matrix(self.tensors.file, [tensor], experts)

    @contextmanager
    def _owning(self) -> Iterator[None]:
        start = len(self.graph.operations)
        yield
        self.operations.update(range(start, len(self.graph.operations)))
