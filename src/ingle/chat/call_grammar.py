"""The grammar of tool calls: a dialect's patterns, with each hole narrowed by the tool's schema."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ingle.chat.data import Json, dumps
from ingle.chat.dialects import HARMONY, HERMES, Dialect, atoms, split
from ingle.chat.lark import Lark, regex, text
from ingle.chat.literals import GEMMA, PYTHON, Notation, write_key, write_value
from ingle.chat.schemas import branches, enforceable, listed_values, map_schema, resolve, without
from ingle.chat.tools import Offer, Tool
from ingle.errors import GrammarError

_HARMONY_HEADER = r'(" json" | " "? "<|constrain|>json")? "<|message|>"'
_ANY_TEXT = "/(?s:.*)/"
_BARE_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
_SIZES = ("minLength", "maxLength", "minItems", "maxItems", "minimum", "maximum", "multipleOf")
_KINDS = ("string", "number", "boolean", "null", "array", "object")
# What llguidance enforces in JSON, and this module does not in the other notations.
_JSON_ONLY = ("allOf", "format", "prefixItems", "patternProperties", "minProperties", "maxProperties")


def calls_rule(lark: Lark, dialect: Dialect, offer: Offer, joined_late: bool = False, opened: bool = False) -> str:
    """All of a turn's calls.

    `joined_late`: the model opened the first itself, perhaps with harmony's recipient. `opened`: the prompt did.
    """
    header = f'"<|channel|>commentary"? {_HARMONY_HEADER}' if joined_late else _HARMONY_HEADER
    options = []
    for tool in offer.tools.values():
        arguments = _Arguments(lark, _enforced_schema(tool, dialect)).of(dialect)
        if dialect is HARMONY:  # the header has several valid forms
            options.append(f"{lark.terminal(f'{text(tool.name)} {header}')} {arguments}")
        elif not dialect.lead:  # in JSON's own lexemes, or the lexer could not tell a call from a JSON answer
            name, keys = dumps(tool.name), [dumps(key) for key in dialect.keys]
            options.append(" ".join(map(text, ["{", keys[0], ": ", name, ", ", keys[1], ": "])) + f' {arguments} "}}"')
        else:
            pattern = split("«name»" + dialect.spelled_call.partition("«name»")[2])
            holes = {"name": text(tool.name), "arguments": arguments, "index": "/[0-9]{1,6}/"}
            holes["id"] = f"({text(dialect.id_marker)} /[A-Za-z0-9]{{9}}/)?"
            options.append(" ".join(holes[piece] if place % 2 else text(piece) for place, piece in enumerate(pattern)))
    call = lark.choice(options)
    if not dialect.lead:
        return call
    more = ""
    if offer.parallel and dialect.separator is not None:
        more = f"({text(dialect.separator + dialect.opening.removeprefix(dialect.open))} {call})*"
    return lark.rule(f"{'' if opened else text(dialect.opening)} {call} {more} {text(dialect.close)}")


def _enforced_schema(tool: Tool, dialect: Dialect) -> Json:
    """The tool's schema or, unless it is strict, as much of it as can be enforced."""
    exact = enforceable({"type": "object"} | tool.parameters)
    if exact.get("properties") == {}:
        exact = {"additionalProperties": False} | exact
    for schema in _loosenings(exact):
        try:
            for syntax in [HERMES] if dialect.codec == "json" else [HERMES, dialect]:
                trial = Lark()  # JSON goes first: llguidance checks the schema's own shape, and names keywords
                trial.check(_Arguments(trial, schema, tool.strict).of(syntax))
        except (GrammarError, RecursionError) as error:
            if tool.strict:
                raise GrammarError(f"strict tool {tool.name!r}: {error}") from error
        else:
            return schema
    return {"type": "object"}


def _loosenings(schema: Json) -> Iterator[Json]:
    yield schema
    yield (schema := schema | {"x-guidance": {"lenient": True, "coerce_one_of": True}})
    for keywords in (("pattern", "patternProperties"), _SIZES):
        yield (schema := without(schema, *keywords))


