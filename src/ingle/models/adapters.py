"""LoRA: each adapted matrix W acts as W + scale * alpha / rank * B @ A, with a scale for each sequence."""

from ingle.base.errors import ModelFileError
from ingle.gguf.reader import ModelFile
from ingle.graph import ops
from ingle.graph.ops import Op
from ingle.graph.weights import Tensors, Weight

MAX_ALPHA = 1e9


class Adapter:
    def __init__(self, file: ModelFile, index: int, architecture: str) -> None:
        expected = {"general.type": "adapter", "adapter.type": "lora", "general.architecture": architecture}
        for key, value in expected.items():
            if (found := file.metadata.string(key, None)) != value:
                raise ModelFileError(f"{file.path} is not a LoRA for this model: its {key} is {found!r}, not {value!r}")
        if "adapter.alora.invocation_tokens" in file.metadata:
            raise ModelFileError(f"{file.path} is an activated LoRA, which applies only after its invocation tokens")
        self.tensors, self.index = Tensors(file), index
        self.alpha = file.metadata.number("adapter.lora.alpha", 0.0)
        if abs(self.alpha) > MAX_ALPHA:
            raise ModelFileError(f"{file.path} has an alpha of {self.alpha}, and the limit is {MAX_ALPHA}")

    def adapt_product(self, result: Op, x: Op, base: Weight, route: ops.Route | None) -> Op:
        if not (rank := self._rank(base)):
            return result
        a, b = self._weight(base, "a", rank, base.width), self._weight(base, "b", base.height, rank)
        return ops.Lora(result, x, a, b, self.index, self.alpha / rank or 1.0, route)

    def adapt_embedding(self, result: Op, base: Weight, scale: float) -> Op:
        if not (rank := self._rank(base)):
            return result
        a, b = self._weight(base, "a", base.height, rank), self._weight(base, "b", base.width, rank)
        return ops.Lora(result, None, a, b, self.index, scale * (self.alpha / rank or 1.0))

    def _rank(self, base: Weight) -> int:
        """0 leaves the tensor unused, if there is one, and the adapter is then refused."""
        name = f"{base.tensor.name}.lora_b"
        return (0, *self.tensors.shape(name))[-1] if name in self.tensors else 0

    def _weight(self, base: Weight, side: str, height: int, width: int) -> Weight:
        return self.tensors.weight(f"{base.tensor.name}.lora_{side}", base.experts, height, width)
