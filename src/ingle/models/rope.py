"""Rotary position embedding (RoPE): each pair of a head's dimensions gets a frequency from the file's settings."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ingle.base.errors import ModelFileError, UnsupportedModelError
from ingle.graph import ops
from ingle.graph.ops import Op
from ingle.graph.weights import Constant
from ingle.models.network import MAX_LENGTH, Network

DEFAULT_BASE = 10000.0


@dataclass(frozen=True)
class Rope:
    """The fields are what differs between families. The angles are made on first use."""

    net: Network
    adjacent: bool = False  # whether a pair is two adjacent values, or one from each half
    local: bool = False  # for windowed layers, with their own keys, and no divisors
    scaled: bool = True
    base: float | None = None
    betas: tuple[float, float] = (32.0, 1.0)  # YaRN's beta_fast and beta_slow: rotations over the original context
    log_multiplier: float = 0.0
    temperature_scale: float = 0.0  # see `RopeAngles`
    axes: Callable[[NDArray[np.int64]], NDArray[np.int64]] = np.zeros_like  # the position axis that each pair follows
    _angles: dict[int, Op] = field(default_factory=dict, init=False)

    def apply(self, x: Op, heads: int) -> Op:
        size = x.width // heads
        if size not in self._angles:
            self._angles[size] = self._make_angles(size)
        angles = self._angles[size]
        return ops.Rope(x, angles if x.rows is angles.rows else ops.OutputRows(angles), heads, self.adjacent)

    def _make_angles(self, head_size: int) -> Op:
        net = self.net
        dimensions = net.size("rope.dimension_count", head_size)
        dimensions = net.size("rope.dimension_count_swa", dimensions) if self.local else dimensions
        base = net.number("rope.freq_base", DEFAULT_BASE) if self.base is None else self.base
        if dimensions % 2 or dimensions > head_size or base <= 1:
            raise ModelFileError(f"heads of {head_size} cannot have a rope of {dimensions} and the base {base}")
        if self.temperature_scale and dimensions < head_size:
            raise UnsupportedModelError("the native backend scales queries by position only with a rope on whole heads")
        original = net.size("rope.scaling.original_context_length", 0, least=0, limit=MAX_LENGTH) or net.trained_context
        pairs, (yarn, factor, magnitude) = dimensions // 2, self._scaling()
        divisors = None if self.local else self._divisors(pairs, "long" if net.context > original else "short")

        def frequencies() -> NDArray[np.float64]:
            index = np.arange(pairs)
            stretched = np.ones(pairs)  # how far each pair is slowed by the factor: YaRN spares the fast ones
            if yarn:
                fast, slow = (pairs * math.log(original / (turns * math.tau), base) for turns in self.betas)
                low, high = max(0.0, np.floor(fast)), min(dimensions - 1.0, np.ceil(slow))
                stretched = np.clip((index - low) / max(0.001, high - low), 0, 1)
            result: NDArray[np.float64] = base ** (-index / pairs) * (1 - stretched + stretched / factor)
            with np.errstate(all="ignore"):  # a damaged divisor
                return result / divisors.read() if divisors else result

        return ops.RopeAngles(frequencies, self.axes(np.arange(pairs)), magnitude, self.temperature_scale, original)

    def _scaling(self) -> tuple[bool, float, float]:
        """Whether it is YaRN, the factor by which positions are slowed, and the length of the rotated vectors."""
        net = self.net
        net.require("rope.scaling.type", "linear", "none", "yarn", "longrope")
        kind = net.metadata.string(net.key("rope.scaling.type"), "linear")
        factor = net.number("rope.scaling.factor", net.number("rope.scale_linear", 0.0)) if kind != "none" else 0.0
        factor, magnitude = factor or 1.0, net.number("rope.scaling.attn_factor", 1.0)
        if kind == "yarn":
            if factor < 1 or not all(self.betas):
                raise ModelFileError(f"YaRN cannot have the factor {factor} and the betas {self.betas}")
            growth = 0.1 * math.log(factor)
            magnitude *= (1 + growth * self.scaled) / (1 + growth * self.log_multiplier)
        return kind == "yarn", factor if self.scaled else 1.0, magnitude

    def _divisors(self, pairs: int, reach: str) -> Constant | None:
        """Llama 3, LongRoPE and Gemma 4 files give each pair a divisor of its own."""
        tensors = self.net.tensors
        stored = {name: f"rope_{name}.weight" for name in ("freqs", "factors_long", "factors_short")}
        found = {name: tensors.constant(tensor, pairs) for name, tensor in stored.items() if tensor in tensors}
        return found.get("freqs") or found.get(f"factors_{reach}")


def local_rope(net: Network, base: float = DEFAULT_BASE, scaled: bool = False) -> Rope:
    return Rope(net, local=True, scaled=scaled, base=net.number("rope.freq_base_swa", base))


def sectioned_rope(net: Network, interleaved: bool) -> Rope:
    """Multimodal RoPE (M-RoPE): the pairs are shared out among the position axes, in runs or by turns."""
    sections = np.array([net.size("rope.dimension_sections", least=0, item=i) for i in range(4)])
    if not sections.any():
        raise ModelFileError("the rope's sections are all empty")

    def axes(pairs: NDArray[np.int64]) -> NDArray[np.int64]:
        sector = pairs % sections.sum()
        if interleaved:
            return np.where(sector < 3 * sections[sector % 3], sector % 3, 3)
        return np.asarray(np.searchsorted(sections.cumsum(), sector, side="right"))

    return Rope(net, axes=axes)
