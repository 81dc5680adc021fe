"""Llama, and the families that differ from it in a detail or two."""

from ingle.models.blocks import gated_feed_forward, heads_of, output_head, self_attention
from ingle.models.network import Network
from ingle.models.rope import rope


def llama(net: Network, adjacent_pairs: bool = True, normalise_heads: bool = False) -> None:
    heads = heads_of(net)
    x = net.top.embed("token_embd", net.width)
    turns = rope(net, heads.key_size, adjacent_pairs)
    for layer in net.layers():
        attended = self_attention(layer, layer.norm(x, "attn_norm"), heads, turns, normalise_heads)
        x = layer.project_onto(layer.narrow(x, "stream"), layer.narrow(attended, "attended"), "attn_output")
        x = layer.project_onto(x, gated_feed_forward(layer, layer.norm(x, "ffn_norm")), "ffn_down")
    output_head(net, x)


def qwen2(net: Network) -> None:
    llama(net, adjacent_pairs=False)


def qwen3(net: Network) -> None:
    llama(net, adjacent_pairs=False, normalise_heads=True)
