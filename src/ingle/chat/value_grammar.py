"""The grammar of a schema's values in JSON or one of its relatives: all that `literals.py` reads as such a value."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ingle.base.errors import GrammarError
from ingle.chat.data import Json, dumps
from ingle.chat.lark import SPACE, KeySet, Lark, rx
from ingle.chat.literals import Notation
from ingle.chat.number_grammar import exact_number, number_rule
from ingle.chat.regexes import either
from ingle.chat.schemas import INEXACT, branches, listed_values, map_schema, properties_of, schema_of_value, without
from ingle.chat.string_grammar import any_key, exact_key, exact_string, is_conditioned, quoted_string

_KINDS = ("string", "number", "boolean", "null", "array", "object")
_CONSTANTS = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}  # JSON's, then Python's
_STRING_KEYWORDS = {"type", "enum", "const", "pattern", "format", "minLength", "maxLength", "title", "description"}
# What llguidance's own grammar for JSON enforces, and this one does not.
_JSON_ONLY = (INEXACT, "patternProperties", "minProperties", "maxProperties")
_MAX_UNIQUE_VALUES = 64

# llguidance checks a schema's shape first, but in its lenient mode passes over parts that are malformed.
UNENFORCEABLE = (GrammarError, RecursionError, TypeError, ValueError, AttributeError, ArithmeticError)


class Members:
    """What an object may hold: `listed` keys with their schemas, and `others` under keys that fit `names`."""

    def __init__(self, node: Json, root: Json) -> None:
        self.required: list[str] = node.get("required", [])
        self.others = node.get("additionalProperties", True)
        listed = properties_of(node)
        listed = listed | {key: self.others for key in self.required if key not in listed}
        self.is_map = not listed  # its keys have no order of their own
        self.names: Json = {}
        if node.get("propertyNames", True) is not True:
            listed = self._named(listed, list(branches(node["propertyNames"], root)))
        self.listed = {key: schema for key, schema in listed.items() if schema is not False}
        if missing := [key for key in self.required if key not in self.listed]:
            raise GrammarError(f"the schema both requires and forbids the key {missing[0]!r}")

    def __iter__(self) -> Iterator[tuple[str | None, Any]]:
        """Each key with its schema. None stands for the unlisted keys."""
        yield from self.listed.items()
        if self.others is not False:
            yield None, self.others

    def key_set(self) -> KeySet:
        return KeySet(self.listed, self.required, self.others is not False)

    def _named(self, listed: Json, names: list[Json]) -> Json:
        if any(branch.keys() - _STRING_KEYWORDS for branch in names):
            raise GrammarError("propertyNames can list its keys, or give a pattern, a format or a length")
        if all(listed_values(branch) is not None for branch in names):
            keys = [key for branch in names for key in listed_values(branch) or () if isinstance(key, str)]
            others, self.others = self.others, False
            return {key: listed[key] for key in listed if key in keys} | {k: others for k in keys if k not in listed}
        if len(names) > 1 or (listed and is_conditioned(names[0])):
            raise GrammarError("propertyNames cannot be a union of patterns, or stand beside listed properties")
        self.names = names[0]
        return listed


class Values:
    """Rules for the parts of one schema. Each begins and ends with the value itself, and not with white space.

    `strict` refuses what cannot be enforced, and otherwise that is left to the model.
    """

    def __init__(self, lark: Lark, root: Json, notation: Notation, strict: bool) -> None:
        self.lark, self.root, self.strict = lark, root, strict
        self._notation = notation
        self._comma = f'{lark.space} "," {lark.space}'
        self._rules: dict[str, str] = {}  # by schema, which ties the knot of a recursive one

    def value(self, schema: Any) -> str:
        if (key := dumps(schema)) not in self._rules:
            name = self._rules[key] = self.lark.reserve()
            try:
                options = [option for branch in self.branches(schema) for option in self._options(branch)]
            except GrammarError:
                if not self._notation.is_json:
                    raise
                options = [self.in_plain_json(schema)]
            self.lark.define(name, options)
        return self._rules[key]

    def branches(self, schema: Any, can_fall_back: bool = True, is_bare: bool = False) -> list[Json]:
        """The alternatives, each with listed values or one type.

        `can_fall_back`: a refusal leads to llguidance's own grammar. `is_bare`: arrays and objects get their own call.
        """
        found = []
        for branch in branches(schema, self.root):
            keyword = next((key for key in _JSON_ONLY if key in branch), None)
            if is_bare and branch.get("type") in ("array", "object"):
                keyword = None
            if keyword and (self.strict or (can_fall_back and self._notation.is_json)):
                raise GrammarError(f"{keyword.replace(INEXACT, 'allOf')} cannot be enforced in this model's syntax")
            if "type" in branch or listed_values(branch) is not None:
                found.append(branch)
            else:
                found += [branch | {"type": kind} for kind in _KINDS]
        return found

    def keywords(self) -> str:
        """The whole schema as the arguments of a Python call."""
        return self.lark.choice(self._bracketed("()", self._members(node)) for node in self.branches(self.root))

    def in_plain_json(self, schema: Any) -> str:
        """llguidance's own grammar for a part of the schema, with the whole carried along for its references."""

        def moved(part: Json) -> Json:
            reference = part.get("$ref")
            return part | {"$ref": f"#/$defs/root{reference[1:]}"} if isinstance(reference, str) else part

        whole = self.root
        if schema is not whole:
            whole = map_schema(schema, moved) | {"x-guidance": self.root.get("x-guidance", {})}
            if '"$ref"' in dumps(schema):
                whole["$defs"] = {"root": map_schema(self.root, moved)}
        return self.lark.json(whole if self.strict else without(whole, "uniqueItems"))

    def any_order(self, members: Members, member: Callable[[str | None, Any], str], comma: str) -> str:
        """Each listed member at most once, the required ones present, and any number of others."""
        rules = {key: self.lark.rule(member(key, schema)) for key, schema in members}
        if not members.listed:
            return self._repeated(rules[None], comma, 0, None) if rules else ""
        return self._permutations(rules, members.key_set(), comma)

    def items(self, node: Json, item: Callable[[Any], str], comma: str) -> str:
        """The items of an array."""
        first, later = node.get("prefixItems", []), node.get("items", True)
        if False in first:
            first, later = first[: first.index(False)], False
        least, most = int(node.get("minItems", 0)), node.get("maxItems")
        if later is False:
            most = len(first) if most is None else min(most, len(first))
        if node.get("uniqueItems") and (most is None or most > 1):
            if unique := self._unique_items(node, item, comma):
                return unique
            if self.strict:
                raise GrammarError("uniqueItems can be enforced only where the items are listed")
        if most == 0:
            return ""
        if not first:
            return self._repeated(item(later), comma, least, most)
        first, rest = first[: None if most is None else int(most)], ""
        if most is None or most > len(first):
            rest = f"({comma} {item(later)}){_counts(least, most, len(first))}"
        for place in reversed(range(1, len(first))):
            rest = self.lark.rule(f"{comma} {item(first[place])} {rest}") + "?" * (place >= least)
        return f"({item(first[0])} {rest} {self._last_comma(comma)}){'?' * (not least)}"

    def _options(self, node: Json) -> Iterator[str]:
        lark, notation = self.lark, self._notation
        values = finite_values(node)
        if values is not None:
            yield from (self.value(schema_of_value(value)) for value in values if isinstance(value, list | dict))
            if scalars := [self._exact(value) for value in values if not isinstance(value, list | dict)]:
                yield lark.regex(either(*scalars))
        elif node["type"] == "object":
            yield self._bracketed("{}", self._members(node))
        elif node["type"] == "array":
            items = self.items(node, self.value, self._comma)
            yield from (self._bracketed(pair, items) for pair in notation.array_brackets)
        elif node["type"] == "string":
            yield lark.terminal(quoted_string(node, notation))
        else:
            yield number_rule(lark, node, whole_floats=notation.loose)

    def _exact(self, value: str | float | None) -> str:
        if isinstance(value, str):
            return exact_string(value, self._notation)
        if value is None or isinstance(value, bool):
            return either(*_CONSTANTS[value][: 1 + self._notation.loose])
        return exact_number(value, whole_floats=self._notation.loose)

    def _bracketed(self, pair: str, inside: str) -> str:
        space = self.lark.space
        return f'"{pair[0]}" {space} {inside} {space if inside else ""} "{pair[1]}"'

    def _members(self, node: Json) -> str:
        lark, notation = self.lark, self._notation
        members = Members(node, self.root)
        colon = SPACE + ("[:=]" if notation.loose else ":")

        def member(key: str | None, schema: Any) -> str:
            if key is not None:
                name = lark.regex(exact_key(key, notation) + colon)
            else:  # never a listed key, which it could then repeat with any value
                taken = [exact_key(key, notation, every_escape=True) for key in (*members.listed, *properties_of(node))]
                excluded = f"& ~{rx(either(*taken))}" if taken else ""
                name = lark.terminal(f"(({any_key(members.names, notation)}) {excluded}) {rx(colon)}")
            return f"{name} {lark.space} {self.value(schema)}"

        if notation.any_order or members.is_map:
            return self.any_order(members, member, self._comma)
        return self._in_order(members, member)

    def _in_order(self, members: Members, member: Callable[[str | None, Any], str]) -> str:
        """Listed members in the schema's order, then any others. Built backwards, and so in linear size."""
        first = rest = ""  # what may follow before, and after, some member has been written
        if members.others is not False:
            other = self.lark.rule(member(None, members.others))
            rest = f"({self._comma} {other})*"
            first = f"({other} {rest})?"
        for key, schema in reversed(members.listed.items()):
            this, optional = self.lark.rule(member(key, schema)), key not in members.required
            first = self.lark.rule(f"{this} {rest} | {first}" if optional else f"{this} {rest}")
            rest = self.lark.rule(f"({self._comma} {this}){'?' * optional} {rest}")
        return first

    def _unique_items(self, node: Json, item: Callable[[Any], str], comma: str) -> str | None:
        """A rule for distinct items, if the schema lists them."""
        listed = [listed_values(branch) for branch in branches(node.get("items", True), self.root)]
        values = {dumps(value): value for some in listed for value in some or ()}
        if None in listed or "prefixItems" in node or not 0 < len(values) <= _MAX_UNIQUE_VALUES:
            return None
        keys = KeySet(values, [], has_others=False)
        keys.complete = f"bit_count_ge(_, {int(node.get('minItems', 0))})"
        keys.has_room = f"bit_count_lt(_, {min(int(node.get('maxItems', len(values))), len(values))})"
        return self._permutations({key: item({"const": value}) for key, value in values.items()}, keys, comma)

    def _permutations(self, rules: Mapping[str | None, str], keys: KeySet, comma: str) -> str:
        lark = self.lark
        start, one, more = lark.reserve(), lark.reserve(), lark.reserve()
        lark.define(one, (f"{rule} {keys.after(key, more)}" for key, rule in rules.items()), parametric=True)
        ends = [f'{self._last_comma(comma)} "" %if {keys.complete}', f"{comma} {one}::_ %if {keys.has_room}"]
        lark.define(more, ends, parametric=True)
        lark.define(start, [f'"" %if {keys.complete}', f"{one}::_"], parametric=True)
        return f"{start}::0x0"

    def _repeated(self, item: str, comma: str, least: int, most: float | None) -> str:
        more = f"({comma} {item}){_counts(least, most, 1)}" if most != 1 else ""
        return f"({item} {more} {self._last_comma(comma)}){'?' * (not least)}"

    def _last_comma(self, comma: str) -> str:
        return f'({self.lark.space} ",")?' if comma and self._notation.loose else ""


def finite_values(node: Json) -> list[Any] | None:
    """All the values of one of `Values.branches`, if it lists them or is a boolean or null."""
    values = listed_values(node)
    if values is None and node["type"] in ("boolean", "null"):
        return [True, False] if node["type"] == "boolean" else [None]
    return values


def _counts(least: int, most: float | None, written: int) -> str:
    return f"{{{max(least - written, 0)},{'' if most is None else int(most) - written}}}"


def check_keywords(schema: Json) -> None:
    """Has llguidance check the schema's shape, and name any keyword that no grammar enforces."""
    lark = Lark()
    lark.check(lark.json(without(schema, "uniqueItems", "propertyNames")))
