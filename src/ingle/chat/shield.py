"""Keeping special-token text in a conversation from becoming special tokens.

A template may trim, quote or move what it is given, so untrusted text cannot be traced by position. Instead a random
run of digits, which no filter changes, is put after each character at which a special token could start. It is taken
out of the rendered prompt again, and the character before it is marked untrusted.
"""

import os
import re
from collections.abc import Collection, Iterator


class Shield:
    def __init__(self, special_tokens: Collection[str]) -> None:
        # Some vocabularies hold runs of whitespace as added tokens. Those are ordinary text to the model.
        tokens = [text for text in special_tokens if text.strip()]
        # The start of a marker is enough, since a template may complete one by joining texts or cutting words out.
        markers = {text[:2] for text in tokens if not text[0].isalnum() and not text[0].isspace()}
        words = {text for text in tokens if text[:2] not in markers}
        starts = {f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in markers | words}
        starts |= {rf"{re.escape(text[0])}(?=\s*+\Z)" for text in markers}
        self._start = re.compile("|".join(sorted(starts)) or "(?!)")
        self._tag = f"{int.from_bytes(os.urandom(12)):030d}"

    def protect(self, text: str) -> str:
        return self._start.sub(self._tagged, text)

    def parts(self, prompt: str) -> Iterator[tuple[str, bool]]:
        """The prompt as (text, trusted) pairs."""
        *tagged, last = prompt.split(self._tag)
        for piece in tagged:
            yield piece[:-1], True
            yield piece[-1:], False
        yield last, True

    def _tagged(self, start: re.Match[str]) -> str:
        return start[0] + self._tag
