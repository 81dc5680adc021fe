"""Regular expressions, in llguidance's syntax, for a string's text as it may be spelled between quotes.

A schema speaks of characters, and a model may write each of them as itself or as any escape that stands for it.
"""

import re
import sys
from collections.abc import Iterator
from functools import cache, lru_cache

import numpy as np

from ingle.base.errors import GrammarError

type Ranges = tuple[tuple[int, int], ...]  # of code points, with both ends included

EVERY_CHARACTER: Ranges = ((0, 0xD7FF), (0xE000, sys.maxunicode))

_SHORT_ESCAPES = {'"': '"', "\\": r"\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_ASCII_CLASSES = {"d": "[0-9]", "D": "[^0-9]", "w": "[0-9A-Za-z_]", "W": "[^0-9A-Za-z_]"}  # as JSON Schema means them
_PIECE = re.compile(
    r"""(?P<open>\((?!\?) | \(\?: | \(\?P?<\w+>)
      | (?P<repeat>[*+?] | \{\d+(?:,\d*)?\})\??
      | (?P<mark>[)|^$])
      | (?P<character>\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\] | \\[pP]\{[^}]*\} | \\x\w\w | \\u\w{4} | \\U\w{8}
                      | \\[dDwWsSnrtfv\W_] | [^\\(\[])
      | .""",
    re.VERBOSE | re.DOTALL,
)


def literal(text: str) -> str:
    return "".join(character if character.isalnum() else _code_point(ord(character)) for character in text)


def either(*options: str) -> str:
    return f"(?:{'|'.join(options)})"


@lru_cache(maxsize=4096)
def digits(low: int, high: int, width: int, base: int) -> str:
    """The numbers from `low` to `high`, written with `width` digits."""
    if not width:
        return ""
    options = []
    for first, last, rest in _split(low, high, base ** (width - 1)):
        spelled = "".join(f"{digit:x}{digit:X}"[digit < 10 :] for digit in range(first, last + 1))
        options.append(f"[{spelled}]{digits(*rest, width - 1, base)}")
    return either(*options) if len(options) > 1 else options[0]


def _split(low: int, high: int, unit: int) -> Iterator[tuple[int, int, tuple[int, int]]]:
    """A range as ranges of quotients by `unit`, each with one range of remainders."""
    (first, start), (last, end) = divmod(low, unit), divmod(high, unit)
    if first == last:
        yield first, last, (start, end)
        return
    if start:
        yield first, first, (start, unit - 1)
        first += 1
    if end < unit - 1:
        yield last, last, (0, end)
        last -= 1
    if first <= last:
        yield first, last, (0, unit - 1)


@lru_cache(maxsize=4096)
def spellings(characters: Ranges, quote: str, loose: bool) -> str:
    r"""One of these characters inside `quote`. `loose` adds bare control characters and Python's \' and \xHH."""
    bare = _without(characters, ord(quote), ord("\\"), *(() if loose else range(32)))
    escapes = _SHORT_ESCAPES | {"'": "'"} if loose else _SHORT_ESCAPES
    options = [rf"\\{escape}" for char, escape in escapes.items() if _within(characters, ord(char), ord(char))]
    options += [rf"\\x{digits(*span, 2, 16)}" for span in _within(characters, 0, 0xFF) if loose]
    options += [_unicode_escape(*span) for span in _within(characters, 0, 0xFFFF)]
    for low, high in _within(characters, 0x10000, sys.maxunicode):  # as surrogate pairs
        for first, last, (start, end) in _split(low - 0x10000, high - 0x10000, 0x400):
            lead, trail = _unicode_escape(0xD800 + first, 0xD800 + last), _unicode_escape(0xDC00 + start, 0xDC00 + end)
            options.append(lead + trail)
    if bare:
        options.insert(0, _character_class(bare))
    if not options:
        raise GrammarError("a character class of the pattern is empty")
    return either(*options)


def spelled_text(text: str, quote: str, loose: bool, plain: str = "") -> str:
    """Every spelling of the text, except that the characters in `plain` are written as themselves."""
    return "".join(
        literal(char) if char in plain else spellings(((ord(char), ord(char)),), quote, loose) for char in text
    )


@lru_cache(maxsize=256)
def spelled_pattern(pattern: str, quote: str = "", loose: bool = False) -> str:
    """The whole of each text in which a schema's pattern is found. With no `quote`, the text has no escapes."""

    def spelled(character: str) -> str:
        ranges = _matched_by(character)
        return spellings(ranges, quote, loose) if quote else _character_class(ranges)

    alternatives: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECE.finditer(pattern):
        if not piece.lastgroup:
            raise GrammarError(f"the regex has look-around, a flag or a reference at character {piece.start()}")
        depth += bool(piece["open"]) - (piece[0] == ")")
        if piece[0] == "|" and not depth:
            alternatives.append([])
        elif piece["character"]:
            alternatives[-1].append(spelled(piece[0]))
        else:
            alternatives[-1].append("(?:" if piece["open"] else piece[piece.lastgroup])
    options = []
    for pieces in alternatives:
        anything = [f"{spelled('(?s:.)')}*"]
        pieces = pieces[1:] if pieces[:1] == ["^"] else anything + pieces
        pieces = pieces[:-1] if pieces[-1:] == ["$"] else pieces + anything
        if "^" in pieces or "$" in pieces:
            raise GrammarError("the regex has ^ or $ inside a group")
        options.append("".join(pieces))
    return either(*options)


@lru_cache(maxsize=1024)
def inside_string(pattern: str) -> str:
    """A regex of our own, for the same text as it is written inside a JSON string."""

    return _PIECE.sub(lambda piece: _escaped(piece[0]) if piece["character"] else piece[0], pattern)


@lru_cache(maxsize=1024)
def _escaped(character: str) -> str:
    ranges = _matched_by(character)
    return character if _without(_within(ranges, 32, 126), *b'"\\') == ranges else spellings(ranges, '"', loose=True)


@lru_cache(maxsize=1024)
def _matched_by(character: str) -> Ranges:
    """The code points that one character of a pattern, such as `a`, `.` or `[^a-z]`, stands for."""
    import regex

    if character == "(?s:.)":
        return EVERY_CHARACTER
    if len(character) == 1 and character != ".":
        return ((ord(character), ord(character)),)
    if re.fullmatch(r"\\[xuU][0-9a-fA-F]+", character):
        return ((int(character[2:], 16),) * 2,)
    character = re.sub(r"\\(.)", lambda escape: _ASCII_CLASSES.get(escape[1], escape[0]), character)
    only_ascii = character.isascii() and not re.search(r"^\.|\[\^|\[:|\\[pPsSxuU]", character)
    try:
        runs = regex.finditer(f"(?V1)(?:{character})++", _all_code_points()[: 128 if only_ascii else None])
    except regex.error as error:
        raise GrammarError(f"the regex is not valid: {error}") from error
    spans = tuple((run.start(), run.end() - 1) for run in runs)
    return tuple(span for low, high in EVERY_CHARACTER for span in _within(spans, low, high))


@cache
def _all_code_points() -> str:
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def _within(ranges: Ranges, low: int, high: int) -> Ranges:
    return tuple((max(first, low), min(last, high)) for first, last in ranges if first <= high and last >= low)


def _without(ranges: Ranges, *points: int) -> Ranges:
    for point in points:
        ranges = _within(ranges, 0, point - 1) + _within(ranges, point + 1, sys.maxunicode)
    return ranges


def _character_class(ranges: Ranges) -> str:
    return f"[{''.join(f'{_code_point(low)}-{_code_point(high)}' for low, high in ranges)}]"


def _code_point(point: int) -> str:
    return rf"\x{point:02x}" if point < 0x80 else rf"\U{point:08x}"


def _unicode_escape(low: int, high: int) -> str:
    return rf"\\u{digits(low, high, 4, 16)}"
