"""The `prism.hadamard` keys. A folded matrix was stored as W @ D @ H, so its input x must become H @ D @ x.

D is a diagonal of signs, and H is made of normalised Hadamard blocks. Each is its own inverse.
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingle.base.errors import ModelFileError, UnsupportedModelError
from ingle.gguf.reader import ModelFile
from ingle.graph import ops
from ingle.graph.ops import Op
from ingle.graph.weights import Weight

PREFIX, EMBEDDINGS = "prism.hadamard.", "token_embd.weight"
_FOLDABLE = re.compile(
    r"(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_up_exps|ssm_out))\.weight"
)
_CHOICES = {
    "transform": ("normalized-sylvester-walsh-hadamard",),
    "axis": ("input-last-dimension",),
    "sign_mode": ("identity", "explicit"),
}


class Folding:
    """Does nothing for a file without the keys."""

    def __init__(self, file: ModelFile) -> None:
        self._metadata = file.metadata
        self._folded: set[str] = set()
        self._latent = False  # whether the embeddings are folded
        self._transforms: dict[tuple[int, bool, tuple[int, int]], ops.HadamardTransform] = {}
        # Set by a family with DeltaNet layers: their value heads for each key head, and their key heads.
        self.state_heads = (1, 1)
        if any(key.startswith(PREFIX) for key in file.metadata):
            self._read(file)

    def _read(self, file: ModelFile) -> None:
        metadata = file.metadata
        version, tied = metadata.integer(f"{PREFIX}version"), metadata.flag(f"{PREFIX}tied_output", False)
        if version not in (1, 2):
            raise UnsupportedModelError(f"the native backend lacks version {version} of the Hadamard transform")
        for key, accepted in _CHOICES.items():
            if (value := metadata.string(PREFIX + key)) not in accepted:
                raise UnsupportedModelError(f"the native backend lacks the {PREFIX}{key} {value!r}")
        self._block = metadata.integer(f"{PREFIX}block_size")
        if self._block < 1 or self._block & (self._block - 1):
            raise ModelFileError(f"{PREFIX}block_size must be a power of two, not {self._block}")
        self._signs = self._read_signs() if metadata[f"{PREFIX}sign_mode"] == "explicit" else None
        self._grouped = metadata.flag(f"{PREFIX}gdn_v_grouped", False)

        self._folded = set(metadata.strings(f"{PREFIX}weight_names"))
        for name in self._folded:
            if name not in file.tensors or not _FOLDABLE.fullmatch(name):
                raise ModelFileError(f"{PREFIX}weight_names has {name!r}, which is no matrix that can be folded")
        key = f"{PREFIX}inverse_weight_names"
        latent = metadata.strings(key) if key in metadata else []
        if latent not in ([], [EMBEDDINGS]):
            raise ModelFileError(f"{key} can name only {EMBEDDINGS!r}")
        self._latent = bool(latent)
        if not tied == (version == 2) == (self._latent and "output.weight" not in file.tensors):
            raise ModelFileError(
                f"version 2 and {PREFIX}tied_output go with folded embeddings that serve as the output"
            )
        if tied:
            self._folded.add(EMBEDDINGS)

    def _read_signs(self) -> dict[int, NDArray[Any]]:
        widths, values = (self._metadata.array(f"{PREFIX}sign_{key}") for key in ("widths", "values"))
        signs, start = {}, 0
        for width in widths.tolist():
            if type(width) is not int or width < 1 or width in signs or start + width > len(values):
                raise ModelFileError(f"{PREFIX}sign_widths cannot have {width} here")
            signs[width], start = values[start : start + width], start + width
        if start != len(values) or not np.isin(values, (-1, 1)).all():
            raise ModelFileError(f"{PREFIX}sign_values must be {start} values, each 1 or -1")
        return signs

    def covers(self, weight: Weight) -> bool:
        return weight.tensor.name in self._folded

    def prepare(self, x: Op, weight: Weight) -> Op:
        """The input that this matrix needs."""
        if not self.covers(weight):
            return x
        regroup = self._grouped and weight.tensor.name.endswith(".ssm_out.weight")
        return ops.Hadamard(x, self._transform(x.width, False, self.state_heads if regroup else (1, 1)))

    def restore(self, embeddings: Op) -> Op:
        if not self._latent:
            return embeddings
        return ops.Hadamard(embeddings, self._transform(embeddings.width, True, (1, 1)))

    def _transform(self, width: int, inverse: bool, heads: tuple[int, int]) -> ops.HadamardTransform:
        if (key := (width, inverse, heads)) not in self._transforms:
            lacks_signs = self._signs is not None and width not in self._signs
            if lacks_signs or width % self._block or width % (heads[0] * heads[1]):
                raise ModelFileError(f"the {PREFIX}* keys give no transform for a width of {width}")
            signs = np.ones(width, np.int8) if self._signs is None else self._signs[width]
            self._transforms[key] = ops.HadamardTransform(self._block, signs, inverse, heads)
        return self._transforms[key]
