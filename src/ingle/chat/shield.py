"""Keeping special-token text in a conversation from becoming special tokens.

A template may trim, quote or move what it is given, so untrusted text cannot be traced by position. Instead a random
run of digits, which no filter changes, is put after the first character of each special token's text. It is taken out
of the rendered prompt again, and the character before it is marked untrusted.
"""

import os
import re
from collections.abc import Collection, Iterator


class Shield:
    def __init__(self, special_tokens: Collection[str]) -> None:
        # Some vocabularies hold runs of whitespace as added tokens. Those are ordinary text to the model.
        self._tokens = {text for text in special_tokens if text.strip()}
        self._prefixes = {text[:end] for text in self._tokens for end in range(1, len(text) + 1)}
        starts = {text[:2] for text in self._tokens}
        self._start = re.compile("|".join(map(re.escape, sorted(starts))) or "(?!)")
        self._tag = f"{int.from_bytes(os.urandom(12)):030d}"

    def protect(self, text: str) -> str:
        pieces = []
        done = place = 0
        while candidate := self._start.search(text, place):
            place = candidate.start() + 1
            if self._is_token(text, candidate.start()):
                pieces.append(text[done:place])
                done = place
        return self._tag.join([*pieces, text[done:]])

    def parts(self, prompt: str) -> Iterator[tuple[str, bool]]:
        """The prompt as (text, trusted) pairs."""
        *tagged, last = prompt.split(self._tag)
        for piece in tagged:
            yield piece[:-1], True
            yield piece[-1:], False
        yield last, True

    def _is_token(self, text: str, start: int) -> bool:
        """Also true for the first part of one at the end of the text, which the template's next words may complete."""
        for end in range(start + 1, len(text) + 1):
            if text[start:end] in self._tokens:
                return True
            if text[start:end] not in self._prefixes:
                return False
        return not text[start].isalnum()
