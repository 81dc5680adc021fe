"""The backend that runs on ingle's own kernels."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ingle.backends.limits import SMALLER_WEIGHTS, require_memory
from ingle.backends.native.runner import NativeRunner
from ingle.backends.protocol import API_VERSION, Description, Settings
from ingle.base.errors import StateError, UnsupportedModelError
from ingle.devices.cpu.attention_layout import PAGE
from ingle.devices.cpu.executor import load_kernels
from ingle.devices.cpu.jit import isa
from ingle.devices.cpu.lowering.lower import lower
from ingle.devices.cpu.lowering.plan import Plan
from ingle.devices.cpu.memory import Memory
from ingle.devices.cpu.weights import Weights
from ingle.gguf.reader import ModelFile
from ingle.models.families import build_network
from ingle.models.network import Network

__all__ = ["API_VERSION", "describe", "load"]

DEFAULT_BATCH_SIZE = 384


@contextmanager
def _lowered(file: ModelFile, settings: Settings) -> Iterator[tuple[Network, dict[str, Plan]]]:
    """The network, and a plan for each of its entry points."""
    if settings.device != "cpu" or settings.gpu_layers:
        raise UnsupportedModelError("the native backend runs only on the CPU")
    if settings.flash_attention is False:
        raise UnsupportedModelError("the native backend's attention is always tiled, so flash_attention cannot be off")
    with ExitStack() as stack:
        adapters = {name: stack.enter_context(ModelFile(path)) for name, path in settings.adapters.items()}
        net, weights = build_network(file, adapters, settings.context_length), Weights(isa.selected())
        batch_size = settings.batch_size or DEFAULT_BATCH_SIZE
        if not net.causal:  # an encoder takes a whole text in one step
            batch_size = max(batch_size, net.context)
        yield net, {name: lower(graph, weights, batch_size) for name, graph in net.graphs.items()}


def _description(net: Network, plan: Plan) -> Description:
    return Description(
        vocab_size=net.vocab_size,
        trained_context=net.trained_context,
        weight_bytes=plan.weights.region.size,
        cache_bytes_per_token=-(-plan.full_page.size // PAGE),
        instruction_set=plan.isa.name,
        generates="logits" in plan.results,
    )


def describe(file: ModelFile, settings: Settings) -> Description:
    with _lowered(file, settings) as (net, plans):
        return _description(net, plans["text"])


def load(file: ModelFile, settings: Settings) -> NativeBackend:
    with _lowered(file, settings) as (net, plans):
        return NativeBackend(net, plans, settings)


class NativeBackend:
    def __init__(self, net: Network, plans: dict[str, Plan], settings: Settings) -> None:
        self._net, self._plan, self._settings = net, plans["text"], settings
        weights = self._plan.weights
        require_memory(weights.region.size, "the weights", SMALLER_WEIGHTS)
        self._code = load_kernels(list(plans.values()), settings.threads)
        self._weights: Memory | None = weights.load(self._code, settings.threads)
        if settings.mlock:
            self._weights.blocks[weights.region].lock()

    def activate(self) -> NativeRunner:
        if self._weights is None:
            raise StateError("the backend is closed")
        about = _description(self._net, self._plan)
        return NativeRunner(self._net, self._plan, about, self._settings, self._code, self._weights)

    def close(self) -> None:
        self._weights, self._code = None, {}
