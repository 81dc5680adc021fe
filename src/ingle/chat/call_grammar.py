"""The grammar of tool calls: a dialect's patterns, with each hole narrowed by the tool's schema.

It admits what the parser reads as a valid call, in every spelling, and nothing that the parser would read otherwise.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from ingle.base.errors import GrammarError
from ingle.chat.calls import ARGUMENT_KEYS, NAME_KEYS
from ingle.chat.data import Json, dumps
from ingle.chat.dialects import HARMONY, PYTHON_TAG, Dialect, atoms, split, units
from ingle.chat.lark import SPACE, InsideString, Lark, spaced, text
from ingle.chat.literals import LOOSE_JSON, PYTHON, UNORDERED_JSON
from ingle.chat.regexes import either, literal
from ingle.chat.schemas import enforceable, without
from ingle.chat.string_grammar import exact_string
from ingle.chat.tag_grammar import Continuations, FlatArguments, NestedArguments
from ingle.chat.tools import Offer, Tool
from ingle.chat.value_grammar import UNENFORCEABLE, Values, check_keywords
from ingle.engine.constraints import HANDS_BACK

_SIZES = ("minLength", "maxLength", "minItems", "maxItems", "minimum", "maximum", "multipleOf")
_MAY_REQUIRE = ("required", "minProperties", "$ref", "allOf", "anyOf", "oneOf", "const", "enum")
_ID = r"[A-Za-z0-9_-]{1,64}"
_CHANNEL = spaced(["<|channel|>"]) + SPACE + "(?:commentary|analysis)"
_HARMONY_LEAD = f"(?:{_CHANNEL}{SPACE}){{0,2}}{literal('to=functions.')}"
_HARMONY_REST = rf"(?:{SPACE}{_CHANNEL})?(?:{SPACE}{literal('<|constrain|>')})?(?:{SPACE}(?:json|code))?{SPACE}"


class CallGrammar:
    """All of a turn's calls, and then `ending`. With `hands_back`, free text follows once they are closed."""

    def __init__(self, lark: Lark, dialect: Dialect, offer: Offer, hands_back: bool = False, ending: str = "") -> None:
        self._lark, self._dialect, self._tools = lark, dialect, list(offer.tools.values())
        space = lark.space
        self.after_lead = lark.reserve()  # one call from its first hole, and all that follows it
        self.whole = lark.rule(f"{self._lead()} {self.after_lead}")

        close = self._literal(atoms(dialect.close))
        hands_back &= offer.parallel
        done = lark.rule(space, f'capture="{HANDS_BACK}"') if hands_back else space
        more = ['""']
        if offer.parallel:
            more += self._further_calls(close)
        after_closers = lark.choice([*(f"{space} {way}" for way in more), f"{space} {close} {ending} {done}"])
        # A call is whole without its closers, so any of them may be left out.
        cut_short = " ".join(f"({space} {text(atom)})?" for atom in dialect.closers)
        unclosed = [f"{cut_short} {space} {way}" for way in (*more, *([f"{close} {done}"] if close else []))]
        closed = f"{space} {' '.join(f'{text(atom)} {space}' for atom in dialect.closers[:-1])}"
        closed = f"{closed} {text(dialect.closers[-1])} {after_closers}" if dialect.closers else after_closers
        self._then = Continuations(after_closers, self.after_lead if offer.parallel else None)

        calls = self._calls()
        if dialect.tags and not dialect.tags.nests:  # the arguments' own rule goes on to the closers
            lark.define(self.after_lead, [calls])
        else:
            endings = lark.choice([closed] if dialect.tags else [closed, *unclosed])
            lark.define(self.after_lead, [f"{calls} {endings}"])

    def _lead(self) -> str:
        """All before the first hole, or as much of it as the parser needs."""
        lark, dialect = self._lark, self._dialect
        if dialect is HARMONY:
            return lark.regex(_HARMONY_LEAD)
        if not dialect.lead:
            return f"({text(PYTHON_TAG)} {lark.space})?"
        leads = lark.regex(either(*(spaced([each, *dialect.lead_after(each)]) for each in dialect.triggers)))
        return f"{self._header()} {leads}"

    def _header(self) -> str:
        if not self._dialect.header:
            return ""
        before, after = (self._literal(atoms(part)) for part in self._dialect.header.split("«name»"))
        name = self._lark.regex(either(*(literal(tool.name) for tool in self._tools)))
        return f"({before} {name} {after} {self._lark.space})?"

    def _further_calls(self, close: str) -> Iterator[str]:
        lark, dialect = self._lark, self._dialect
        if not dialect.lead:
            yield f'(";" {lark.space})? {self.after_lead}'
        elif dialect is HARMONY or dialect.header:
            yield f"{''.join(f'{text(unit)} {lark.space} ' for unit in units(dialect.separator or ''))} {self.whole}"
        else:
            if dialect.separator is not None:
                yield f"{self._literal(dialect.next_lead)} {self.after_lead}"
            if close or dialect.separator is None:
                yield f"{close} {lark.space} {self.whole}"

    def _calls(self) -> str:
        """One call, from its first hole to its last."""
        lark, dialect = self._lark, self._dialect
        arguments = {tool.name: self._arguments(tool) for tool in self._tools}
        if dialect is HARMONY:
            rest = lark.regex(_HARMONY_REST + literal("<|message|>"))
            return lark.choice(f"{text(name)} {rest} {lark.space} {rule}" for name, rule in arguments.items())
        pieces = split(dialect.call)[1:-1]
        holes = {"id": f"({text(dialect.id_marker)} {lark.regex(_ID)})?", "index": lark.regex(_ID)}

        def filled(pieces: list[str], **more: str) -> str:
            parts = [self._literal(atoms(p)) if place % 2 else (holes | more)[p] for place, p in enumerate(pieces)]
            return " ".join(f"{lark.space} {part}" for part in parts if part)

        if "object" in pieces[::2]:
            return filled(pieces, object=self._object(arguments))
        first = 2 * pieces[::2].index("name")
        calls = (filled(pieces[first:], name=text(name), arguments=rule) for name, rule in arguments.items())
        return f"{filled(pieces[:first])} {lark.choice(calls)}"

    def _object(self, arguments: dict[str, str]) -> str:
        """JSON that holds the name and the arguments, in either order, and perhaps a type and an id."""
        lark, dialect, space = self._lark, self._dialect, self._lark.space
        quotes = ['"', "'", ""] if dialect.lead else ['"', "'"]

        def key(*patterns: str) -> str:
            return f"{lark.regex(either(*(q + either(*patterns) + q for q in quotes)) + SPACE + ':')} {space}"

        name_key = key(literal(dialect.keys[0]), *NAME_KEYS)
        arguments_key = key(literal(dialect.keys[1]), *ARGUMENT_KEYS)
        label = lark.regex(either(*(f"{quote}{_ID}{quote}" for quote in "\"'"), "0|[1-9][0-9]{0,8}"))
        extra = f"{key('type', '[a-z_]{0,16}id' if dialect.lead else 'id')} {label}"
        comma = f'{space} "," {space}'
        start = lark.rule(f'"{{" {space} ({extra} {comma}){{0,2}}')
        between = lark.rule(f"{comma} ({extra} {comma}){{0,2}}")
        end = lark.rule(f'({comma} {extra}){{0,2}} ({space} ",")? {space} "}}"')
        named, nameless, alone = [], [], []
        for tool in self._tools:
            name = lark.regex(exact_string(tool.name, LOOSE_JSON, plain=tool.name.replace("/", "")))
            named.append(f"{name} {between} {arguments_key} {arguments[tool.name]}")
            nameless.append(f"{arguments[tool.name]} {between} {name_key} {name}")
            if dialect.lead and not any(tool.parameters.get(key) for key in _MAY_REQUIRE):
                alone.append(f'"{{" {space} {name_key} {name} {space} "}}"')
        call = lark.rule(f"{start} ({name_key} {lark.choice(named)} | {arguments_key} {lark.choice(nameless)}) {end}")
        return lark.choice([call, f"{start} {key('function')} {call} {end}", *alone])

    def _arguments(self, tool: Tool) -> str:
        schema = _enforced_schema(dumps(tool.parameters), tool.name, tool.strict, self._dialect)
        rule = _arguments_rule(self._lark, self._dialect, schema, tool.strict, self._then)
        if "«object»" in self._dialect.call:
            with suppress(GrammarError):  # as in OpenAI's API, from which some models have learned
                wrapped = Values(InsideString(self._lark), schema, UNORDERED_JSON, strict=True).value(schema)
                return self._lark.rule(f'{rule} | "\\"" {wrapped} "\\""')
        return rule

    def _literal(self, parts: list[str]) -> str:
        return self._lark.regex(spaced(parts)) if parts else ""


