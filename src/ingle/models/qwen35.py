"""Qwen3.5: gated DeltaNet layers, with gated attention every few layers."""

from ingle.base.errors import ModelFileError
from ingle.graph import ops
from ingle.graph.ops import Op
from ingle.models.attention import Attention, heads_of
from ingle.models.decoder import Decoder
from ingle.models.layer import Layer
from ingle.models.network import MAX_COUNT, Network
from ingle.models.rope import sectioned_rope


def qwen35(net: Network) -> None:
    attention = Attention(sectioned_rope(net, interleaved=True), normalise_heads=True)

    def mix(layer: Layer, x: Op) -> Op:
        by_interval = (layer.index + 1) % net.size("full_attention_interval", 4) > 0
        if net.size("attention.recurrent_layers", by_interval, least=0, item=layer.index):
            return _delta_net(layer, x)
        return _gated_attention(layer, x, attention)

    Decoder(feed_forward_norm="post_attention_norm")(net, mix)


def _gated_attention(layer: Layer, x: Op, attention: Attention) -> Op:
    """Each head's query is followed by a gate for its result."""
    heads = heads_of(layer)
    if heads.key_size != heads.value_size:
        raise ModelFileError("gated attention needs keys and values of one size")
    width = heads.queries * heads.key_size
    paired, keys, values = layer.project_parts(x, "attn_qkv", **heads.widths | {"attn_q": 2 * width})
    queries = attention.prepare_queries(layer, paired, heads)
    attended = attention.attend(layer, queries, attention.write_kv(layer, keys, values, heads))
    return ops.Gate(attended, paired, "sigmoid", heads.queries)


def _delta_net(layer: Layer, x: Op) -> Op:
    net = layer.net
    size, heads, key_heads = (
        net.size(f"ssm.{key}", limit=MAX_COUNT) for key in ("state_size", "time_step_rank", "group_count")
    )
    if heads % key_heads or net.size("ssm.inner_size") != heads * size:
        raise ModelFileError(f"{heads} heads of {size} do not fit ssm.inner_size and {key_heads} heads of keys")
    net.folding.state_heads = heads // key_heads, key_heads
    channels, taps = (2 * key_heads + heads) * size, net.size("ssm.conv_kernel")
    mixed, gates = layer.project_parts(x, "attn_qkv_gate", attn_qkv=channels, attn_gate=heads * size)
    beta, alpha = layer.project_parts(x, "ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
    qkv = ops.CausalConv(mixed, layer.constant("ssm_conv1d", channels, taps), "silu")
    rates, biases = layer.constant("ssm_a", heads, suffix=""), layer.constant("ssm_dt", heads, suffix=".bias")
    recalled = ops.GatedDeltaRule(qkv, alpha, beta, rates, biases, key_heads, layer.epsilon)
    return ops.Gate(layer.norm(recalled, "ssm_norm", heads), gates, "silu")
