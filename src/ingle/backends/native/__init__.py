"""The backend that runs on ingle's own kernels."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ingle.backends.limits import SMALLER_WEIGHTS, require_memory
from ingle.backends.native.runner import NativeRunner
from ingle.backends.protocol import API_VERSION, Description, Settings
from ingle.errors import StateError, UnsupportedModelError
from ingle.gguf.reader import ModelFile
from ingle.jit import isa, library
from ingle.jit.memory import Memory
from ingle.jit.pool import SERVE
from ingle.kernels.graph import Graph
from ingle.kernels.tables import PAGE
from ingle.kernels.weights import PACK
from ingle.models.families import lay_out
from ingle.models.network import Network

__all__ = ["API_VERSION", "describe", "load"]

DEFAULT_BATCH_SIZE = 384


@contextmanager
def _network(file: ModelFile, settings: Settings) -> Iterator[Network]:
    if settings.device != "cpu" or settings.gpu_layers:
        raise UnsupportedModelError("the native backend runs only on the CPU")
    if settings.flash_attention is False:
        raise UnsupportedModelError("the native backend's attention is always tiled, so flash_attention cannot be off")
    with ExitStack() as stack:
        adapters = {name: stack.enter_context(ModelFile(path)) for name, path in settings.adapters.items()}
        graph = Graph(isa.selected(), settings.batch_size or DEFAULT_BATCH_SIZE)
        yield lay_out(file, graph, adapters, settings.context_length)


def _description(net: Network) -> Description:
    graph = net.graph
    return Description(
        vocab_size=net.vocab_size,
        trained_context=net.trained_context,
        weight_bytes=graph.weights.region.size,
        cache_bytes_per_token=-(-graph.full_page.size // PAGE),
        instruction_set=graph.isa.name,
        generates=net.logits is not None,
    )


def describe(file: ModelFile, settings: Settings) -> Description:
    with _network(file, settings) as net:
        return _description(net)


def load(file: ModelFile, settings: Settings) -> NativeBackend:
    with _network(file, settings) as net:
        return NativeBackend(net, settings)


class NativeBackend:
    def __init__(self, net: Network, settings: Settings) -> None:
        graph = net.graph
        require_memory(graph.weights.region.size, "the weights", SMALLER_WEIGHTS)
        self._net, self._settings = net, settings
        kernels = [SERVE, PACK, *(operation.kernel for operation in graph.operations)]
        self._code = library.load(kernels, graph.isa, settings.threads)
        self._weights: Memory | None = graph.weights.load(self._code, settings.threads)
        if settings.mlock:
            self._weights.blocks[graph.weights.region].lock()

    def activate(self) -> NativeRunner:
        if self._weights is None:
            raise StateError("the backend is closed")
        return NativeRunner(self._net, _description(self._net), self._settings, self._code, self._weights)

    def close(self) -> None:
        self._weights, self._code = None, {}
