"""How fast each pair of a head's dimensions turns with position, from the file's rope settings."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ingle.errors import ModelFileError, UnsupportedModelError
from ingle.kernels import rowwise
from ingle.kernels.graph import Rows
from ingle.models.network import Network


@dataclass(frozen=True)
class Rope:
    net: Network
    angles: Rows
    adjacent: bool

    def turn(self, x: Rows, heads: int) -> Rows:
        if self.angles.width > x.width // heads:
            raise ModelFileError(f"the rope has {self.angles.width} dimensions, and a head only {x.width // heads}")
        return rowwise.rotate(self.net.graph, x, heads, self.angles, self.adjacent)


def rope(net: Network, head_size: int, adjacent: bool) -> Rope:
    dimensions, base = net.size("rope.dimension_count", head_size), net.number("rope.freq_base", 10000.0)
    kind = net.metadata.string(net.key("rope.scaling.type"), "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise UnsupportedModelError(f"the native backend lacks the rope scaling {kind!r}")
    factor = 1.0 if kind == "none" else net.number("rope.scaling.factor", net.number("rope.scale_linear", 0.0)) or 1.0
    original = net.size("rope.scaling.original_context_length", net.trained_context, limit=2**31)
    if dimensions % 2 or base <= 1 or factor < 0:
        raise ModelFileError(f"the rope cannot have {dimensions} dimensions, the base {base} and the factor {factor}")
    pairs, magnitude = dimensions // 2, net.number("rope.scaling.attn_factor", 1.0)
    if kind == "yarn" and factor > 1:
        magnitude *= 1 + 0.1 * math.log(factor)

    # Llama 3 and LongRoPE files give each pair a divisor of its own.
    stored = {name: f"rope_{name}.weight" for name in ("freqs", "factors_long", "factors_short")}
    readers = {name: net.tensors.floats(tensor, pairs) for name, tensor in stored.items() if tensor in net.tensors}
    divisors = readers.get("freqs") or readers.get("factors_long" if net.context > original else "factors_short")

    def pair_turning(times: float) -> float:
        """Which pair makes this many turns over the original context."""
        return pairs * math.log(original / (times * math.tau)) / math.log(base)

    def speeds() -> NDArray[np.float64]:
        index = np.arange(pairs)
        stretched = np.ones(pairs)  # how far each pair is slowed by the factor: YaRN spares the fast ones
        if kind == "yarn":
            low, high = max(0, math.floor(pair_turning(32))), min(dimensions - 1, math.ceil(pair_turning(1)))
            stretched = np.clip((index - low) / max(0.001, high - low), 0, 1)
        with np.errstate(all="ignore"):  # a damaged divisor
            result: NDArray[np.float64] = base ** (-index / pairs) * (1 - stretched + stretched / factor)
            return result / divisors() if divisors else result

    return Rope(net, rowwise.angles(net.graph, pairs, speeds, magnitude), adjacent)
