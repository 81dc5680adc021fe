"""A place in text that is still arriving.

Reading methods are generators that pause until the text decides their result. So a parser built on them reads like one
for a whole string, and where the text was split cannot change what it finds.
"""

import io
import re
from collections.abc import Callable, Collection, Generator, Sequence

type Reading[T] = Generator[None, None, T]

_WINDOW = 256
_SPACE = re.compile(r"\s*")


class MismatchError(Exception):
    """The text at the cursor is not what was being read."""


class Markers:
    """Strings to look for."""

    def __init__(self, *markers: str) -> None:
        self.longest_first = sorted(set(markers), key=len, reverse=True)
        self.first_character = re.compile("|".join({re.escape(marker[0]) for marker in markers}) or "(?!)")


class Cursor:
    def __init__(self) -> None:
        self.place = 0
        self.closed = False
        self.truncated = False  # whether something other than the model ended the text; set before it is closed
        self._text = io.StringIO(newline="")  # appends and slices in time that does not grow with the text
        self._length = 0

    def append(self, text: str) -> None:
        self._text.seek(self._length)
        self._length += self._text.write(text)

    def since(self, start: int) -> str:
        self._text.seek(start)
        return self._text.read(self.place - start)

    def _ahead(self, count: int) -> str:
        self._text.seek(self.place)
        return self._text.read(count)

    def at_end(self) -> Reading[bool]:
        while self.place == self._length and not self.closed:
            yield
        return self.place == self._length

    def peek(self, longest_first: Collection[str]) -> Reading[str | None]:
        """The first of the strings that comes next."""
        for option in longest_first:
            while (ahead := self._ahead(len(option))) != option and option.startswith(ahead) and not self.closed:
                yield
            if ahead == option:
                return option
        return None

    def take(self, *longest_first: str) -> Reading[str | None]:
        """Moves past the first of the strings that comes next."""
        found = yield from self.peek(longest_first)
        self.place += len(found or "")
        return found

    def take_atoms(self, atoms: Sequence[str], or_end: bool = False) -> Reading[bool]:
        """Moves past all of the atoms, with any white space before each, or stays. `or_end`: the text may end first."""
        start = self.place
        for atom in atoms:
            yield from self.skip_space()
            if not ((yield from self.take(atom)) or (or_end and self.take_unfinished(atom))):
                self.place = start
                return False
        return True

    def peek_atoms(self, atoms: Sequence[str], or_end: bool = False) -> Reading[bool]:
        start = self.place
        found = yield from self.take_atoms(atoms, or_end)
        self.place = start
        return found

    def take_unfinished(self, expected: str) -> bool:
        """After `take` has failed: moves to the end, if the rest is nothing or the first part of `expected`."""
        unfinished = expected.startswith(self._ahead(len(expected)))
        if unfinished:
            self.place = self._length
        return unfinished

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """Moves past a run, given as a character class and a star."""
        start = self.place
        while not (yield from self.at_end()):
            window = self._ahead(_WINDOW)
            run = characters.match(window)
            length = run.end() if run else 0
            self.place += length
            if length < len(window):
                break
        return self.since(start)

    def skip_space(self) -> Reading[str]:
        return self.span(_SPACE)

    def seek(self, markers: Markers, passed: Callable[[str], None] = lambda _: None) -> Reading[str | None]:
        """Moves up to the next marker, or to the end, handing over the text on the way as soon as it is safe to."""
        while not (yield from self.at_end()):
            window = self._ahead(_WINDOW)
            candidate = markers.first_character.search(window)
            clear = window[: candidate.start()] if candidate else window
            self.place += len(clear)
            passed(clear)
            if candidate:
                if found := (yield from self.peek(markers.longest_first)):
                    return found
                self.place += 1
                passed(candidate[0])
        return None
