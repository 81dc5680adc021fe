"""Pooled embeddings. Pooling is fixed when a context is made, so they have a context apart from generation's."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingle.backends.llama_cpp.batch import Batch, Span
from ingle.backends.llama_cpp.library import bindings
from ingle.backends.llama_cpp.weights import Weights
from ingle.backends.protocol import Settings
from ingle.base.errors import UnsupportedModelError

_TEXTS_PER_PASS = 16
_SIZE_STEP = 512  # tokens


class Embedder:
    """llama.cpp pools within one pass, so the context grows until a pass holds the longest text so far."""

    def __init__(self, weights: Weights, settings: Settings) -> None:
        self._llama, self._weights, self._settings = bindings(), weights, settings
        self._context: Any = None
        self._batch = Batch(0)

    def embed(self, texts: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        llama = self._llama
        rows = np.empty((len(texts), llama.llama_model_n_embd_out(self._weights.pointer)), np.float32)
        self._reserve(max(map(len, texts), default=0))
        for group in self._groups(texts):
            llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
            spans = [Span(slot, 0, texts[index], len(texts[index])) for slot, index in enumerate(group)]
            self._batch.run(self._context, spans)
            for slot, index in enumerate(group):
                rows[index] = np.ctypeslib.as_array(llama.llama_get_embeddings_seq(self._context, slot), rows.shape[1:])
        return rows

    def close(self) -> None:
        if self._context:
            self._llama.llama_free(self._context)
        self._context, self._batch = None, Batch(0)

    def _reserve(self, tokens: int) -> None:
        if tokens > self._batch.capacity:
            pooling = self._weights.probe().pooling
            if pooling == self._llama.LLAMA_POOLING_TYPE_RANK:
                raise UnsupportedModelError("this model ranks texts and gives no embeddings")
            self.close()
            size = -(-tokens // _SIZE_STEP) * _SIZE_STEP
            self._context = self._weights.new_context(
                self._settings,
                n_ctx=size,
                n_batch=size,
                n_ubatch=size,
                n_seq_max=_TEXTS_PER_PASS,
                embeddings=True,
                pooling_type=pooling,
            )
            self._batch = Batch(size)

    def _groups(self, texts: Sequence[Sequence[int]]) -> Iterator[range]:
        first = tokens = 0
        for index, text in enumerate(texts):
            if index - first == _TEXTS_PER_PASS or tokens + len(text) > self._batch.capacity:
                yield range(first, index)
                first, tokens = index, 0
            tokens += len(text)
        if tokens:
            yield range(first, len(texts))
