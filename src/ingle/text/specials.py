"""Finds special tokens in text."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping

type Permit = Callable[[int, int, int], bool]  # start, end, token id


class SpecialFinder:
    """A vocabulary may have thousands of special tokens, too many to compile into one pattern at start-up.

    A small pattern finds the places where one could start, and a look-up for each possible length settles it.
    """

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        lengths: dict[str, set[int]] = {}
        for text in tokens:
            lengths.setdefault(text[0], set()).add(len(text))
        self._lengths = {first: sorted(sizes, reverse=True) for first, sizes in lengths.items()}
        whole = _any_of(text for text in tokens if len(text) == 1)
        second = _any_of(text[1] for text in tokens if len(text) > 1)
        self._next_candidate = re.compile(f"{_any_of(lengths)}(?:(?={second})|(?<={whole}))").search

    def find(self, text: str, permit: Permit) -> Iterator[tuple[int, int, int]]:
        """Start, end and id of each permitted token: leftmost first, then longest."""
        position = 0
        while candidate := self._next_candidate(text, position):
            start = candidate.start()
            position = start + 1
            for length in self._lengths[text[start]]:
                end = start + length
                token = self._tokens.get(text[start:end]) if end <= len(text) else None
                if token is not None and permit(start, end, token):
                    yield start, end, token
                    position = end
                    break


def _any_of(characters: Iterable[str]) -> str:
    members = re.escape("".join(sorted(set(characters))))
    return f"[{members}]" if members else r"[^\s\S]"
