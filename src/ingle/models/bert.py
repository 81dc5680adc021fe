"""BERT: an encoder with learnt positions, and a layer norm after each block has been added."""

from ingle.base.errors import ContextLengthError
from ingle.graph import ops
from ingle.graph.graph import Graph
from ingle.graph.ops import Op
from ingle.models.attention import Attention
from ingle.models.layer import Layer, layers
from ingle.models.network import Network


def bert(net: Network) -> None:
    top = Layer(net)
    if net.context > net.trained_context:
        raise ContextLengthError(f"this encoder knows {net.trained_context} positions, not {net.context}")
    x = top.embed()
    if top.has("token_types"):  # every token is of the first type
        x = ops.AddConstant(x, top.constant("token_types", net.extent("token_types.weight", 0), net.width))
    x = ops.Add(x, ops.Lookup(top.weight("position_embd", net.trained_context, net.width), index="position"))
    x = _norm(top, x, "token_embd_norm")
    for layer in layers(net):
        attended = layer.prune(Attention(rope=None)(layer, x))
        x = _norm(layer, layer.project_onto(layer.prune(x), attended, "attn_output"), "attn_output_norm")
        (hidden,) = layer.project(x, ffn_up=layer.columns("ffn_down"))
        x = _norm(layer, layer.project_onto(x, ops.Activate(hidden, "gelu"), "ffn_down"), "layer_output_norm")
    net.graphs["text"] = Graph(hidden=x)


def _norm(layer: Layer, x: Op, name: str) -> Op:
    weight, bias = layer.constant(name, x.width), layer.constant(name, x.width, suffix=".bias")
    return ops.LayerNorm(x, weight, bias, layer.net.number("attention.layer_norm_epsilon"))
