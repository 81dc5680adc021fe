"""Walks a graph, and turns each group of operations into kernel calls.

A graph's values never change, but most kernels work in place. So a value is overwritten by the operation that uses it
last, and copied first if another still needs it. A buffer is used again as soon as no live value lies in it.
"""

from functools import cache, partial
from itertools import groupby
from typing import cast

from ingle.devices.cpu.lowering import attention, experts, linear, recurrent, rope, rowwise
from ingle.devices.cpu.lowering.fusion import Group, fuse
from ingle.devices.cpu.lowering.hadamard import Transform
from ingle.devices.cpu.lowering.plan import GIVEN_EMBEDDINGS, Cache, Plan, Rows, require_whole_registers
from ingle.devices.cpu.weights import Weights
from ingle.graph import ops
from ingle.graph.graph import Graph


def lower(graph: Graph, weights: Weights, batch_size: int) -> Plan:
    plan = Plan(weights, batch_size)
    _Lowering(plan, graph).run()
    return plan


class _Lowering:
    def __init__(self, plan: Plan, graph: Graph) -> None:
        self._plan, self._graph = plan, graph
        self._uses_left = graph.uses.copy()
        self._live: dict[ops.Op, Rows] = {}
        self._caches: dict[ops.Op, Cache] = {}
        self._routings: dict[ops.Op | None, experts.Routing] = {}
        self._transform = cache(partial(Transform, plan))

    def run(self) -> None:
        for group in fuse(self._graph):
            self._lower_group(group)
            for value in (value for op in group for value in op.inputs):
                self._uses_left[value] -= 1
                if not self._uses_left[value]:
                    self._live.pop(value, None)
                    self._routings.pop(value, None)
            self._plan.recycle_all_but(self._live.values())
        self._plan.results = {name: self._live[value] for name, value in self._graph.outputs.items()}

    def _overwritable(self, value: ops.Op) -> Rows:
        rows = self._live[value]
        is_shared = any(other is not value and rows.overlaps(theirs) for other, theirs in self._live.items())
        return rowwise.copy(self._plan, rows) if is_shared or self._uses_left[value] > 1 else rows

    def _lower_group(self, group: Group) -> None:
        plan, live = self._plan, self._live
        match group:
            case (ops.MatMul() as product, ops.Add() as add):
                out, matrix = self._overwritable(add.residual), plan.weights.matrix(product.weight)
                self._input(product).times(matrix, out, linear.biases(plan, [product], matrix), accumulate=True)
                live[add] = out
            case (ops.RmsNorm() as norm, ops.Add() as add):
                live[add] = self._rms_norm(norm, self._overwritable(add.residual), accumulate=True)
            case (ops.MatMul(), *_):
                self._products(cast("tuple[ops.MatMul, ...]", group))
            case (ops.WriteKv() as op,):
                self._caches[op] = attention.write_kv(plan, live[op.keys], live[op.values], op.heads, op.window)
            case (ops.Route() as op,):
                assert not self._routings, "all routings share the same tables"
                self._routings[op] = experts.route(plan, live[op.scores], op.used)
            case _:
                live[group[0]] = self._lower(group[0])

    def _lower(self, op: ops.Op) -> Rows:
        plan, live, overwritable, constant = self._plan, self._live, self._overwritable, self._plan.weights.constant
        match op:
            case ops.Lookup():
                require_whole_registers(op.width, "the width of an embedding")
                indices = plan.token_ids if op.index == "token" else plan.positions
                out = plan.rows(op.width, plan.tokens)
                return linear.look_up(plan, plan.weights.matrix(op.table), indices, out, op.scale)
            case ops.GivenEmbeddings():
                out = overwritable(op.x)
                with plan.only_for(GIVEN_EMBEDDINGS):
                    return rowwise.scatter(plan, plan.input_embeddings(op.width), out)
            case ops.Columns():
                return live[op.x].columns(op.start, op.count)
            case ops.OutputRows():
                return rowwise.gather(plan, live[op.x], plan.outputs)
            case ops.LogitRows():
                return live[op.x].with_batch(plan.logits)
            case ops.Lora():
                return self._lora(op)
            case ops.Hadamard():
                return self._transform(op.transform)(live[op.x])
            case ops.RmsNorm():
                return self._rms_norm(op, plan.rows(op.width, live[op.x].batch))
            case ops.LayerNorm():
                return rowwise.layer_norm(plan, overwritable(op.x), constant(op.weight), constant(op.bias), op.epsilon)
            case ops.Add():
                return rowwise.add(plan, overwritable(op.residual), live[op.x], op.factor)
            case ops.AddConstant():
                out = overwritable(op.x)
                return rowwise.add(plan, out, Rows(constant(op.constant), op.width, stride=0, batch=out.batch))
            case ops.Scale():
                out, routing = overwritable(op.x), self._routings.get(op.route)
                factors = Rows(constant(op.factors), width=1, stride=1 if routing else 0, batch=out.batch)
                return rowwise.scale(plan, out, factors, routing.owners if routing else None)
            case ops.Activate():
                return rowwise.activate(plan, op.activation, overwritable(op.x), op.inner, op.outer)
            case ops.Gate():
                return rowwise.gate(plan, op.activation, live[op.gates], overwritable(op.x), op.heads)
            case ops.GateRows():
                return rowwise.scale(plan, overwritable(op.x), live[op.gates], activation="sigmoid")
            case ops.RopeAngles():
                return rope.angles(plan, op)
            case ops.Rope():
                return rope.rotate(plan, overwritable(op.x), op.heads, live[op.angles], op.adjacent)
            case ops.Attention():
                queries, kv = live[op.queries], self._caches[op.cache]
                sinks = constant(op.sinks) if op.sinks else None
                attend = attention.attend if queries.batch is plan.tokens else attention.attend_from_outputs
                return attend(plan, queries, kv, op.scale, sinks, op.causal)
            case ops.CombineExperts():
                return experts.combine(plan, live[op.x], self._routings[op.route])
            case ops.CausalConv():
                return recurrent.convolve(plan, overwritable(op.x), op.weights.shape[1], op.weights.read, op.activation)
            case ops.GatedDeltaRule():
                qkv = recurrent.normalise_heads(plan, overwritable(op.qkv), 2 * op.key_heads, op.head_size, op.epsilon)
                gates = live[op.alpha], live[op.beta], constant(op.rates), constant(op.biases)
                return recurrent.delta_rule(plan, qkv, op.key_heads, *gates)
        raise NotImplementedError(f"the CPU has no lowering for {type(op).__name__}")

    def _rms_norm(self, op: ops.RmsNorm, out: Rows, accumulate: bool = False) -> Rows:
        plan, x = self._plan, self._live[op.x]
        weight = plan.weights.constant(op.weight) if op.weight else None
        return rowwise.rms_norm(plan, x, weight, op.epsilon, out, op.heads, gain=op.gain, accumulate=accumulate)

    def _input(self, op: ops.MatMul) -> linear.Input:
        require_whole_registers(op.x.width, f"the width of the tensor {op.weight.tensor.name!r}")
        return experts.inputs(self._plan, self._live[op.x], self._routings.get(op.route))

    def _products(self, products: tuple[ops.MatMul, ...]) -> None:
        """The input is quantized once, and neighbouring matrices of one tensor type are stacked into one."""
        plan, source = self._plan, self._input(products[0])
        for _, run in groupby(products, key=lambda op: (op.weight.file, op.weight.tensor.type)):
            stacked = list(run)
            matrix = plan.weights.matrix(*(op.weight for op in stacked))
            out = plan.rows(matrix.panels * plan.isa.panel, source.batch)
            source.times(matrix, out, linear.biases(plan, stacked, matrix))
            self._live |= {op: out.columns(start, op.width) for op, start in zip(stacked, matrix.starts, strict=True)}

    def _lora(self, op: ops.Lora) -> Rows:
        """Adds in place, so that a step in which no sequence uses the adapter can leave the calls out."""
        plan, out = self._plan, self._overwritable(op.base)
        with plan.only_for(op.adapter):
            low_rank, a = plan.rows(op.b.width, out.batch), plan.weights.matrix(op.a)
            if op.x:
                experts.inputs(plan, self._live[op.x], self._routings.get(op.route)).times(a, low_rank)
            else:
                linear.look_up(plan, a, plan.token_ids, low_rank)
            rowwise.scale_for_adapter(plan, low_rank, op.adapter, op.factor)
            linear.Input(plan, low_rank).times(plan.weights.matrix(op.b), out, accumulate=True)
        return out
