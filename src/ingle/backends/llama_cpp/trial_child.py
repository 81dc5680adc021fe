"""The process of a trial. Its arguments are the depth, the threads, the model and its adapters."""

import sys
from pathlib import Path

from ingle.backends.llama_cpp.batch import Span
from ingle.backends.llama_cpp.context import Context
from ingle.backends.llama_cpp.embedder import Embedder
from ingle.backends.llama_cpp.library import bindings
from ingle.backends.llama_cpp.trial import REFUSED
from ingle.backends.llama_cpp.weights import Weights
from ingle.backends.protocol import Settings
from ingle.base.errors import Error

_TOKENS = [0, 1]


def _attempt(depth: str, threads: str, model: str, *adapter_paths: str) -> None:
    llama, settings = bindings(), Settings(threads=int(threads))
    if depth == "outline":
        Weights(Path(model), {}, no_alloc=True, load_mode=llama.LLAMA_LOAD_MODE_NONE).probe()
        return
    adapters = {path: Path(path) for path in adapter_paths}
    weights = Weights(Path(model), adapters, load_mode=llama.LLAMA_LOAD_MODE_MMAP, use_extra_bufts=False)
    if weights.probe().generates:
        Context(weights, settings, len(_TOKENS)).run([Span(0, 0, _TOKENS, 1)], dict.fromkeys(adapters, 1.0))
    else:
        Embedder(weights, settings).embed([_TOKENS])


if __name__ == "__main__":
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        _attempt(*sys.argv[1:])
    except Error:
        sys.exit(REFUSED)
