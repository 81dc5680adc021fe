"""Values in JSON's relatives: Python literals, Gemma's notation, and JSON as small models write it."""

import json
import re
import unicodedata
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from ingle.chat.data import Json, dumps, plain_copy


@dataclass(frozen=True)
class Notation:
    """How values are written. The reader takes more than this, and a grammar all that the reader takes."""

    true: str = "true"
    false: str = "false"
    null: str = "null"
    comma: str = ", "
    colon: str = ": "
    quote: str = ""  # goes around strings, with no escapes, and keys are then bare and sorted; empty for JSON's strings
    loose: bool = True  # whether all that `read_loose` takes may be written
    any_order: bool = True  # of an object's keys
    inner_quotes: bool = False  # a quote inside a string may be unescaped, unless one of `AFTER_STRING` follows
    array_brackets: tuple[str, ...] = ("[]",)

    def order(self, members: Json) -> list[str]:
        return sorted(members, key=str.lower) if self.quote else list(members)

    @property
    def is_json(self) -> bool:
        return self in (JSON, LOOSE_JSON)

    @property
    def for_keys(self) -> Notation:
        return replace(self, inner_quotes=False)


JSON = Notation(loose=False, any_order=False)
UNORDERED_JSON = Notation(loose=False)
LOOSE_JSON = Notation()
PYTHON = Notation("True", "False", "None", inner_quotes=True, array_brackets=("[]", "()"))
GEMMA = Notation(comma=",", colon=":", quote='<|"|>')

AFTER_STRING = ",:=)]}"
_WORD = r"""[^\s\x00-\x1f"'`<,:=()\[\]{}]+"""
BARE_KEY = f"{_WORD}(?: +{_WORD})*"

_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "a": "\a", "v": "\v", "0": "\0", "\n": ""}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|N\{[\w -]{1,99}\}|.)", re.DOTALL)


@cache
def _token(inner_quotes: bool) -> re.Pattern[str]:
    inner = rf"(?!\s*+(?:[{re.escape(AFTER_STRING)}]|\Z))" if inner_quotes else "(?!)"
    strings = "|".join(rf"{quote}(?:[^{quote}\\]|\\.|{quote}{inner})*+{quote}" for quote in "\"'")
    kinds = (
        r'<\|"\|>(?P<raw>.*?)<\|"\|>',
        f"(?P<string>{strings})",
        rf"(?P<word>(?>{BARE_KEY}))(?P<key>(?=\s*+[:=]))?",
        r"(?P<last_comma>,(?=\s*+[)\]}]))",
        r"(?P<mark>[,:=()\[\]{}])",
    )
    return re.compile(rf"\s*+(?:{'|'.join(kinds)})", re.DOTALL)


def write_value(value: object, notation: Notation) -> str:
    if isinstance(value, dict):
        return f"{{{write_members(value, notation)}}}"
    if isinstance(value, list):
        return f"[{notation.comma.join(write_value(item, notation) for item in value)}]"
    if isinstance(value, str) and notation.quote:
        return notation.quote + value + notation.quote
    if value is None or isinstance(value, bool):
        return {True: notation.true, False: notation.false, None: notation.null}[value]
    return dumps(value)


def write_members(members: Json, notation: Notation, keywords: bool = False) -> str:
    keys = notation.order(members)
    return notation.comma.join(write_key(key, notation, keywords) + write_value(members[key], notation) for key in keys)


def write_key(key: str, notation: Notation, keyword: bool) -> str:
    if keyword:
        return f"{key}="
    return (key if notation.quote else dumps(key)) + notation.colon


def read_json(text: str) -> Any:
    """Raises ValueError also for what Python reads but could not pass on: NaN, half a character, deep nesting."""
    try:
        value = plain_copy("the value", json.loads(text, strict=False))
    except RecursionError as error:
        raise ValueError("the value is nested too deeply") from error
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    return value


def read_loose(text: str, notation: Notation = LOOSE_JSON) -> Any:
    """Also takes single or Gemma quotes, bare keys, `=`, tuples, Python's constants and trailing commas."""
    translated = []
    place, text = 0, text.rstrip()
    while place < len(text):
        if not (token := _token(notation.inner_quotes).match(text, place)):
            raise ValueError("the value is not a literal")
        place = token.end()
        if token["raw"] is not None:
            translated.append(dumps(token["raw"]))
        elif token["string"]:
            translated.append(json.dumps(_ESCAPE.sub(_unescape, token["string"][1:-1])))  # rejoins surrogate pairs
        elif word := token["word"]:
            is_key = token["key"] is not None
            translated.append(dumps(word) if is_key else dumps(_WORDS[word]) if word in _WORDS else word)
        elif mark := token["mark"]:
            translated.append({"=": ":", "(": "[", ")": "]"}.get(mark, mark))
    return read_json(" ".join(translated))


def _unescape(escape: re.Match[str]) -> str:
    body = escape[1]
    if len(body) == 1:
        return _ESCAPES.get(body, body if body in "\\/'\"" else escape[0])
    try:
        return unicodedata.lookup(body[2:-1]) if body[0] == "N" else chr(int(body[1:], 16))
    except KeyError, ValueError, OverflowError:  # it names no character, so it is no escape
        return escape[0]
