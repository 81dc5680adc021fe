"""Reading tool calls: in a dialect's syntax, behind a harmony header, or as bare JSON."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ingle.base.reply import ToolCall
from ingle.chat.cursor import Cursor, Markers, MismatchError, Reading
from ingle.chat.data import MAX_NESTING, Json
from ingle.chat.dialects import PYTHON_TAG, Dialect, atoms, split
from ingle.chat.literals import AFTER_STRING, GEMMA, LOOSE_JSON, Notation, read_json, read_loose
from ingle.chat.schemas import with_integers
from ingle.chat.tags import TagReader
from ingle.chat.tools import Tool

BARE_TRIGGERS = ("{", "[", "```", PYTHON_TAG)

NOT_OFFERED = "not offered"

_MAX_HEADER_WORDS = 12
_STRAY_WORD = re.compile(r"[^\s<{]*")
_RECIPIENT = re.compile(r"[\w.-]*")
_ID = re.compile(r"[\w-]*")
_NAME = re.compile(r"[\w.:/-]*")
_STRUCTURE = Markers(*"{}[]()\"'<`", GEMMA.quote)
_STRING_ENDS = {'"': Markers('"', "\\"), "'": Markers("'", "\\"), GEMMA.quote: Markers(GEMMA.quote)}
NAME_KEYS = ("name", "tool_name", "tool", "function")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = (*NAME_KEYS, *ARGUMENT_KEYS, "type", "id")
_FIRST_KEYS = tuple(f"{quote}{key}{quote}" for key in _CALL_KEYS for quote in "\"'")
_HEADER_WORDS = ("<|channel|>", "<|constrain|>", "assistant", "analysis", "commentary", "final", "json", "code", "to=")
_SOUND_HEADER = re.compile(
    r"(?:^to=functions\.N<\|channel\|>commentary|(<\|start\|>assistant)?"
    r"( to=functions\.N<\|channel\|>commentary|<\|channel\|>commentary to=functions\.N))"
    r"( json| ?<\|constrain\|> ?json)?<\|message\|>"
)


class CallReader:
    def __init__(self, cursor: Cursor, dialect: Dialect, tools: Mapping[str, Tool]) -> None:
        self._cursor = cursor
        self._dialect = dialect
        self._tools = tools
        self._names = sorted(tools, key=len, reverse=True)
        self._pattern = split(dialect.call)
        self._repair: str | None = None

    def first(self, trigger: str) -> Reading[ToolCall]:
        """The call that begins at one of the dialect's triggers or, with no trigger, that the prompt has opened."""
        if not trigger:
            return self._call([])
        self._repair = None if trigger == self._dialect.triggers[0] else "missing_opener"
        return self._call([trigger, *self._dialect.lead_after(trigger)])

    def addressed(self) -> Reading[ToolCall]:
        """A call after the header of its own message. The name in the call is the one that counts."""
        self._repair = None
        yield from self._expect(atoms(self._dialect.header.removesuffix("«name»")))
        yield from self._cursor.skip_space()
        yield from self._cursor.span(_NAME)
        return (yield from self._call(self._dialect.lead))

    def following(self) -> Reading[ToolCall]:
        self._repair = None
        return self._call(self._dialect.next_lead)

    def close(self) -> Reading[None]:
        return self._expect(atoms(self._dialect.close), or_end=True)

    def bare(self) -> Reading[list[ToolCall]]:
        """One JSON call or a list of them, perhaps in a fence. Gives up at the first key, so other code streams."""
        cursor = self._cursor
        yield from cursor.take(PYTHON_TAG)
        if fenced := (yield from cursor.take("```")):
            yield from cursor.take("json", "tool_call", "tool_code")
        yield from cursor.skip_space()
        start = cursor.place
        yield from cursor.take("[")
        yield from self._expect(["{"])
        yield from cursor.skip_space()
        if not (yield from cursor.peek(_FIRST_KEYS)):
            raise MismatchError
        cursor.place = start
        self._repair = None
        value = yield from self._json()
        if fenced:
            yield from self._expect(["```"], or_end=True)
        calls = []
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, dict) or not item.keys() <= set(_CALL_KEYS):
                raise MismatchError
            if fenced or self._dialect.lead or not item.keys() >= set(self._dialect.keys):
                self._repair = "fenced_json" if fenced else "bare_json"
            calls.append(self._make(*self._unpack(item, default=None)))
        return calls

    def harmony(self, needs_marker: bool) -> Reading[ToolCall | str]:
        """A header in any order or spacing. Gives the call that follows it, or else its channel, or `NOT_OFFERED`."""
        start = self._cursor.place
        name, channel, has_strays = yield from self._header_words()
        ended = yield from self._cursor.take("<|message|>")
        header = self._cursor.since(start)
        offered = name in self._tools
        if not (ended or (offered and not has_strays)) or (needs_marker and "<|" not in header):
            raise MismatchError
        if header.startswith("to=") and channel not in (None, "commentary"):
            raise MismatchError  # prose that ends in a recipient, and then the next message
        if not offered:
            return NOT_OFFERED if name else channel or "final"
        sound = _SOUND_HEADER.fullmatch(header.replace(f"functions.{name}", "functions.N", 1))
        self._repair = None if sound else "harmony_header"
        return self._make(name, (yield from self._json()))

    def _header_words(self) -> Reading[tuple[str | None, str | None, bool]]:
        """The recipient, the channel, and whether there were other words, which may come only after a marker."""
        cursor = self._cursor
        name = channel = None
        marked, has_strays = bool((yield from cursor.take("<|start|>"))), False
        for _ in range(_MAX_HEADER_WORDS):
            yield from cursor.skip_space()
            word = yield from cursor.take(*_HEADER_WORDS)
            if word is None:
                if not (marked and (yield from cursor.span(_STRAY_WORD))):
                    return name, channel, has_strays
                has_strays = True
            elif word == "to=":
                if name:
                    break
                yield from cursor.take("functions.")
                name = (yield from cursor.take(*self._names)) or (yield from cursor.span(_RECIPIENT))
                if name in self._tools and not (yield from cursor.peek(_HEADER_WORDS)):
                    name += yield from cursor.span(_RECIPIENT)  # a longer name, which is no tool's
            elif word in ("analysis", "commentary", "final"):
                channel = word
            else:
                marked |= word.startswith("<|")
        raise MismatchError

    def _call(self, lead: Sequence[str]) -> Reading[ToolCall]:
        yield from self._expect(lead)
        name: object = None
        arguments: object = None
        for hole, literal in zip(self._pattern[1::2], self._pattern[2::2], strict=True):
            yield from self._cursor.skip_space()
            if hole == "name":
                name = yield from self._name()
            elif hole == "object":
                name, arguments = self._unpack((yield from self._json()), default={})
            elif hole != "arguments":
                yield from self._cursor.take(self._dialect.id_marker)
                yield from self._cursor.span(_ID)  # a model's own ids repeat from turn to turn, so they are replaced
            elif self._dialect.tags:
                tags = TagReader(self._cursor, self._dialect, self._tools[str(name)].parameters)
                arguments = yield from tags.read()
                self._repair = self._repair or tags.repair
            elif (notation := self._dialect.notation) is LOOSE_JSON:
                arguments = yield from self._json()
            else:
                arguments = _loose(f"{{{(yield from self._bracketed(notation))[1:-1]}}}", notation)
            yield from (self._expect(atoms(literal)) if arguments is None else self._end_call(atoms(literal)))
        return self._make(name, arguments)

    def _expect(self, expected: Sequence[str], or_end: bool = False) -> Reading[None]:
        for atom in expected:
            yield from self._cursor.skip_space()
            if not (yield from self._cursor.take(atom)):
                if not (or_end and self._cursor.take_unfinished(atom)):
                    raise MismatchError
                self._repair = self._repair or "missing_closer"

    def _end_call(self, closers: Sequence[str]) -> Reading[None]:
        """Brackets show that arguments are whole. After tags, only a closer or the model's own stop shows it."""
        if self._dialect.tags and closers:
            yield from self._cursor.skip_space()
            if not (yield from self._cursor.peek(closers[:1])) and (
                not (yield from self._cursor.at_end()) or self._cursor.truncated
            ):
                raise MismatchError
        for closer in closers:
            start = self._cursor.place
            try:
                yield from self._expect([closer], or_end=True)
            except MismatchError:
                self._cursor.place = start
                self._repair = self._repair or "missing_closer"

    def _name(self) -> Reading[str]:
        if not (name := (yield from self._cursor.take(*self._names))):
            raise MismatchError
        return name

    def _bracketed(self, notation: Notation = LOOSE_JSON) -> Reading[str]:
        """The text from a bracket to its partner, with strings passed over."""
        cursor = self._cursor
        yield from cursor.skip_space()
        start, depth = cursor.place, 0
        if not (yield from cursor.peek("{[(")):
            raise MismatchError
        while mark := (yield from cursor.seek(_STRUCTURE)):
            cursor.place += len(mark)
            if mark in _STRING_ENDS:
                yield from self._skip_string(mark, notation.inner_quotes and mark != GEMMA.quote)
                continue
            depth += 1 if mark in "{[(" else -1
            if mark in "<`" or depth > MAX_NESTING:
                break
            if depth == 0:
                return cursor.since(start)
        raise MismatchError

    def _skip_string(self, quote: str, inner_quotes: bool) -> Reading[None]:
        cursor = self._cursor
        while end := (yield from cursor.seek(_STRING_ENDS[quote])):
            cursor.place += len(end)
            if end != quote:
                yield from cursor.take("\\", quote)
                continue
            if inner_quotes:
                yield from cursor.skip_space()
            if not inner_quotes or (yield from cursor.peek(AFTER_STRING)):
                return

    def _json(self) -> Reading[Any]:
        text = yield from self._bracketed()
        with suppress(ValueError):
            return read_json(text)
        self._repair = self._repair or "loose_json"
        return _loose(text)

    def _unpack(self, value: object, default: Json | None) -> tuple[object, object]:
        if isinstance(value, dict) and isinstance(value.get("function"), dict):
            value = value["function"]
        if not isinstance(value, dict):
            raise MismatchError
        name_key, arguments_key = self._dialect.keys
        name = next((value[key] for key in (name_key, *NAME_KEYS) if key in value), None)
        if not value.keys() <= set(_CALL_KEYS):
            default = None  # the other keys may be the arguments, which must not be lost
        return name, next((value[key] for key in (arguments_key, *ARGUMENT_KEYS) if key in value), default)

    def _make(self, name: object, arguments: object) -> ToolCall:
        if isinstance(arguments, str):
            arguments = _loose(arguments or "{}")
        if not isinstance(name, str) or name not in self._tools or not isinstance(arguments, dict):
            raise MismatchError
        arguments = with_integers(arguments, self._tools[name].parameters)
        return ToolCall(f"call_{os.urandom(12).hex()}", name, arguments, self._repair)


def _loose(text: str, notation: Notation = LOOSE_JSON) -> Any:
    try:
        return read_loose(text, notation)
    except ValueError as error:
        raise MismatchError from error
