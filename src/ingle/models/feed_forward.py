"""Gated feed-forward blocks: dense ones, and mixtures of experts."""

from dataclasses import replace

from ingle.kernels import experts, rowwise
from ingle.kernels.graph import Rows
from ingle.models.layer import Layer
from ingle.models.network import MAX_COUNT

MAX_EXPERTS_USED = 64


def gated(layer: Layer, x: Rows, activation: str, suffix: str = "") -> Rows:
    """Up to, and without, the down projection. A file with no gate matrix has it as the first half of another."""
    gate, up, width = f"ffn_gate{suffix}", f"ffn_up{suffix}", layer.columns(f"ffn_down{suffix}")
    joined = f"ffn_gate_up{suffix}" if layer.has(gate) or not layer.has(up) else up
    gates, values = layer.project_parts(x, joined, **{gate: width, up: width})
    return rowwise.gate(layer.net.graph, activation, gates, values)


def mixture(layer: Layer, x: Rows, activation: str, router_input: Rows | None = None) -> Rows:
    """The sum over each row's best experts, weighted by the softmax of their scores, and the shared expert if any."""
    net, graph = layer.net, layer.net.graph
    net.require("expert_group_count", 1, 0)
    count = net.size("expert_count", limit=MAX_COUNT)
    used = net.size("expert_used_count", limit=min(count, MAX_EXPERTS_USED), item=layer.index)
    (scores,) = layer.project(router_input or x, ffn_gate_inp=count)
    routing = experts.route(graph, scores, used)
    routed = replace(layer, routing=routing)
    (results,) = routed.project(gated(routed, x, activation, "_exps"), ffn_down_exps=x.width)
    total = experts.combine(graph, results, routing)
    if layer.has("ffn_down_shexp"):
        shared = gated(layer, x, activation, "_shexp")
        if layer.has("ffn_gate_inp_shexp"):
            rowwise.scale(graph, shared, layer.project(x, ffn_gate_inp_shexp=1)[0], activation="sigmoid")
        layer.project_onto(total, shared, "ffn_down_shexp")
    return total