class _Arguments:
    def __init__(self, lark: Lark, schema: Json, strict: bool = False) -> None:
        self._lark = lark
        self._root = schema
        self._strict = strict
        self._values: dict[str, str] = {}  # rules by schema, which ties the knot of a recursive one

    def of(self, dialect: Dialect) -> str:
        if dialect.codec == "json":
            return self._lark.json(self._root)
        objects = self._branches(self._root)
        if dialect.codec == "tagged":
            return self._lark.choice(self._tagged(node, dialect.argument) for node in objects)
        if dialect.codec == "gemma":
            return self._lark.choice(f'"{{" {self._members(node, GEMMA)} "}}"' for node in objects)
        return self._lark.choice(f'"(" {self._members(node, PYTHON, keywords=True)} ")"' for node in objects)

    def _branches(self, node: Any, skipped: Sequence[str] = _JSON_ONLY) -> list[Json]:
        """The alternatives, each with listed values or one type."""
        found = []
        for branch in branches(node, self._root):
            if self._strict and (keyword := next((key for key in skipped if key in branch), None)):
                raise GrammarError(f"{keyword} cannot be enforced in this model's syntax for calls")
            if "type" in branch or listed_values(branch) is not None:
                found.append(branch)
            else:
                found += [branch | {"type": kind} for kind in _KINDS]
        return found

    def _tagged(self, node: Json, pattern: str) -> str:
        before, after = pattern.split("«value»")
        closer = atoms(after)[0]

        def argument(key: str | None, schema: Any) -> str:
            def opening(is_string: bool) -> str:
                start, end = before.replace("«is_string»", dumps(is_string)).split("«key»")
                return text(start + key + end) if key is not None else f"{text(start)} {_BARE_KEY} {text(end)}"

            options = []
            is_string = resolve(schema, self._root).get("type") == "string"
            for branch in self._branches(schema, ("format",) if is_string else ()):
                if (values := listed_values(branch)) is not None:
                    for value in values:
                        written = value if isinstance(value, str) else dumps(value)
                        options.append(f"{opening(isinstance(value, str))} {text(written + after)}")
                elif branch["type"] == "string":
                    options.append(f"{opening(True)} {self._raw_string(branch, closer, after)}")
                else:
                    options.append(f"{opening(False)} {self._json(branch)} {text(after)}")
            return self._lark.choice(options)

        return self._object(node, argument, "", list)

    def _members(self, node: Json, notation: Notation, keywords: bool = False) -> str:
        def member(key: str | None, schema: Any) -> str:
            start, end = write_key("«»", notation, keywords).split("«»")
            name = f"{text(start)} {_BARE_KEY} {text(end)}" if key is None else text(write_key(key, notation, keywords))
            return f"{name} {self._value(schema, notation)}"

        return self._object(node, member, notation.comma, notation.order)

    def _object(
        self, node: Json, member: Callable[[str | None, Any], str], comma: str, order: Callable[[Json], list[str]]
    ) -> str:
        """Listed members in order, each at most once, then any others. Built backwards, and so in linear size."""
        required = node.get("required", [])
        others = node.get("additionalProperties", True)
        listed = node.get("properties", {})
        listed = listed | {key: others for key in required if key not in listed}
        first = rest = ""  # what may follow before, and after, some member has been written
        if others is not False and not listed:  # beside listed keys, a free one could repeat them with any value
            other = self._lark.rule(member(None, others))
            rest = f"({text(comma)} {other})*"
            first = f"({other} {rest})?"
        for key in reversed(order(listed)):
            if listed[key] is False:
                continue
            this = self._lark.rule(member(key, listed[key]))
            optional = key not in required
            first = self._lark.rule(f"{this} {rest} | {first}" if optional else f"{this} {rest}")
            rest = self._lark.rule(f"({text(comma)} {this}){'?' * optional} {rest}")
        return first

    def _value(self, schema: Any, notation: Notation) -> str:
        if (key := dumps(schema)) not in self._values:
            name = self._values[key] = self._lark.reserve()
            options = [self._branch(branch, notation) for branch in self._branches(schema)]
            self._lark.rule(" | ".join(option for option in options if option), reserved=name)
        return self._values[key]

    def _branch(self, node: Json, notation: Notation) -> str:
        values = listed_values(node)
        if values is None:
            values = {"boolean": [True, False], "null": [None]}.get(node["type"])  # type: ignore[assignment]
        if values is not None:
            return " | ".join(text(write_value(value, notation)) for value in values)
        if node["type"] == "object":
            return f'"{{" {self._members(node, notation)} "}}"'
        if node["type"] == "array":
            least, most = int(node.get("minItems", 0)), node.get("maxItems")
            if most == 0 or node.get("items") is False:
                return '"[]"' if "prefixItems" not in node else self._branch({"type": "array"}, notation)
            item = self._value(node.get("items", True), notation)
            counts = f"{{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
            more = f"({text(notation.comma)} {item}){counts}" if most != 1 else ""
            return f'"[" ({item} {more}){"?" * (least == 0)} "]"'
        if node["type"] == "string" and notation.quote:
            return f"{text(notation.quote)} {self._raw_string(node, notation.quote, notation.quote)}"
        return self._json(node)

    def _raw_string(self, node: Json, closer: str, after: str) -> str:
        """Unescaped text and what ends it, as one terminal, since the lexer could not tell where the text stops."""
        least, most = int(node.get("minLength", 0)), node.get("maxLength")
        conditions = [f"/(?s:.){{{least},{'' if most is None else int(most)}}}/"]
        if pattern := node.get("pattern"):
            end = "" if re.search(r"(?<!\\)\$$", pattern) else "(?s:.*)"  # a pattern matches anywhere unless anchored
            start = "" if pattern.startswith("^") else "(?s:.*)"
            conditions.append(regex(f"{start}(?:{pattern.removeprefix('^').removesuffix('' if end else '$')}){end}"))
        pad, _, rest = after.partition(closer)
        if most is not None:  # a counter and a negation together make too large an automaton
            body = self._lark.terminal(f"({' & '.join(conditions)}) {text(pad + closer)}")
            return f"{self._lark.shortest(body)} {text(rest)}"
        pad = pad if least or pattern else ""  # free text may take the padding in, or do without
        conditions.append(f"~({_ANY_TEXT} {text(closer)} {_ANY_TEXT})")
        return self._lark.terminal(f"({' & '.join(conditions)}) {text(pad + closer + rest)}")

    def _json(self, node: Json) -> str:
        """A part of the schema as JSON, with the whole carried along for its references."""

        def moved(part: Json) -> Json:
            reference = part.get("$ref")
            return part | {"$ref": f"#/$defs/root{reference[1:]}"} if isinstance(reference, str) else part

        schema = map_schema(node, moved)
        if '"$ref"' in dumps(node):
            schema["$defs"] = {"root": map_schema(self._root, moved)}
        return self._lark.json(schema | {"x-guidance": self._root.get("x-guidance", {})})
