"""The decoder that most families share: each layer mixes tokens, then feeds forward, and adds both to the residual."""

from collections.abc import Callable
from dataclasses import dataclass

from ingle.graph import ops
from ingle.graph.graph import Graph
from ingle.graph.ops import Op
from ingle.models.feed_forward import gated, mixture
from ingle.models.layer import Layer, layers
from ingle.models.network import Network

# Takes the normalised residual stream, and gives the input of the layer's output projection.
type Mixer = Callable[[Layer, Op], Op]

_MIXER_OUTPUTS = ("ssm_out", "shortconv.out_proj")


@dataclass(frozen=True)
class Decoder:
    activation: ops.Activation = "silu"
    feed_forward_norm: str = "ffn_norm"
    output_norm: str = "output_norm"
    post_norms: bool = False  # on each block's result, before it is added
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_cap: float = 0.0  # for soft-capping
    logit_scale: float = 1.0

    def __call__(self, net: Network, mixer: Mixer) -> None:
        x = Layer(net).embed(self.embedding_scale)
        for layer in layers(net):
            x = self.feed_forward(layer, self.mix(layer, x, mixer))
        self.finish(net, x)

    def mix(self, layer: Layer, x: Op, mixer: Mixer) -> Op:
        mixed = layer.prune(mixer(layer, layer.norm(x, "attn_norm")))
        output = next(filter(layer.has, _MIXER_OUTPUTS), "attn_output")
        norm = "post_attention_norm" if self.post_norms else None
        return layer.project_onto(layer.prune(x), mixed, output, norm, self.residual_scale)

    def feed_forward(self, layer: Layer, x: Op) -> Op:
        normalised, norm = layer.norm(x, self.feed_forward_norm), "post_ffw_norm" if self.post_norms else None
        if layer.has("ffn_gate_inp"):
            return layer.add(x, mixture(layer, normalised, self.activation), norm, self.residual_scale)
        return layer.project_onto(x, gated(layer, normalised, self.activation), "ffn_down", norm, self.residual_scale)

    def finish(self, net: Network, x: Op) -> None:
        """Adds the final norm and the language-model head, and makes the network's entry point for text."""
        top = Layer(net)
        hidden = top.norm(x, self.output_norm)
        wanted = ops.LogitRows(hidden)
        logits = top.project(wanted, output=net.vocab_size)[0] if top.has("output") else top.tied_logits(wanted)
        if self.logit_cap:
            logits = ops.Activate(logits, "tanh", 1 / self.logit_cap, self.logit_cap)
        if self.logit_scale != 1:
            logits = ops.Activate(logits, "identity", outer=self.logit_scale)
        net.graphs["text"] = Graph(hidden=hidden, logits=logits)
