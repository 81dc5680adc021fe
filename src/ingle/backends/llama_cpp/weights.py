"""A `llama_model`: opening it in the ways that the backend needs, and the contexts made from it."""

import ctypes
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ingle.backends.llama_cpp.library import bindings, complaints
from ingle.backends.protocol import Settings
from ingle.base.errors import Error, ModelFileError, OutOfMemoryError, UnsupportedModelError


class Nature(NamedTuple):
    generates: bool
    pooling: int


class Weights:
    """`fields` are those of `llama_model_params`. With no `n_gpu_layers`, no GPU is touched."""

    def __init__(self, path: Path, adapters: Mapping[str, Path], **fields: object) -> None:
        self._llama = llama = bindings()
        self.offloaded = bool(fields.get("n_gpu_layers"))
        parameters = _updated(llama.llama_model_default_params(), {"n_gpu_layers": 0, **fields})
        no_devices = (ctypes.c_void_p * 1)()
        if not self.offloaded:
            parameters.devices = ctypes.addressof(no_devices)
        with complaints() as reasons:
            self.pointer = llama.llama_model_load_from_file(os.fsencode(path), parameters)
        if not self.pointer:
            raise _failure(f"llama.cpp cannot load {path}", reasons)
        self._free = weakref.finalize(self, llama.llama_model_free, self.pointer)  # frees the adapters too
        self._free.atexit = False  # a thread may still be computing when the interpreter exits
        try:
            if refusals := [reason for reason in reasons if "failed to mlock" in reason]:
                raise OutOfMemoryError(
                    f"mlock cannot keep the weights in memory: {refusals[0]}; raise `ulimit -l`, or leave mlock off"
                )
            self.adapters = {name: self._load_adapter(file) for name, file in adapters.items()}
        except BaseException:
            self.close()
            raise
        self.vocabulary = llama.llama_model_get_vocab(self.pointer)
        self.vocab_size: int = llama.llama_vocab_n_tokens(self.vocabulary)

    def new_context(self, settings: Settings, **fields: object) -> Any:
        """A `llama_context` whose sequences share one pool of cells. The caller frees it."""
        common = {
            "n_threads": settings.threads,
            "n_threads_batch": settings.threads,
            "flash_attn_type": -1 if settings.flash_attention is None else int(settings.flash_attention),
            "kv_unified": True,
            "swa_full": True,
            "offload_kqv": self.offloaded,
            "op_offload": self.offloaded,
        }
        parameters = _updated(self._llama.llama_context_default_params(), common | fields)
        with complaints() as reasons:
            context = self._llama.llama_init_from_model(self.pointer, parameters)
        if not context:
            raise _failure(f"llama.cpp cannot make a context of {parameters.n_ctx} tokens", reasons)
        return context

    def probe(self) -> Nature:
        """Many architectures fix these in code and not in the file, and only a context reveals them."""
        llama = self._llama
        context = self.new_context(Settings(threads=1), n_ctx=1, n_batch=1, n_ubatch=1)
        generates = bool(llama.llama_get_memory(context) and llama.llama_get_causal_attn(context))
        usual = llama.LLAMA_POOLING_TYPE_LAST if generates else llama.LLAMA_POOLING_TYPE_MEAN
        nature = Nature(generates, llama.llama_pooling_type(context) or usual)
        llama.llama_free(context)
        return nature

    def close(self) -> None:
        self._free()

    def _load_adapter(self, path: Path) -> Any:
        with complaints() as reasons:
            adapter = self._llama.llama_adapter_lora_init(self.pointer, os.fsencode(path))
        if not adapter:
            raise ModelFileError(f"{path} is not a LoRA adapter for this model: {'; '.join(reasons)}")
        return adapter


def _updated(structure: Any, fields: Mapping[str, object]) -> Any:
    for name, value in fields.items():
        setattr(structure, name, value)
    return structure


def _failure(what: str, reasons: list[str]) -> Error:
    """llama.cpp has no error codes, so its words decide the type."""
    message = f"{what}: {'; '.join(reasons)}"
    words = " ".join(reasons)
    if "alloc" in words:
        return OutOfMemoryError(f"{message}; lower context_length, cache_bytes, batch_size or gpu_layers")
    if any(sign in words for sign in ("unknown", "unsupported", "not supported", "invalid ggml type", "requires")):
        return UnsupportedModelError(message)
    return ModelFileError(message)
