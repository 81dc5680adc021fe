"""What a family builds with: the file's settings, checked, and its tensors."""

from collections.abc import Mapping
from itertools import product

import numpy as np

from ingle.base.errors import ModelFileError, UnsupportedModelError
from ingle.gguf.reader import ModelFile
from ingle.graph.graph import Graph
from ingle.graph.weights import Tensors
from ingle.models.adapters import Adapter
from ingle.models.hadamard import Folding

MAX_SIZE = 2**24  # of any width in a header
MAX_LENGTH = 2**31  # of a context or a window
MAX_COUNT = 1024  # of layers, heads or experts
SMALLEST, LARGEST = 1e-15, 1e15  # of a number but 0, so that float32 holds products and reciprocals


class Network:
    def __init__(self, file: ModelFile, adapters: Mapping[str, ModelFile], context: int | None) -> None:
        self.metadata, self.tensors = file.metadata, Tensors(file)
        self.architecture = self.metadata.string("general.architecture")
        self.adapters = [Adapter(source, i, self.architecture) for i, source in enumerate(adapters.values())]
        self.folding = Folding(file)
        self.width = self.size("embedding_length")
        self.trained_context = self.size("context_length", limit=MAX_LENGTH)
        self.context = context or self.trained_context
        self.vocab_size = self.extent("token_embd.weight", 0)
        self.depth = self._depth()
        self.causal = True  # an encoder sees the whole text at once, and generates nothing
        # Entry points, which share the weights. The family adds "text", whose outputs are the output rows' final
        # "hidden" states and, unless it is an encoder, their "logits".
        self.graphs: dict[str, Graph] = {}

    def _depth(self) -> int:
        """The last blocks of some files only draft tokens, and play no part in the logits."""
        blocks = self.size("block_count", limit=MAX_COUNT)
        depth = blocks - self.size("nextn_predict_layers", 0, least=0, limit=blocks - 1)
        drafting = tuple(f"blk.{index}." for index in range(depth, blocks))
        for name in self.tensors.file.tensors:
            if name.startswith(drafting):
                self.ignore(name)
        return depth

    def ignore(self, tensor: str) -> None:
        """For one that plays no part in the result. Then neither do its adapters."""
        self.tensors.ignore(tensor)
        for adapter, side in product(self.adapters, "ab"):
            adapter.tensors.ignore(f"{tensor}.lora_{side}")

    def key(self, name: str) -> str:
        return f"{self.architecture}.{name}"

    def has_array(self, name: str) -> bool:
        return isinstance(self.metadata.get(self.key(name)), np.ndarray)

    def size(
        self, name: str, default: int | None = None, *, least: int = 1, limit: int = MAX_SIZE, item: int | None = None
    ) -> int:
        """With `item`, the key may also be an array, such as one with a size for each layer."""
        key = self.key(name)
        if item is not None and self.has_array(name):
            values = self.metadata.array(key)
            if item >= len(values) or values.dtype.kind not in "biu":
                raise ModelFileError(f"the model file's key {key!r} must have at least {item + 1} integers")
            size = int(values[item])
        else:
            size = self.metadata.integer(key) if default is None else self.metadata.integer(key, default)
        if not least <= size <= limit:
            raise ModelFileError(f"the model file's key {key!r} must be from {least} to {limit}, not {size}")
        return size

    def number(self, name: str, default: float | None = None) -> float:
        key = self.key(name)
        number = self.metadata.number(key) if default is None else self.metadata.number(key, default)
        if number and not SMALLEST <= number <= LARGEST:
            raise ModelFileError(
                f"the model file's key {key!r} must be 0 or from {SMALLEST} to {LARGEST}, not {number}"
            )
        return number

    def extent(self, tensor: str, axis: int) -> int:
        """A size that the tensors settle, whatever the keys say."""
        shape = self.tensors.shape(tensor)
        if not shape or not 0 < shape[axis] <= MAX_SIZE:
            raise ModelFileError(f"the tensor {tensor!r} cannot have the shape {shape}")
        return shape[axis]

    def require(self, name: str, *accepted: str | int) -> None:
        """For a key whose other values would change the result in a way that is not implemented."""
        key = self.key(name)
        if key in self.metadata and not (isinstance(value := self.metadata[key], str | int) and value in accepted):
            raise UnsupportedModelError(f"the native backend needs the key {key!r} to be {accepted[0]!r}")
