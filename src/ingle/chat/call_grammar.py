"""The grammar of tool calls: a dialect's patterns, with each hole narrowed by the tool's schema."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from ingle.chat.data import Json, dumps
from ingle.chat.dialects import HARMONY, Dialect, atoms, split
from ingle.chat.lark import Lark, json_grammar, regex, text
from ingle.chat.literals import GEMMA, PYTHON, Notation, write_key, write_value
from ingle.chat.schemas import branches, enforceable, listed_values, map_schema, resolve
from ingle.chat.tools import Offer, Tool
from ingle.errors import GrammarError

_HOLES = {"id": "/[A-Za-z0-9]{9}/", "index": "/[0-9]{1,6}/"}
_HARMONY_HEADER = r'"<|channel|>commentary"? (" json" | " "? "<|constrain|>json")? "<|message|>"'
_ANY_TEXT = "/(?s:.*)/"
_BARE_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
_KINDS = ("string", "number", "boolean", "null", "array", "object")
# What llguidance enforces in JSON, and this module does not in the other notations.
_JSON_ONLY = ("allOf", "format", "prefixItems", "patternProperties", "minProperties", "maxProperties")


def calls_rule(lark: Lark, dialect: Dialect, offer: Offer) -> str:
    """All of a turn's calls."""
    options = []
    for tool in offer.tools.values():
        arguments = _Arguments(lark, tool).of(dialect)
        if dialect is HARMONY:  # the header has several valid forms, and the recipient may have come first
            options.append(f"{lark.terminal(f'{text(tool.name)} {_HARMONY_HEADER}')} {arguments}")
            continue
        pattern = split("«name»" + dialect.spelled_call.partition("«name»")[2])
        holes = _HOLES | {"name": text(tool.name), "arguments": arguments}
        options.append(" ".join(holes[piece] if place % 2 else text(piece) for place, piece in enumerate(pattern)))
    call = lark.choice(options)
    more = ""
    if offer.parallel and dialect.separator is not None:
        more = f"({text(dialect.separator + dialect.opening.removeprefix(dialect.open))} {call})*"
    return lark.rule(f"{text(dialect.opening)} {call} {more} {text(dialect.close)}")


def _enforced_schema(tool: Tool) -> Json:
    """The tool's schema or, unless it is strict, as much of it as llguidance can enforce."""
    from llguidance import LLMatcher

    exact = enforceable({"type": "object"} | tool.parameters)
    if exact.get("properties") == {}:
        exact = {"additionalProperties": False} | exact
    lenient = exact | {"x-guidance": {"lenient": True, "coerce_one_of": True}}
    patternless = map_schema(lenient, lambda node: {k: v for k, v in node.items() if not k.startswith("pattern")})
    for schema in (exact, lenient, patternless):
        failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: %json {json_grammar(schema)}")
        if not failed:
            return dict(schema)
        if tool.strict:
            reason = messages[0].strip().partition("\n")[0]
            raise GrammarError(f"the schema of strict tool {tool.name!r} cannot be enforced: {reason[:600]}")
    return {"type": "object"}


class _Arguments:
    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark = lark
        self._tool = tool
        self._root = _enforced_schema(tool)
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
            if self._tool.strict and (keyword := next((key for key in skipped if key in branch), None)):
                raise GrammarError(
                    f"strict tool {self._tool.name!r} uses {keyword}, which this model's syntax cannot enforce"
                )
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
        conditions = [_ANY_TEXT, f"~({_ANY_TEXT} {text(closer)} {_ANY_TEXT})"]
        if "minLength" in node or "maxLength" in node:
            most = int(node["maxLength"]) if "maxLength" in node else ""
            conditions[0] = f"/(?s:.){{{int(node.get('minLength', 0))},{most}}}/"
        if pattern := node.get("pattern"):
            whole = re.fullmatch(r"\^(.*)(?<!\\)\$", pattern)  # else it may match anywhere
            start = "" if pattern.startswith("^") else "(?s:.*)"
            end = "" if re.search(r"(?<!\\)\$$", pattern) else "(?s:.*)"
            conditions.append(regex(pattern if whole else f"{start}(?:{pattern.removeprefix('^')}){end}"))
        return self._lark.terminal(f"({' & '.join(conditions)}) {text(after)}")

    def _json(self, node: Json) -> str:
        """A part of the schema as JSON, with the whole carried along for its references."""

        def moved(part: Json) -> Json:
            reference = part.get("$ref")
            return part | {"$ref": f"#/$defs/root{reference[1:]}"} if isinstance(reference, str) else part

        schema = {key: value for key, value in map_schema(node, moved).items() if key != "$id"}
        if '"$ref"' in dumps(node):
            schema["$defs"] = {"root": {k: v for k, v in map_schema(self._root, moved).items() if k != "$id"}}
        return self._lark.json(schema | {"x-guidance": self._root.get("x-guidance", {})})
