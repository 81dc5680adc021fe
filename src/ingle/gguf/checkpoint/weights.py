"""A checkpoint's tensors under their GGUF names, each read and quantized only when its turn comes."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ingle.base.errors import ModelFileError, UnsupportedModelError
from ingle.gguf.checkpoint.documents import read_object, understanding
from ingle.gguf.checkpoint.network import Network
from ingle.gguf.header import reporting
from ingle.gguf.types import BY_NAME, TensorType

_CHUNK_VALUES = 1 << 22
_SUFFIXES = (".weight", ".bias")
_NOT_NEEDED = re.compile(r".*rotary_emb\.inv_freq|embeddings\.position_ids|pooler\..*|cls\..*")
_KEPT_EXACT = ("position_embd.weight", "token_types.weight")  # added, never multiplied
_ENCODER_SENSITIVE = (".attn_v.weight", ".attn_output.weight")  # rounding these causes over half of an encoder's error
# Granite 4.0's feed-forward block, which the `gguf` package's map lacks. The first tensor stacks two matrices.
_SHARED_MLP = {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    type: TensorType
    file: Path
    original_name: str
    first_row: int  # in the original, which may stack several weights
    rotary_width: int  # if not 0, each head of this many rows is reordered from two halves to adjacent pairs

    def read(self) -> NDArray[Any]:
        return np.concatenate([self._encode(rows) for rows in self._chunks()])

    def _chunks(self) -> list[NDArray[Any]]:
        """Runs of whole heads, so that the tensor is never widened to float32 in full."""
        head = self.rotary_width or 1
        step = head * max(1, _CHUNK_VALUES // (head * math.prod(self.shape[1:])))
        with _opening(self.file) as file:  # safetensors would read the whole tensor again for each slice of it
            rows = file.get_tensor(self.original_name)[self.first_row : self.first_row + self.shape[0]]
        return np.split(rows, range(step, len(rows), step))

    def _encode(self, rows: NDArray[Any]) -> NDArray[Any]:
        values = rows.astype(np.float32)
        if not np.isfinite(values).all():
            raise ModelFileError(f"the tensor {self.original_name!r} in {self.file} has values that are not finite")
        if self.rotary_width:
            values = values.reshape(-1, 2, self.rotary_width // 2, *values.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
        try:
            with np.errstate(over="raise"):
                return gguf.quantize(values, gguf.GGMLQuantizationType(self.type.id))
        except FloatingPointError:
            raise UnsupportedModelError(f"the values of {self.original_name!r} do not fit {self.type.name}") from None


def list_weights(folder: Path, network: Network, kind: TensorType) -> list[Weight]:
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == network.architecture)
    names = gguf.get_tensor_name_map(architecture, network.layers)
    weights: dict[str, Weight] = {}
    for path, original, shape in _tensors(folder):
        plain = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", original.removeprefix("bert.")))
        if _NOT_NEEDED.fullmatch(plain) or (network.tied_output and plain == "lm_head.weight"):
            continue
        parts = _parts(plain)
        for index, part in enumerate(parts):
            name = names.get_name(part, _SUFFIXES) or names.get_name(f"model.{part}", _SUFFIXES)
            if name is None or name in weights:
                raise UnsupportedModelError(
                    f"the tensor {original!r} in {path} has no place in a {network.architecture} model"
                )
            rotary = network.head_width if network.adjacent_pairs and re.search(r"attn_[qk]\.", name) else 0
            if len(shape) not in (1, 2) or 0 in shape or rotary % 2 or shape[0] % (rotary or len(parts)):
                raise ModelFileError(f"the tensor {original!r} in {path} cannot have the shape {shape}")
            rows, stored = shape[0] // len(parts), _storage(name, shape, kind, network)
            weights[name] = Weight(name, (rows, *shape[1:]), stored, path, original, index * rows, rotary)

    embedding = weights.get("token_embd.weight")
    if not embedding or embedding.shape[0] != network.vocab_size:
        raise ModelFileError(f"{folder} has no embedding matrix for the {network.vocab_size} tokens in config.json")
    return list(weights.values())


def _parts(name: str) -> list[str]:
    """The usual names of the weights that a tensor holds, from its first rows to its last."""
    if found := re.fullmatch(rf"(.*)\.shared_mlp\.({'|'.join(_SHARED_MLP)})\.weight", name):
        return [f"{found[1]}.mlp.{part}.weight" for part in _SHARED_MLP[found[2]]]
    return [name]


def _storage(name: str, shape: tuple[int, ...], kind: TensorType, network: Network) -> TensorType:
    if len(shape) == 1 or name in _KEPT_EXACT:
        return BY_NAME["F32"]
    sensitive = network.architecture == "bert" and name.endswith(_ENCODER_SENSITIVE) and kind.block_size > 1
    return BY_NAME["F16"] if sensitive or shape[1] % kind.block_size else kind


def _tensors(folder: Path) -> Iterator[tuple[Path, str, tuple[int, ...]]]:
    index = folder / "model.safetensors.index.json"
    with understanding(index):
        listed = {Path(name).name for name in read_object(index, required=False).get("weight_map", {}).values()}
    paths = (
        [folder / name for name in listed] or [*folder.glob("model*.safetensors")] or [*folder.glob("*.safetensors")]
    )
    for path in sorted(paths):
        with _opening(path) as file:
            for name in file.keys():  # noqa: SIM118  (not a dict)
                tensor = file.get_slice(name)
                if tensor.get_dtype() not in ("F32", "F16", "BF16", "F64") and not name.endswith("position_ids"):
                    raise UnsupportedModelError(
                        f"the tensor {name!r} in {path} is {tensor.get_dtype()}, not plain floats"
                    )
                yield path, name, tuple(tensor.get_shape())


@contextmanager
def _opening(path: Path) -> Iterator[Any]:
    try:
        with reporting(path), safe_open(path, "numpy", backend="pread") as file:
            yield file
    except SafetensorError as error:
        raise ModelFileError(f"{path} is damaged, incomplete or a Git LFS pointer: {error}") from error
