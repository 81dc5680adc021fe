"""Which function builds which architecture."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

from ingle.base.errors import UnsupportedModelError
from ingle.gguf.reader import ModelFile
from ingle.models import bert, gemma, lfm2, llama, qwen35
from ingle.models.network import Network

FAMILIES: Mapping[str, Callable[[Network], None]] = MappingProxyType(
    {
        "bert": bert.bert,
        "gemma3": gemma.gemma3,
        "gemma4": gemma.gemma4,
        "glm4": llama.glm4,
        "gpt-oss": llama.gpt_oss,
        "granite": llama.granite,
        "lfm2": lfm2.lfm2,
        "llama": llama.llama,
        "mistral3": llama.mistral3,
        "phi3": llama.qwen2,
        "qwen2": llama.qwen2,
        "qwen3": llama.qwen3,
        "qwen3moe": llama.qwen3,
        "qwen35": qwen35.qwen35,
        "qwen35moe": qwen35.qwen35,
        "smollm3": llama.smollm3,
    }
)
ENCODERS = frozenset({"bert"})
MAX_ENCODER_CONTEXT = 2**16


def build_network(file: ModelFile, adapters: Mapping[str, ModelFile], context: int | None) -> Network:
    """Checks the whole file against its family, reading only the header."""
    architecture = file.metadata.string("general.architecture")
    if architecture not in FAMILIES:
        raise UnsupportedModelError(f"the native backend lacks the architecture {architecture!r}")
    net = Network(file, adapters, context)
    if architecture in ENCODERS:
        net.size("context_length", limit=MAX_ENCODER_CONTEXT)  # a whole text must fit in one step
        net.causal = False
    net.require("attention.causal", net.causal)
    FAMILIES[architecture](net)
    for tensors in (net.tensors, *(adapter.tensors for adapter in net.adapters)):
        tensors.require_all_used()
    return net
