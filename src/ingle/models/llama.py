"""Llama, and the families that differ from it in a detail or two. Any of them may have experts."""

from dataclasses import replace

from ingle.base.errors import ModelFileError
from ingle.graph.ops import Op
from ingle.models.attention import Attention, window_of
from ingle.models.decoder import Decoder
from ingle.models.layer import Layer
from ingle.models.network import Network
from ingle.models.rope import DEFAULT_BASE, Rope, local_rope, sectioned_rope


def llama(net: Network) -> None:
    Decoder()(net, Attention(Rope(net, adjacent=True)))


def qwen2(net: Network) -> None:
    """Phi-3 too. Its sliding window is not applied, as in llama.cpp, since published files do not state it reliably."""
    Decoder()(net, Attention(Rope(net)))


def qwen3(net: Network) -> None:
    Decoder()(net, Attention(Rope(net), normalise_heads=True))


def smollm3(net: Network) -> None:
    """Every fourth layer has no rope, unless the file marks the layers that have."""
    rope = Rope(net, adjacent=True)

    def attend(layer: Layer, x: Op) -> Op:
        has_rope = net.size("attention.rope_pattern", (layer.index + 1) % 4, least=0, item=layer.index)
        return Attention(rope if has_rope else None)(layer, x)

    Decoder()(net, attend)


def mistral3(net: Network) -> None:
    """Queries grow longer with position, which sharpens attention far into a text."""
    betas = net.number("rope.scaling.yarn_beta_fast", 32.0), net.number("rope.scaling.yarn_beta_slow", 1.0)
    rope = Rope(net, adjacent=True, betas=betas, log_multiplier=net.number("rope.scaling.yarn_log_multiplier", 0.0))
    temperature_scale = net.number("attention.temperature_scale", 0.0)
    query_rope = replace(rope, temperature_scale=temperature_scale) if temperature_scale else None
    Decoder()(net, Attention(rope, query_rope=query_rope))


def glm4(net: Network) -> None:
    sectioned = all(net.size("rope.dimension_sections", 0, least=0, item=i) for i in range(2))
    rope = sectioned_rope(net, interleaved=False) if sectioned else Rope(net, adjacent=True)
    Decoder(post_norms=True)(net, Attention(rope))


def granite(net: Network) -> None:
    if not (logit_scale := net.number("logit_scale")):
        raise ModelFileError(f"the model file's key {net.key('logit_scale')!r} cannot be 0")
    rope = Rope(net, adjacent=True) if net.metadata.flag(net.key("rope.scaling.finetuned"), True) else None
    decoder = Decoder(
        embedding_scale=net.number("embedding_scale", 0.0) or 1.0,
        residual_scale=net.number("residual_scale", 0.0) or 1.0,
        logit_scale=1 / logit_scale,
    )
    decoder(net, Attention(rope, scale=net.number("attention.scale", 0.0)))


def gpt_oss(net: Network) -> None:
    rope, local = Rope(net), local_rope(net, net.number("rope.freq_base", DEFAULT_BASE), scaled=True)

    def attend(layer: Layer, x: Op) -> Op:
        window = window_of(layer, period=2)
        return Attention(local if window else rope, window=window, sinks=True)(layer, x)

    Decoder("clamped_swiglu", feed_forward_norm="post_attention_norm")(net, attend)
