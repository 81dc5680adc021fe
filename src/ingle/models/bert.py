"""BERT: an encoder with learnt positions, and a layer norm after each block has been added."""

from ingle.errors import ContextLengthError
from ingle.kernels import rowwise
from ingle.kernels.graph import Rows
from ingle.models.attention import Attention
from ingle.models.layer import Layer, layers
from ingle.models.network import Network


def bert(net: Network) -> None:
    top, graph = Layer(net), net.graph
    if net.context > net.trained_context:
        raise ContextLengthError(f"this encoder knows {net.trained_context} positions, not {net.context}")
    x = top.embed()
    if top.has("token_types"):  # every token is of the first type
        types = top.vector("token_types", net.extent("token_types.weight", 0), net.width)
        top.add(x, Rows(types, net.width, 0, x.batch))
    top.add(x, top.look_up("position_embd", net.trained_context, net.width, graph.positions))
    _norm(top, x, "token_embd_norm")
    for layer in layers(net):
        attended = layer.narrow(Attention(rope=None)(layer, x), "attended")
        x = _norm(layer, layer.project_onto(layer.narrow(x, "stream"), attended, "attn_output"), "attn_output_norm")
        (hidden,) = layer.project(x, ffn_up=layer.columns("ffn_down"))
        _norm(layer, layer.project_onto(x, rowwise.activate(graph, "gelu", hidden), "ffn_down"), "layer_output_norm")
    net.hidden = x


def _norm(layer: Layer, x: Rows, name: str) -> Rows:
    weight, bias = layer.vector(name, x.width), layer.vector(name, x.width, suffix=".bias")
    return rowwise.layer_norm(layer.net.graph, x, weight, bias, layer.net.number("attention.layer_norm_epsilon"))
