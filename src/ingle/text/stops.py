"""Ends a stream of text at the first stop string, without ever letting part of one through."""

from collections.abc import Iterable

from ingle.base.errors import InvalidRequestError


class StopScanner:
    """The stop that is complete first wins, and the longest of those that end together.

    So the result does not depend on how the text is cut into pieces.
    """

    def __init__(self, stops: Iterable[str], include_stop: bool = False) -> None:
        self._stops = tuple(stops)
        if "" in self._stops:
            raise InvalidRequestError("a stop string must not be empty")
        self._include_stop = include_stop
        self._held = ""  # the longest end of the text so far that some stop starts with
        self.matched: str | None = None

    def push(self, text: str) -> str:
        """The text that is now certain to come before any stop. Empty for ever once one has matched."""
        if self.matched is not None:
            return ""
        text = self._held + text
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.matched, self._held = text[start:end], ""
            return text[: end if self._include_stop else start]
        certain = min((_first_possible_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """The text held back for a stop that never came."""
        held, self._held = self._held, ""
        return held


def _first_possible_start(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