def _arguments_rule(lark: Lark, dialect: Dialect, schema: Json, strict: bool, then: Continuations) -> str:
    values = Values(lark, schema, dialect.notation, strict)
    if dialect.tags and dialect.tags.nests:
        return NestedArguments(values, dialect.tags).rule()
    if dialect.tags:
        return FlatArguments(values, dialect, then).rule()
    return values.keywords() if dialect.notation is PYTHON else values.value(schema)


@lru_cache(maxsize=2048)  # an agent's tools outlast any one offer of them
def _enforced_schema(parameters: str, name: str, strict: bool, dialect: Dialect) -> Json:
    """The tool's schema or, unless it is strict, as much of it as can be enforced."""
    exact = enforceable({"type": "object"} | json.loads(parameters))
    if exact.get("properties") == {}:
        exact = {"additionalProperties": False} | exact
    for schema in _loosenings(exact):
        try:
            check_keywords(schema)
            trial = Lark()
            trial.check(_arguments_rule(trial, dialect, schema, strict, Continuations('""', None)))
        except UNENFORCEABLE as error:
            if strict:
                raise GrammarError(f"strict tool {name!r}: {error}") from error
        else:
            return schema
    return {"type": "object"}


def _loosenings(schema: Json) -> Iterator[Json]:
    yield schema
    yield (schema := schema | {"x-guidance": {"lenient": True, "coerce_one_of": True}})
    for keywords in (("pattern", "patternProperties", "propertyNames"), _SIZES):
        yield (schema := without(schema, *keywords))
