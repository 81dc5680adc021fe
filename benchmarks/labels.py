"""Requests with a known right result, and the one rule by which every system's answer to them is judged."""

import hashlib
import json
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations


class Either(tuple):
    """In a label, values that the prompt does not tell apart."""


@dataclass(frozen=True)
class Request:
    """`label` is a list of calls, each a name and its arguments, or else the value that `schema` asks for."""

    category: str
    prompt: str
    label: list | dict
    tools: tuple = ()
    schema: dict | None = None

    @property
    def options(self):
        return {"schema": self.schema} if self.schema else {"tools": list(self.tools)}

    @property
    def key(self):
        """It changes with anything that a system is sent, so a kept answer never stands for another request."""
        return hashlib.sha256(json.dumps([self.prompt, self.options]).encode()).hexdigest()[:16]


def field(kind, description=None, **keywords):
    return {"type": kind} | ({"description": description} if description else {}) | keywords


def record(required, optional=None):
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def is_right(request, text, calls):
    """Calls may come in any order. Where none is wanted, any text will do that is not a failed attempt at one."""
    if request.schema:
        return _same(_json_in(text), request.label, request.schema)
    if len(calls) != len(request.label):
        return False
    if not calls:
        return bool(text.strip()) and "tool_call" not in text and '"arguments"' not in text
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in request.tools}
    return any(
        all(
            name == wanted and _same(arguments, label, schemas[wanted])
            for (name, arguments), (wanted, label) in zip(order, request.label, strict=True)
        )
        for order in permutations(calls)
    )


def _json_in(text):
    """The object that begins at the first brace, whatever words or fence surround it."""
    with suppress(ValueError):
        return json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    return None


def _same(value, label, schema):
    """Equality, but for the order of keys, properties at their defaults, 3 against 3.0 and Unicode's normal forms."""
    if isinstance(label, Either):
        return any(_same(value, one, schema) for one in label)
    match value, label:
        case dict(), dict():
            properties = schema["properties"]
            defaults = {name: one["default"] for name, one in properties.items() if "default" in one}
            value, label = defaults | value, defaults | label
            return value.keys() == label.keys() and all(_same(value[k], label[k], properties[k]) for k in label)
        case list(), list():
            return len(value) == len(label) and all(
                _same(one, other, schema["items"]) for one, other in zip(value, label, strict=True)
            )
        case str(), str():
            return unicodedata.normalize("NFC", value) == unicodedata.normalize("NFC", label)
    return value == label and isinstance(value, bool) == isinstance(label, bool)
