"""The attention block, with the options that families differ in."""

from dataclasses import dataclass

from ingle.base.errors import ModelFileError
from ingle.graph import ops
from ingle.graph.ops import Op
from ingle.models.layer import Layer
from ingle.models.network import MAX_COUNT, MAX_LENGTH, Network
from ingle.models.rope import Rope

MAX_HEAD_SIZE = 4096


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int  # and values
    key_size: int
    value_size: int

    @property
    def widths(self) -> dict[str, int]:
        q, k, v = self.queries * self.key_size, self.keys * self.key_size, self.keys * self.value_size
        return {"attn_q": q, "attn_k": k, "attn_v": v}


def heads_of(layer: Layer, windowed: bool = False) -> Heads:
    net = layer.net
    queries = net.size("attention.head_count", limit=MAX_COUNT, item=layer.index)
    keys = net.size("attention.head_count_kv", queries, item=layer.index)
    if queries % keys:
        raise ModelFileError(f"{queries} attention heads cannot share {keys} heads of keys")

    def head_size(key: str) -> int:
        size = net.size(key, net.width // net.size("attention.head_count", item=0), limit=MAX_HEAD_SIZE)
        return net.size(f"{key}_swa", size, limit=MAX_HEAD_SIZE) if windowed else size

    return Heads(queries, keys, head_size("attention.key_length"), head_size("attention.value_length"))


def window_size(net: Network) -> int:
    """0 for none."""
    return net.size("attention.sliding_window", 0, least=0, limit=MAX_LENGTH)


def window_of(layer: Layer, period: int) -> int:
    """Unless the file lists the windowed layers, the last of each period sees everything."""
    net, key = layer.net, "attention.sliding_window_pattern"
    pattern = net.size(key, period, least=0, item=layer.index)
    windowed = pattern if net.has_array(key) else not pattern or (layer.index + 1) % pattern
    return window_size(net) if windowed else 0


@dataclass(frozen=True)
class Attention:
    """Calling it gives the result up to, and without, the output projection."""

    rope: Rope | None
    normalise_heads: bool = False  # QK-norm
    window: int = 0  # of sliding-window attention
    scale: float = 0.0  # 0 for the inverse root of the head's size
    query_rope: Rope | None = None  # where it is not the keys'
    sinks: bool = False

    def __call__(self, layer: Layer, x: Op) -> Op:
        heads = heads_of(layer, bool(self.window))
        queries, keys, values = layer.project_parts(x, "attn_qkv", **heads.widths)
        queries = self.prepare_queries(layer, queries, heads)
        return self.attend(layer, queries, self.write_kv(layer, keys, values, heads))

    def prepare_queries(self, layer: Layer, queries: Op, heads: Heads) -> Op:
        if self.normalise_heads:
            queries = layer.norm(queries, "attn_q_norm", heads.queries, heads.key_size)
        return (self.query_rope or self.rope).apply(queries, heads.queries) if self.rope else queries

    def write_kv(self, layer: Layer, keys: Op, values: Op, heads: Heads) -> ops.WriteKv:
        if self.normalise_heads:
            keys = layer.norm(keys, "attn_k_norm", heads.keys)
        if self.rope:
            keys = self.rope.apply(keys, heads.keys)
        return ops.WriteKv(keys, values, heads.keys, self.window)

    def attend(self, layer: Layer, queries: Op, cache: ops.WriteKv) -> Op:
        sinks = layer.constant("attn_sinks", queries.width // cache.key_size) if self.sinks else None
        return ops.Attention(queries, cache, self.scale or cache.key_size**-0.5, sinks, layer.net.causal)
