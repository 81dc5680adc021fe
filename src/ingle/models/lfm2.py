"""LFM2: short gated convolutions, with attention in the layers that have heads of keys."""

from ingle.graph import ops
from ingle.graph.ops import Op
from ingle.models.attention import Attention, window_size
from ingle.models.decoder import Decoder
from ingle.models.layer import Layer
from ingle.models.network import Network
from ingle.models.rope import Rope


def lfm2(net: Network) -> None:
    attention = Attention(Rope(net), normalise_heads=True, window=window_size(net))

    def mix(layer: Layer, x: Op) -> Op:
        attends = net.size("attention.head_count_kv", least=0, item=layer.index)
        return attention(layer, x) if attends else _convolution(layer, x)

    Decoder(output_norm="token_embd_norm")(net, mix)


def _convolution(layer: Layer, x: Op) -> Op:
    taps = layer.net.size("shortconv.l_cache", least=2)
    (joined,) = layer.project(x, **{"shortconv.in_proj": 3 * x.width})
    before, after, values = ops.split(joined, x.width, x.width, x.width)
    weights = layer.constant("shortconv.conv", x.width, taps)
    convolved = ops.CausalConv(ops.Gate(values, before, "identity"), weights, "identity")
    return ops.Gate(convolved, after, "identity")
