"""The values of `model_type` that can be converted, and what is particular to each one's config.json."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from ingle.base.errors import ModelFileError, UnsupportedModelError
from ingle.gguf.checkpoint.documents import Config, Keys

_NOPE_INTERVAL = 4  # llama.cpp assumes it of any `smollm3` file, whatever the file's keys say
_GRANITE_SCALES = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


@dataclass(frozen=True)
class Family:
    architecture: str
    adjacent_pairs: bool = False  # whether its GGUF rope turns adjacent values; a checkpoint's pairs a head's halves
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers' own, where they are not Llama's
    own_keys: Callable[[Config], Keys] = lambda _: {}  # refuses what the architecture cannot express


def family_of(config: Config) -> Family:
    model_type = config.string("model_type")
    if model_type not in _FAMILIES:
        raise UnsupportedModelError(
            f"a {model_type!r} checkpoint cannot be converted, only {', '.join(_FAMILIES)}: use a GGUF file of it"
        )
    activation = "gelu" if model_type == "bert" else "silu"
    positions = {"bert": ("absolute",), "granitemoehybrid": ("rope", "nope")}.get(model_type, ("rope", "absolute"))
    unsupported = {
        "quantization_config": "quantization_config" in config,
        "hidden_act": config.string("hidden_act", activation) != activation,
        "sliding_window": "sliding_window" in config and config.flag("use_sliding_window", model_type == "mistral"),
        "layer_types": "sliding_attention" in config.listed("layer_types"),
        "position_embedding_type": config.string("position_embedding_type", positions[0]) not in positions,
        "is_decoder": model_type == "bert" and config.flag("is_decoder", False),
    }
    for key, applies in unsupported.items():
        if applies:
            raise UnsupportedModelError(f"a checkpoint with this {key} in its config.json cannot be converted")
    return _FAMILIES[model_type]


def _granite(config: Config) -> Keys:
    for name in _GRANITE_SCALES:
        if not config.number(name, 1.0):  # in a GGUF file, 0 means that there is no scale
            raise ModelFileError(f"{name} in config.json cannot be 0")
    return {key: config.number(name, 1.0) for name, key in _GRANITE_SCALES.items()}


def _granite_hybrid(config: Config) -> Keys:
    """With attention in every layer and no experts it is plain Granite, whose feed-forward block is the shared MLP."""
    if any(kind not in ("attention", "full_attention") for kind in config.listed("layer_types") or ["mamba"]):
        raise UnsupportedModelError(
            "a Granite checkpoint with Mamba layers cannot be converted, only one whose config.json lists "
            "attention for every layer in layer_types: use a GGUF file of it"
        )
    if experts := config.integer("num_local_experts"):
        raise UnsupportedModelError(
            f"a Granite checkpoint with {experts} experts (num_local_experts in its config.json) "
            "cannot be converted: use a GGUF file of it"
        )
    return _granite(config) | {
        "feed_forward_length": config.size("shared_intermediate_size"),
        "rope.scaling.finetuned": config.get("position_embedding_type") == "rope",  # Granite's switch for rope
    }


def _smollm3(config: Config) -> Keys:
    def every(interval: int) -> list[bool]:
        return [(index + 1) % interval != 0 for index in range(layers)]

    layers, key = config.size("num_hidden_layers"), "no_rope_layers"  # despite its name, 1 marks a layer with rope
    if key in config:
        has_rope = [bool(mark) for mark in config.listed(key)[:layers]]
    else:
        key = "no_rope_layer_interval"
        has_rope = every(config.size(key, _NOPE_INTERVAL))
    if has_rope != every(_NOPE_INTERVAL):
        raise UnsupportedModelError(
            f"a checkpoint with this {key} in its config.json cannot be converted: "
            "SmolLM3 must have rope in all layers but every fourth"
        )
    return {}


_FAMILIES: Mapping[str, Family] = MappingProxyType(
    {
        "llama": Family("llama", adjacent_pairs=True),
        "mistral": Family("llama", adjacent_pairs=True),
        "qwen2": Family("qwen2"),
        "qwen3": Family("qwen3"),
        "granite": Family("granite", adjacent_pairs=True, own_keys=_granite),
        "granitemoehybrid": Family(
            "granite",
            adjacent_pairs=True,
            defaults={"num_local_experts": 8, "shared_intermediate_size": 1024},
            own_keys=_granite_hybrid,
        ),
        "smollm3": Family(
            "smollm3", adjacent_pairs=True, defaults={"rope_theta": 2e6, "tie_word_embeddings": True}, own_keys=_smollm3
        ),
        "bert": Family("bert"),
    }
)
