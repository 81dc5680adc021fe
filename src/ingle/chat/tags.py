"""Reading arguments that are written between tags, where only the tool's schema tells a value's type."""

import html
import re
from collections.abc import Sequence
from typing import Any

from ingle.chat.cursor import Cursor, Markers, MismatchError, Reading
from ingle.chat.data import MAX_NESTING, Json
from ingle.chat.dialects import Dialect, Tags, atoms
from ingle.chat.literals import read_loose
from ingle.chat.schemas import branches, has_type, listed_values, part_of

_KEY = re.compile(r'[^<>"\n]*')


class TagReader:
    """Reads one call's arguments, and leaves the cursor before the call's closers."""

    def __init__(self, cursor: Cursor, dialect: Dialect, schema: Json) -> None:
        assert dialect.tags
        self.repair: str | None = None
        self._cursor, self._dialect, self._root = cursor, dialect, schema
        self._tags: Tags = dialect.tags
        self._options = list(branches(schema, schema))

    def read(self) -> Reading[Json]:
        if self._tags.nests:
            return dict((yield from self._elements(self._options, 0)))
        arguments: Json = {}
        while (yield from self._next_argument(arguments)):
            key, kind = yield from self._head()
            text = yield from self._value(could_be_last=not self._lacks([*arguments, key]))
            arguments[key] = self._typed(text, kind, list(branches(part_of(self._options, key), self._root)))
        return arguments

    def _next_argument(self, arguments: Json) -> Reading[bool]:
        """Moves past the next argument's opener.

        A grammar learns that a string has ended only from the marker after it, which it then cannot take back. So it
        may leave a call's closers before a required argument, or an opener after the last one.
        """
        cursor, opener, closers = self._cursor, self._tags.opener, self._dialect.closers
        if not (yield from cursor.take_atoms(opener)):
            if not (self._lacks(list(arguments)) and (yield from cursor.take_atoms([*closers, *opener]))):
                return False
            self.repair = "stray_marker"
        if (yield from cursor.peek_atoms(closers)):
            self.repair = "stray_marker"
            return False
        return True

    def _lacks(self, keys: Sequence[str]) -> bool:
        required = (option.get("required") for option in self._options)
        return all(isinstance(some, list) and any(key not in keys for key in some) for some in required)

    def _head(self) -> Reading[tuple[str, str | None]]:
        """The key and, where the dialect writes one, the type."""
        holes = {}
        for hole, literal in self._tags.head:
            holes[hole] = (yield from self._cursor.span(_KEY)).strip()
            if not (yield from self._cursor.take_atoms(literal)):
                raise MismatchError
        return holes["key"], holes.get("type")

    def _value(self, could_be_last: bool) -> Reading[str]:
        """A closer ends the value only if what follows fits, so a value may contain one."""
        cursor, tags, closers = self._cursor, self._tags, self._dialect.closers
        yield from cursor.take(tags.lead_pad)
        wrapped = tags.cdata and (yield from cursor.take(tags.cdata[0]))
        markers = Markers(tags.cdata[1]) if wrapped else Markers(tags.closer()[0], closers[0])
        start = cursor.place
        while marker := (yield from cursor.seek(markers)):
            end = cursor.place
            cursor.place = after = end + (len(marker) if wrapped else 0)
            pad = tags.end_pad
            ends = (yield from cursor.take_atoms(tags.closer())) and (
                (yield from cursor.peek_atoms(tags.opener)) or (yield from cursor.peek_atoms(closers, or_end=True))
            )
            if not ends:
                cursor.place = after
                if ends := could_be_last and (yield from self._call_ends_unclosed()):
                    self.repair, pad = "missing_closer", pad or tags.gap
            if ends:
                return cursor.since(start)[: end - start].removesuffix("" if wrapped else pad)
            cursor.place = end + 1
        raise MismatchError

    def _call_ends_unclosed(self) -> Reading[bool]:
        """Whether the call's closers come next, and after them another call or the end of the turn."""
        cursor, dialect = self._cursor, self._dialect
        start, ends = cursor.place, False
        if (yield from cursor.take_atoms(dialect.closers)):
            ends = dialect.next_call_ends_value and (yield from cursor.peek_atoms(dialect.next_lead))
            if not ends:
                yield from cursor.take_atoms(atoms(dialect.close))
                yield from cursor.skip_space()
                ends = (yield from cursor.at_end()) and not cursor.truncated
        cursor.place = start
        return ends

    def _elements(self, options: list[Json], depth: int) -> Reading[list[tuple[str, Any]]]:
        """Arguments that are closed by their own keys, and whose arrays and objects are made of more of them."""
        found: list[tuple[str, Any]] = []
        while (yield from self._at_element()):
            yield from self._cursor.take_atoms(self._tags.opener)
            key, _ = yield from self._head()
            is_item = depth and key == self._tags.item and _admits(options, "array")
            part = list(branches(part_of(options, len(found) if is_item else key), self._root))
            found.append((key, (yield from self._element(key, part, depth + 1))))
        return found

    def _at_element(self) -> Reading[bool]:
        cursor, tags = self._cursor, self._tags
        if (yield from cursor.peek_atoms(tags.closer_start)):
            return False
        return (yield from cursor.peek_atoms(tags.opener))

    def _element(self, key: str, options: list[Json], depth: int) -> Reading[Any]:
        cursor, closer = self._cursor, self._tags.closer(key)
        is_array, is_object = _admits(options, "array"), _admits(options, "object")
        if (is_array or is_object) and depth < MAX_NESTING and (yield from self._at_element()):
            members = yield from self._elements(options, depth)
            if not (yield from cursor.take_atoms(closer)):
                raise MismatchError
            if is_array and all(name == self._tags.item for name, _ in members):
                return [value for _, value in members]
            return dict(members)
        start, markers = cursor.place, Markers(closer[0])
        while (yield from cursor.seek(markers)):
            text = cursor.since(start)
            if (yield from cursor.take_atoms(closer)):
                if text.strip() or _admits(options, "string"):
                    return self._typed(self._tags.unpadded(text), None, options)
                return [] if is_array else {} if is_object else None
            cursor.place += 1
        raise MismatchError

    def _typed(self, text: str, kind: str | None, options: list[Json]) -> Any:
        """A value as the type that the tool declares. One that does not convert stays a string."""
        text = html.unescape(text) if self._tags.entities else text
        if kind == self._tags.types[0] or (kind is None and all(each.get("type") == "string" for each in options)):
            return text
        try:
            value = read_loose(text)
        except ValueError:
            return text
        if kind is not None:
            return value
        if isinstance(value, str) or any(text in (listed_values(option) or ()) for option in options):
            return text
        if isinstance(value, int | float) and not isinstance(value, bool):
            kinds = [option.get("type") for option in options]
            if "string" in kinds and any(option.keys() & {"minimum", "maximum", "enum"} for option in options):
                return text  # valid as a string, and perhaps not as a number
            if "integer" in kinds and value == int(value):
                return value
        return value if any(has_type(value, option.get("type")) for option in options) else text


def _admits(options: list[Json], kind: str) -> bool:
    return any(option.get("type", kind) == kind for option in options)
