"""Which function lays out which architecture."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

from ingle.errors import UnsupportedModelError
from ingle.gguf.reader import ModelFile
from ingle.kernels.graph import Graph
from ingle.models import llama
from ingle.models.network import Network

FAMILIES: Mapping[str, Callable[[Network], None]] = MappingProxyType(
    {
        "llama": llama.llama,
        "qwen2": llama.qwen2,
        "qwen3": llama.qwen3,
    }
)


def lay_out(file: ModelFile, graph: Graph, adapters: Mapping[str, ModelFile], context: int | None) -> Network:
    """Checks the whole file against its family, reading only the header."""
    architecture = file.metadata.string("general.architecture")
    if architecture not in FAMILIES:
        raise UnsupportedModelError(f"the native backend lacks the architecture {architecture!r}")
    net = Network(file, graph, adapters, context)
    FAMILIES[architecture](net)
    for tensors in (net.tensors, *(adapter.tensors for adapter in net.adapters)):
        tensors.require_all_used()
    return net
