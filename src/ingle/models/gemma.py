"""Gemma 3 and Gemma 4: mostly windowed layers, with a norm before and after every block."""

import math

from ingle.base.errors import ModelFileError
from ingle.graph import ops
from ingle.graph.ops import Op
from ingle.models.attention import Attention, heads_of, window_of
from ingle.models.decoder import Decoder
from ingle.models.feed_forward import gated, mixture
from ingle.models.layer import Layer, layers
from ingle.models.network import Network
from ingle.models.rope import Rope, local_rope

DEPTH_OF_27B = 62  # that model alone scales its scores by the width for each head, and no key says so


def _decoder(net: Network, default_cap: float) -> Decoder:
    cap = net.number("final_logit_softcapping", default_cap)
    return Decoder("gelu", post_norms=True, embedding_scale=math.sqrt(net.width), logit_cap=cap)


def gemma3(net: Network) -> None:
    rope, local = Rope(net), local_rope(net)

    def attend(layer: Layer, x: Op) -> Op:
        window = window_of(layer, period=6)
        scale = math.sqrt(heads_of(layer).queries / net.width) if net.depth == DEPTH_OF_27B else 0.0
        return Attention(local if window else rope, normalise_heads=True, window=window, scale=scale)(layer, x)

    _decoder(net, 0.0)(net, attend)


def gemma4(net: Network) -> None:
    decoder, attention = _decoder(net, 30.0), _SharingAttention(net)
    x = Layer(net).embed(decoder.embedding_scale)
    extra_width = net.size("embedding_length_per_layer_input", least=0)
    extras = _per_layer_embeddings(net, x, extra_width) if extra_width else None
    for layer in layers(net):
        if layer.index == attention.owners:  # no later layer writes to the KV cache, so only the outputs matter
            x = ops.output_rows(x)
        x = decoder.mix(layer, x, attention)
        x = _with_experts(layer, x) if layer.has("ffn_gate_inp") else decoder.feed_forward(layer, x)
        if extras:
            extra = extras[layer.index] if x.rows is ops.RowSet.TOKENS else ops.OutputRows(extras[layer.index])
            (gates,) = layer.project(x, inp_gate=extra_width)
            x = layer.project_onto(x, ops.Gate(extra, gates, "gelu"), "proj", "post_norm")
        if layer.has("layer_output_scale"):
            x = layer.scale(x, "layer_output_scale")
    decoder.finish(net, x)


def _per_layer_embeddings(net: Network, x: Op, width: int) -> list[Op]:
    """For each layer: a second embedding plus a projection of the first, over the root of 2."""
    top, total = Layer(net), net.depth * width
    extras = ops.Lookup(top.weight("per_layer_token_embd", net.vocab_size, total), scale=math.sqrt(width / 2))
    (projected,) = top.project(x, per_layer_model_proj=total)
    weight, epsilon = top.constant("per_layer_proj_norm", width), top.epsilon * net.width
    normalised = ops.RmsNorm(projected, weight, epsilon, net.depth, gain=0.5**0.5)
    return ops.split(ops.Add(extras, normalised), *[width] * net.depth)


def _with_experts(layer: Layer, x: Op) -> Op:
    """A dense block and a mixture side by side, each between norms of its own."""
    (dense,) = layer.project(gated(layer, layer.norm(x, "ffn_norm"), "gelu"), ffn_down=x.width)
    dense = layer.norm(dense, "post_ffw_norm_1")
    router_weight = layer.constant("ffn_gate_inp", x.width, suffix=".scale")
    router_input = ops.RmsNorm(x, router_weight, layer.epsilon, gain=x.width**-0.5)
    sparse = mixture(layer, layer.norm(x, "pre_ffw_norm_2"), "gelu", router_input)
    return layer.add(x, layer.add(dense, sparse, "post_ffw_norm_2"), "post_ffw_norm")


class _SharingAttention:
    """The first `owners` layers keep keys and values. The rest use those of the last windowed or full one of them."""

    def __init__(self, net: Network) -> None:
        self.owners = net.depth - net.size("attention.shared_kv_layers", 0, least=0, limit=max(0, net.depth - 2))
        self._rope, self._local = Rope(net), local_rope(net)
        self._caches: list[ops.WriteKv] = []
        net.metadata.array(net.key("attention.sliding_window_pattern"))  # this family has no default

    def __call__(self, layer: Layer, x: Op) -> Op:
        window = window_of(layer, period=0)
        heads = heads_of(layer, bool(window))
        attention = Attention(self._local if window else self._rope, normalise_heads=True, window=window, scale=1.0)
        owner, widths = layer.index < self.owners, heads.widths
        if not layer.has("attn_qkv"):
            kept = ("attn_q", "attn_k", "attn_v")[: 2 + layer.has("attn_v") if owner else 1]
            widths = {name: widths[name] for name in kept}
        queries, *others = layer.project_parts(x, "attn_qkv", **widths)
        queries = attention.prepare_queries(layer, queries, heads)
        if owner:
            keys, raw = others[0], others[-1]  # without a matrix for values, the keys serve before their norm
            values = ops.RmsNorm(raw, None, layer.epsilon, heads.keys)
            self._caches.append(attention.write_kv(layer, keys, values, heads))
            return attention.attend(layer, queries, self._caches[-1])
        for name in ("attn_k", "attn_v", "attn_k_norm"):
            layer.net.ignore(f"{layer.prefix}{name}.weight")
        cache = self._caches[-2 if window else -1]
        if (cache.window, cache.key_size) != (window, heads.key_size) or heads.queries % cache.heads:
            raise ModelFileError(f"layer {layer.index} does not match the layer whose keys and values it shares")
        return attention.attend(layer, queries, cache)
