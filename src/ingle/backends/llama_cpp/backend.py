"""What llama.cpp makes of a file, and the warm model."""

import ctypes
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingle.backends.fingerprints import state_fingerprint
from ingle.backends.llama_cpp.library import BINDINGS_VERSION, bindings
from ingle.backends.llama_cpp.runner import LlamaRunner
from ingle.backends.llama_cpp.trial import require_survivable
from ingle.backends.llama_cpp.weights import Weights
from ingle.backends.protocol import Description, Settings
from ingle.base.errors import InvalidRequestError, ModelFileError, UnsupportedModelError
from ingle.gguf.metadata import Metadata
from ingle.gguf.reader import ModelFile

_GPU_DEVICE_TYPES = (1, 2)  # of enum ggml_backend_dev_type: discrete and integrated


def describe(file: ModelFile, settings: Settings) -> Description:
    _check_settings(file, settings)
    require_survivable([file], "outline", settings.threads)
    with closing(Weights(file.path, {}, no_alloc=True, load_mode=bindings().LLAMA_LOAD_MODE_NONE)) as outline:
        return _description(outline, file.metadata)


def load(file: ModelFile, settings: Settings) -> LlamaBackend:
    _check_settings(file, settings)
    return LlamaBackend(file, settings)


class LlamaBackend:
    """Holds the weights in host memory. For a GPU that is a mapping of the file, which each activation uploads."""

    def __init__(self, file: ModelFile, settings: Settings) -> None:
        llama = bindings()
        self._path, self._settings = file.path, settings
        self._files = [file, *(_checked(path) for _, path in sorted(settings.adapters.items()))]
        require_survivable(self._files, "run", settings.threads)
        self._long_rope = "rope_factors_long.weight" in file.tensors
        if settings.device == "cpu":
            # Read and not mapped, so that a file that later shrinks cannot crash the process.
            mode = llama.LLAMA_LOAD_MODE_MLOCK if settings.mlock else llama.LLAMA_LOAD_MODE_NONE
            self._host = Weights(file.path, settings.adapters, load_mode=mode)
        else:
            mode = llama.LLAMA_LOAD_MODE_MMAP_MLOCK if settings.mlock else llama.LLAMA_LOAD_MODE_MMAP
            self._host = Weights(file.path, {}, load_mode=mode, use_extra_bufts=False)
        self._description = _description(self._host, file.metadata)

    def activate(self) -> LlamaRunner:
        settings = self._settings
        with ExitStack() as owned:
            weights = self._host if settings.device == "cpu" else owned.enter_context(closing(self._upload()))
            return LlamaRunner(weights, settings, self._description, self._fingerprint, owned)

    def close(self) -> None:
        self._host.close()

    def _upload(self) -> Weights:
        if any(_checked(file.path).fingerprint != file.fingerprint for file in self._files):
            raise ModelFileError(f"{self._path} or an adapter changed while the model was warm: unload it first")
        layers = self._settings.gpu_layers
        return Weights(self._path, self._settings.adapters, n_gpu_layers=-1 if layers is None else layers)

    def _fingerprint(self, cells: int) -> str:
        settings = self._settings
        layout = BINDINGS_VERSION, sorted(settings.adapters), settings.device, settings.flash_attention
        # The size of the cache decides between LongRoPE's two sets of factors.
        return state_fingerprint(self._files, "llama.cpp", layout, self._long_rope and cells)


def _checked(path: Path) -> ModelFile:
    """Passes a header through our own checks before llama.cpp reads it. The result is closed."""
    with ModelFile(path) as file:
        return file


def _check_settings(file: ModelFile, settings: Settings) -> None:
    positions = file.tensors.get("position_embd.weight")  # llama.cpp would read past the end of this table
    if positions and (settings.context_length or 0) > positions.shape[0]:
        raise InvalidRequestError(
            f"context_length is {settings.context_length}, and this model has only {positions.shape[0]} positions"
        )
    if settings.device == "gpu" and not _has_gpu():
        raise UnsupportedModelError(
            "the installed llama.cpp finds no GPU that it can use. To build it for one, run "
            'CMAKE_ARGS="-DGGML_CUDA=on" pip install --force-reinstall --no-cache-dir '
            f"llama-cpp-python=={BINDINGS_VERSION} (or with -DGGML_METAL, -DGGML_HIP or -DGGML_VULKAN)"
        )


def _has_gpu() -> bool:
    llama = bindings()
    if not llama.llama_supports_rpc():
        return bool(llama.llama_supports_gpu_offload())
    # A build with remote devices claims to offload even when it has no device, so ask ggml itself.
    find = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("ggml_backend_dev_by_type", llama.llama_cpp._lib))
    return any(map(find, _GPU_DEVICE_TYPES))


def _description(weights: Weights, metadata: Metadata) -> Description:
    llama, model, architecture = bindings(), weights.pointer, metadata.string("general.architecture")
    encodes, decodes = llama.llama_model_has_encoder(model), llama.llama_model_has_decoder(model)
    if llama.llama_model_is_diffusion(model) or (encodes and decodes):
        raise UnsupportedModelError(f"{architecture!r} is an encoder-decoder or diffusion architecture")
    return Description(
        vocab_size=weights.vocab_size,
        trained_context=llama.llama_model_n_ctx_train(model),
        weight_bytes=llama.llama_model_size(model),
        cache_bytes_per_token=_cache_bytes_per_token(metadata, architecture),
        instruction_set=None,
        generates=weights.probe().generates,
    )


def _cache_bytes_per_token(metadata: Metadata, architecture: str) -> int:
    """16-bit keys and values for each KV head in the header: an upper bound where layers share or skip them."""

    def per_layer(name: str, default: NDArray[Any]) -> NDArray[Any]:
        value = metadata.get(f"{architecture}.attention.{name}")
        return default if value is None else np.resize(value, len(default))

    heads = per_layer("head_count", np.zeros(metadata.integer(f"{architecture}.block_count"), np.int64))
    head_width = metadata.integer(f"{architecture}.embedding_length") // max(1, heads.max(initial=0))
    widths = (per_layer(name, np.full(len(heads), head_width)) for name in ("key_length", "value_length"))
    return 2 * int((per_layer("head_count_kv", heads).astype(np.int64) * sum(widths)).sum())
