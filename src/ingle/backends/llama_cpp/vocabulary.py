"""llama.cpp's tokenizer, for the ordinary text of a vocabulary that ours does not know."""

import ctypes
import re
from collections.abc import Callable
from itertools import pairwise

from ingle.backends.llama_cpp.library import bindings
from ingle.backends.llama_cpp.weights import Weights
from ingle.base.errors import InvalidRequestError, UnsupportedModelError
from ingle.gguf.reader import ModelFile

_MAX_BYTES = 1 << 28  # llama.cpp counts in 32 bits


def plain_encoder(file: ModelFile) -> Callable[[str], list[int]]:
    return _PlainEncoder(file)


class _PlainEncoder:
    """Holds no weights, so it outlives every state of the model. Any threads may call it at once."""

    def __init__(self, file: ModelFile) -> None:
        self._llama = llama = bindings()
        self._model = Weights(file.path, {}, vocab_only=True)
        vocabulary = self._model.vocabulary
        if llama.llama_vocab_type(vocabulary) == llama.LLAMA_VOCAB_TYPE_NONE:
            raise UnsupportedModelError(f"{file.path} has no vocabulary")
        markers = [
            llama.llama_vocab_get_text(vocabulary, token).decode(errors="replace")
            for token in range(self._model.vocab_size)
            if llama.llama_vocab_get_attr(vocabulary, token) & llama.LLAMA_TOKEN_ATTR_USER_DEFINED
        ]
        patterns = [re.escape(marker) for marker in markers if marker.strip()]
        self._marker_start = re.compile(f"(?={'|'.join(patterns)})" if patterns else "(?!)")

    def __call__(self, text: str) -> list[int]:
        # llama.cpp always recognises user-defined tokens such as <tool_call>. A cut inside each keeps it text.
        cuts = [0, *(match.start() + 1 for match in self._marker_start.finditer(text)), len(text)]
        return [token for start, end in pairwise(cuts) for token in self._tokenize(text[start:end].encode())]

    def _tokenize(self, text: bytes) -> list[int]:
        if len(text) > _MAX_BYTES:
            raise InvalidRequestError(f"the text has {len(text)} bytes, and the limit is {_MAX_BYTES}")
        room = len(text) + 1
        while True:
            tokens = (ctypes.c_int32 * room)()
            count = self._llama.llama_tokenize(self._model.vocabulary, text, len(text), tokens, room, False, False)
            if count >= 0:
                return tokens[:count]
            room = -count  # normalisation can make more tokens than there were bytes
