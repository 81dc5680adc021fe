"""The plan that most families share: each layer mixes tokens and then feeds forward, adding both to one stream."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ingle.kernels import rowwise
from ingle.kernels.graph import Rows
from ingle.models.feed_forward import gated, mixture
from ingle.models.layer import Layer, layers
from ingle.models.network import Network

# Takes the normalised stream, and gives the input of the layer's output projection.
type Mixer = Callable[[Layer, Rows], Rows]

_MIXER_OUTPUTS = ("ssm_out", "shortconv.out_proj")


@dataclass(frozen=True)
class Decoder:
    activation: str = "silu"
    feed_forward_norm: str = "ffn_norm"
    output_norm: str = "output_norm"
    post_norms: bool = False  # on each block's result, before it is added
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_cap: float = 0.0

    def __call__(self, net: Network, mixer: Mixer) -> Rows:
        """Lays out the whole network, and returns the logits."""
        x = Layer(net).embed(self.embedding_scale)
        for layer in layers(net):
            x = self.feed_forward(layer, self.mix(layer, x, mixer))
        return self.finish(net, x)

    def mix(self, layer: Layer, x: Rows, mixer: Mixer) -> Rows:
        mixed = layer.narrow(mixer(layer, layer.norm(x, "attn_norm")), "mixed")
        output = next(filter(layer.has, _MIXER_OUTPUTS), "attn_output")
        norm = "post_attention_norm" if self.post_norms else None
        return layer.project_onto(layer.narrow(x, "stream"), mixed, output, norm, self.residual_scale)

    def feed_forward(self, layer: Layer, x: Rows) -> Rows:
        normalised, norm = layer.norm(x, self.feed_forward_norm), "post_ffw_norm" if self.post_norms else None
        if layer.has("ffn_gate_inp"):
            return layer.add(x, mixture(layer, normalised, self.activation), norm, self.residual_scale)
        return layer.project_onto(x, gated(layer, normalised, self.activation), "ffn_down", norm, self.residual_scale)

    def finish(self, net: Network, x: Rows) -> Rows:
        """Sets the network's hidden states and logits, and returns the latter."""
        top = Layer(net)
        net.hidden = top.norm(x, self.output_norm)
        wanted = replace(net.hidden, batch=net.graph.logits)
        net.logits = top.project(wanted, output=net.vocab_size)[0] if top.has("output") else top.unembed(wanted)
        if self.logit_cap:
            rowwise.activate(net.graph, "tanh", net.logits, 1 / self.logit_cap, self.logit_cap)
        return net.logits
