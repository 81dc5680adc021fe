"""A file's tensors as a graph refers to them: checked against the header, and not yet read."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ingle.base.errors import ModelFileError, UnsupportedModelError
from ingle.gguf.reader import ModelFile, Tensor


@dataclass(frozen=True)
class Weight:
    """A matrix of any tensor type, or a stack with one for each expert. Each device packs it in its own way."""

    file: ModelFile
    tensor: Tensor
    height: int
    width: int
    experts: int = 1


@dataclass(frozen=True, eq=False)
class Constant:
    """A small float32 array, such as a norm's weight or a bias."""

    shape: tuple[int, ...]
    read: Callable[[], NDArray[np.float32]]


class Tensors:
    """A file's tensors, and which have been used. One that nothing uses would silently change the model."""

    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self._unused = dict(file.tensors)
        self._constants: dict[tuple[str, tuple[int, ...]], Constant] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.file.tensors

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise ModelFileError(f"{self.file.path} lacks the tensor {name!r}")
        return self.file.tensors[name].shape

    def take(self, name: str, *shape: int) -> Tensor:
        found = self.shape(name)
        if (1,) * (len(shape) - len(found)) + found != (1,) * (len(found) - len(shape)) + shape:
            raise ModelFileError(f"the tensor {name!r} in {self.file.path} has the shape {found}, not {shape}")
        self._unused.pop(name, None)
        return self.file.tensors[name]

    def weight(self, name: str, *shape: int) -> Weight:
        """`shape` is [height, width], or [experts, height, width]."""
        return Weight(self.file, self.take(name, *shape), *shape[-2:], *shape[:-2])

    def constant(self, name: str, *shape: int) -> Constant:
        """Checks a small tensor now, to be read when the weights load."""
        tensor = self.take(name, *shape)
        kind = tensor.type.name
        if kind not in ("F32", "F16", "BF16"):
            raise UnsupportedModelError(f"the tensor {name!r} has the type {kind}, where only floats are supported")

        def read() -> NDArray[np.float32]:
            raw = np.empty(shape, {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}[kind])
            self.file.read_into(tensor, 0, raw)
            return (raw.astype(np.uint32) << 16).view(np.float32) if kind == "BF16" else raw.astype(np.float32)

        return self._constants.setdefault((name, shape), Constant(shape, read))

    def ignore(self, name: str) -> None:
        """For a tensor that is known to play no part in what is computed."""
        self._unused.pop(name, None)

    def require_all_used(self) -> None:
        if self._unused:
            names = ", ".join(map(repr, list(self._unused)[:5]))
            raise UnsupportedModelError(f"{self.file.path} has tensors that the native backend does not use: {names}")
