"""Gated feed-forward blocks: dense ones, and mixtures of experts."""

from dataclasses import replace

from ingle.graph import ops
from ingle.graph.ops import Op
from ingle.models.layer import Layer
from ingle.models.network import MAX_COUNT

MAX_EXPERTS_USED = 64


def gated(layer: Layer, x: Op, activation: ops.Activation, suffix: str = "") -> Op:
    """Up to, and without, the down projection. A file with no gate matrix has it as the first half of another."""
    gate, up, width = f"ffn_gate{suffix}", f"ffn_up{suffix}", layer.columns(f"ffn_down{suffix}")
    joined = f"ffn_gate_up{suffix}" if layer.has(gate) or not layer.has(up) else up
    gates, values = layer.project_parts(x, joined, **{gate: width, up: width})
    return ops.Gate(values, gates, activation)


def mixture(layer: Layer, x: Op, activation: ops.Activation, router_input: Op | None = None) -> Op:
    """The sum over each row's best experts, weighted by the softmax of their scores, and the shared expert if any."""
    net = layer.net
    net.require("expert_group_count", 1, 0)
    count = net.size("expert_count", limit=MAX_COUNT)
    used = net.size("expert_used_count", limit=min(count, MAX_EXPERTS_USED), item=layer.index)
    (scores,) = layer.project(router_input or x, ffn_gate_inp=count)
    route = ops.Route(scores, used)
    routed = replace(layer, route=route)
    (results,) = routed.project(gated(routed, x, activation, "_exps"), ffn_down_exps=x.width)
    total: Op = ops.CombineExperts(results, route)
    if layer.has("ffn_down_shexp"):
        shared = gated(layer, x, activation, "_shexp")
        if layer.has("ffn_gate_inp_shexp"):
            shared = ops.GateRows(shared, layer.project(x, ffn_gate_inp_shexp=1)[0])
        total = layer.project_onto(total, shared, "ffn_down_shexp")
    return total
