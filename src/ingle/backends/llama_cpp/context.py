"""The generating `llama_context`: the state of its slots, and how far back each kind of layer lets a slot go."""

import ctypes
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ingle.backends.limits import require_memory
from ingle.backends.llama_cpp.batch import Batch, Span
from ingle.backends.llama_cpp.library import bindings, complaints, logger
from ingle.backends.llama_cpp.weights import Weights
from ingle.backends.protocol import CacheFull, Description, Settings
from ingle.base.errors import OutOfMemoryError

_SLOTS = 64
_RECURRENT_SLOTS = 16  # each holds a whole recurrent state, allocated at once
_MAX_OUTPUTS = 128
_BATCH_SIZE = 512
_DEFAULT_CELLS = 8192  # llama.cpp allocates its cache at once, so by default it gets this or one full context
_LEAST_CELLS = 1024


def open_context(weights: Weights, settings: Settings, description: Description, length: int, cells: int) -> Context:
    """Only an attempt tells what a GPU holds, so a size that the user left open is halved until it fits."""
    cells = min(cells, _SLOTS * length if settings.cache_bytes else max(length, _DEFAULT_CELLS))
    if settings.device == "cpu":
        require_memory(
            cells * description.cache_bytes_per_token,
            f"a cache of {cells} tokens",
            "lower cache_bytes or context_length",
        )
    while True:
        try:
            return Context(weights, settings, cells)
        except OutOfMemoryError:
            cells //= 2
            if settings.cache_bytes or cells < (settings.context_length or _LEAST_CELLS):
                raise
            logger.warning("the cache does not fit on the device; trying one of %d tokens", cells)


class Context:
    def __init__(self, weights: Weights, settings: Settings, cells: int) -> None:
        self._llama = llama = bindings()
        self._weights = weights
        model = weights.pointer
        self.recurrent: bool = llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model)
        self.slots = _RECURRENT_SLOTS if self.recurrent else _SLOTS
        self.cells = cells  # one for each token of any sequence, but shared by forks
        self.batch_size = min(settings.batch_size or _BATCH_SIZE, cells)
        self.max_outputs = min(self.batch_size, _MAX_OUTPUTS)
        self.window: int = llama.llama_model_n_swa(model)
        # llama.cpp sizes its buffers with a trial step that has a token and an output for every slot.
        capacity = max(self.batch_size, self.slots)
        self._pointer = weights.new_context(
            settings,
            n_ctx=max(cells, capacity),
            n_batch=capacity,
            n_ubatch=capacity,
            n_seq_max=self.slots,
            n_outputs_max=min(capacity, _MAX_OUTPUTS),
        )
        self._memory = llama.llama_get_memory(self._pointer)
        self._batch = Batch(capacity)
        self._adapters: Mapping[str, float] = {}

    def run(self, spans: Sequence[Span], adapters: Mapping[str, float]) -> NDArray[np.float32]:
        """[outputs, vocab_size], copied out of llama.cpp's buffer. The adapters apply to the whole pass."""
        if adapters != self._adapters:
            count = len(adapters)
            pointers = (self._llama.llama_adapter_lora_p_ctypes * count)(*map(self._weights.adapters.get, adapters))
            scales = (ctypes.c_float * count)(*adapters.values())
            self._llama.llama_set_adapters_lora(self._pointer, pointers, count, scales)
            self._adapters = adapters
        self._batch.run(self._pointer, spans)
        shape = (sum(span.outputs for span in spans), self._weights.vocab_size)
        if not shape[0]:
            return np.empty(shape, np.float32)
        return np.ctypeslib.as_array(self._llama.llama_get_logits(self._pointer), shape).copy()

    def still_holds(self, slot: int, length: int) -> bool:
        """Whether attention layers have all that the token after `length` looks at. Windowed ones reuse old cells."""
        oldest_needed = max(0, length - self.window)
        return not self.window or self._llama.llama_memory_seq_pos_min(self._memory, slot) <= oldest_needed

    def share(self, source: int, target: int, length: int) -> None:
        """Gives `target` the first `length` cells of `source`, and its present recurrent state whatever the length."""
        self._llama.llama_memory_seq_cp(self._memory, source, target, 0, length)

    def cut(self, slot: int, length: int) -> None:
        """Recurrent state is already at `length`, unless that is 0."""
        self._llama.llama_memory_seq_rm(self._memory, slot, length, -1)

    def save(self, slot: int, recurrent_only: bool) -> bytes:
        size = self._llama.llama_state_seq_get_size_ext(self._pointer, slot, int(recurrent_only))
        buffer = (ctypes.c_uint8 * size)()
        self._llama.llama_state_seq_get_data_ext(self._pointer, buffer, size, slot, int(recurrent_only))
        return bytes(buffer)

    def load(self, slot: int, state: bytes, recurrent_only: bool) -> None:
        """`state` came from `save` and is intact, so only lack of room can make this fail."""
        pointer = ctypes.cast(ctypes.c_char_p(state), ctypes.POINTER(ctypes.c_uint8))
        with complaints():
            if not self._llama.llama_state_seq_set_data_ext(
                self._pointer, pointer, len(state), slot, int(recurrent_only)
            ):
                raise CacheFull

    def close(self) -> None:
        self._llama.llama_free(self._pointer)
