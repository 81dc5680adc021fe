"""Turns generated tokens into text as they come."""

import codecs

from ingle.text.tokenizer import Tokenizer


class TextDecoder:
    """Holds back the bytes of an unfinished character. The pieces join to the decoding of all the bytes at once."""

    def __init__(self, tokenizer: Tokenizer, keep_control: bool = False) -> None:
        self._tokenizer = tokenizer
        self._hidden = frozenset() if keep_control else tokenizer.control_ids
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token_id: int) -> str:
        return "" if token_id in self._hidden else self._utf8.decode(self._tokenizer.token_bytes(token_id))

    def finish(self) -> str:
        """One U+FFFD if the tokens ended inside a character."""
        return self._utf8.decode(b"", final=True)
