"""LoRA: each adapted matrix W acts as W + scale * alpha / rank * B @ A, with a scale for each sequence."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ingle.errors import ModelFileError
from ingle.gguf.reader import ModelFile, Tensor
from ingle.kernels import linear, rowwise
from ingle.kernels.graph import Graph, Rows
from ingle.kernels.weights import Matrix, Tensors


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
        self.operations: set[int] = set()  # its own, by position: a step that does not use it leaves them out

    def add_to_products(self, x: Rows, bases: Sequence[Tensor], outs: Sequence[Rows]) -> None:
        for base, out in zip(bases, outs, strict=True):
            if rank := self._rank(base):
                with self._owning():
                    thin = self.graph.rows("adapter", rank, x.batch)
                    linear.Input(self.graph, x).times(self._matrix(base, "a", rank, x.width), thin)
                    self._widen(base, thin, out, 1.0)

    def add_to_embedding(self, base: Tensor, out: Rows, scale: float) -> None:
        if rank := self._rank(base):
            with self._owning():
                thin = self.graph.rows("adapter", rank, out.batch)
                linear.look_up(self.graph, self._matrix(base, "a", base.shape[0], rank), self.graph.token_ids, thin)
                self._widen(base, thin, out, scale)

    def _widen(self, base: Tensor, thin: Rows, out: Rows, scale: float) -> None:
        rowwise.scale_for_adapter(self.graph, thin, self.index, scale * (self.alpha / thin.width or 1.0))
        linear.Input(self.graph, thin).times(self._matrix(base, "b", out.width, thin.width), out, accumulate=True)

    def _rank(self, base: Tensor) -> int:
        name = f"{base.name}.lora_b"
        return self.tensors.shape(name)[-1] if name in self.tensors else 0

    def _matrix(self, base: Tensor, side: str, *shape: int) -> Matrix:
        return self.graph.weights.matrix(self.tensors.file, [self.tensors.take(f"{base.name}.lora_{side}", *shape)])

    @contextmanager
    def _owning(self) -> Iterator[None]:
        start = len(self.graph.operations)
        yield
        self.operations.update(range(start, len(self.graph.operations)))
