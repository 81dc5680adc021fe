"""The parts that most transformers have in common."""

from dataclasses import dataclass, replace

from ingle.errors import ModelFileError
from ingle.kernels import attention, linear, rowwise
from ingle.kernels.graph import Rows
from ingle.models.network import Layer, Network
from ingle.models.rope import Rope


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int  # and values
    key_size: int
    value_size: int


def heads_of(net: Network) -> Heads:
    queries = net.size("attention.head_count")
    keys, size = net.size("attention.head_count_kv", queries), net.width // queries
    if queries % keys:
        raise ModelFileError(f"{queries} attention heads cannot share {keys} heads of keys")
    return Heads(queries, keys, net.size("attention.key_length", size), net.size("attention.value_length", size))


def queries_keys_values(layer: Layer, x: Rows, heads: Heads) -> list[Rows]:
    q, k, v = heads.queries * heads.key_size, heads.keys * heads.key_size, heads.keys * heads.value_size
    if not layer.has("attn_qkv"):
        return layer.project(x, attn_q=q, attn_k=k, attn_v=v)
    (joined,) = layer.project(x, attn_qkv=q + k + v)
    return [joined.columns(0, q), joined.columns(q, k), joined.columns(q + k, v)]


def self_attention(layer: Layer, x: Rows, heads: Heads, rope: Rope, normalise_heads: bool = False) -> Rows:
    """Up to, and without, the output projection."""
    graph = layer.net.graph
    queries, keys, values = queries_keys_values(layer, x, heads)
    if normalise_heads:
        layer.norm(queries, "attn_q_norm", heads.queries, in_place=True)
        layer.norm(keys, "attn_k_norm", heads.keys, in_place=True)
    cache = attention.remember(graph, rope.turn(keys, heads.keys), values, heads.keys)
    scale = layer.net.number("attention.scale", 0.0) or heads.key_size**-0.5
    return attention.attend(graph, rope.turn(queries, heads.queries), cache, scale)


def gated_feed_forward(layer: Layer, x: Rows, activation: str = "silu") -> Rows:
    """Up to, and without, the down projection."""
    width = layer.net.size("feed_forward_length")
    gates, up = layer.project(x, ffn_gate=width, ffn_up=width)
    return rowwise.gate(layer.net.graph, activation, gates, up)


def output_head(net: Network, x: Rows) -> Rows:
    """Sets the network's hidden states and logits, and returns the latter."""
    graph = net.graph
    net.hidden = net.top.norm(x, "output_norm")
    wanted = replace(net.hidden, batch=graph.logits)
    if net.top.has("output"):
        (net.logits,) = net.top.project(wanted, output=net.vocab_size)
    else:  # tied to the embeddings, but not to their adapters
        tied = net.tensors.take("token_embd.weight", net.vocab_size, x.width)
        net.logits = graph.rows("logits", net.vocab_size, graph.logits)
        linear.Input(graph, wanted).times(graph.weights.matrix(net.tensors.file, [tied]), net.logits)
    return net.logits
