"""The grammar of arguments that are written between tags: all that `tags.py` reads as valid ones."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ingle.chat.data import Json, dumps
from ingle.chat.dialects import Dialect, Tags, atoms
from ingle.chat.lark import ANY_TEXT, SPACE, Lark, rx, spaced, text
from ingle.chat.number_grammar import exact_number
from ingle.chat.regexes import either, literal
from ingle.chat.schemas import schema_of_value
from ingle.chat.string_grammar import is_conditioned, raw_string
from ingle.chat.value_grammar import Members, Values, finite_values

_ANY_KEY = r'[^<>"\s/](?:[^<>"\n]*[^<>"\s])?'


class Continuations(NamedTuple):
    """Rules for what follows a call's arguments."""

    after_closers: str
    after_lead: str | None  # the rest of another call, if there may be one


class _Value(NamedTuple):
    """What may stand between an argument's tags."""

    strings: list[Json]  # free text, which only the markers after it can end
    listed_strings: list[str]  # regexes
    scalars: list[str]  # regexes for listed values that are no strings
    others: list[Json]


class _TagGrammar:
    def __init__(self, values: Values, tags: Tags) -> None:
        self._values, self._tags = values, tags
        self._lark: Lark = values.lark

    def _head(self, key: str | None, members: Members | None, is_string: bool) -> str:
        """A terminal's body for all between an argument's opener and its value."""
        parts = []
        for hole, following in self._tags.head:
            if hole == "type":
                string_type = text(self._tags.types[0])
                parts.append(string_type if is_string else f"({rx(_ANY_KEY)} & ~{string_type})")
            elif key is None:
                assert members
                taken = f"& ~{rx(either(*map(literal, members.listed)))}" if members.listed else ""
                parts.append(f"({rx(_ANY_KEY)} & {raw_string(members.names)} {taken})")
            else:
                parts.append(rx(" ?" + literal(key)))
            parts.append(rx(SPACE + spaced(following)))
        return " ".join(parts)

    def _sorted(self, schema: Any) -> _Value:
        found = _Value([], [], [], [])
        for branch in self._values.branches(schema, can_fall_back=False, is_bare=True):
            values = finite_values(branch)
            if values is None:
                (found.strings if branch["type"] == "string" else found.others).append(branch)
            for value in values or ():
                if isinstance(value, str):
                    found.listed_strings.append(self._listed_string(value))
                elif isinstance(value, list | dict):
                    found.others.append(schema_of_value(value))
                elif value is None or isinstance(value, bool):
                    found.scalars.append(SPACE + either(dumps(value), repr(value)) + SPACE)
                else:
                    found.scalars.append(SPACE + exact_number(value, whole_floats=True) + SPACE)
        return found

    def _listed_string(self, value: str) -> str:
        lead, end = self._tags.lead_pad, self._tags.end_pad
        lead = f"(?:{literal(lead)}){'?' * (not value.startswith(lead))}" if lead else ""
        end = f"(?:{literal(end)}){'?' * (not value.endswith(end))}" if end else ""
        return lead + either(literal(value), literal(self._tags.quoted(value))) + end

    def _free_text(self, node: Json, terminator: str) -> str:
        """A terminal's body for a string of the schema, with its padding. The reader ends it at `terminator`."""
        tags, body = self._tags, raw_string(node)
        if is_conditioned(node) and "maxLength" not in node:  # a counter and a negation make too large an automaton
            body = f"({body} & ~({ANY_TEXT} {rx(terminator)} {ANY_TEXT}))"
        padded = body
        if is_conditioned(node):  # padding may be left out only where the text itself could not be taken for it
            if tags.lead_pad:
                padded = f'("\\n" {padded} | {padded} & /([^\\n](?s:.*))?/)'
            if tags.end_pad:
                padded = f'({padded} "\\n" | {padded} & /((?s:.*)[^\\n])?/)'
        if not tags.cdata:
            return padded
        start, end = map(text, tags.cdata)
        return f"({padded} & ~({start} {ANY_TEXT}) | {start} {body} {end})"


class FlatArguments(_TagGrammar):
    """Arguments whose values are text or JSON.

    A string may contain its own closer, so its terminal runs on through the marker that follows: the next argument's
    opener, or the call's closers. Each way of going on is therefore a terminal of its own.
    """

    def __init__(self, values: Values, dialect: Dialect, then: Continuations) -> None:
        assert dialect.tags
        super().__init__(values, dialect.tags)
        self._then = then
        closers = dialect.closers
        self._opener, self._closer, self._end = map(spaced, (self._tags.opener, self._tags.closer(), closers))
        self._early_end = either("", *(spaced(closers[:count]) + SPACE for count in range(1, len(closers))))
        self._unclosed_end = f"{self._end}{SPACE}(?:{spaced(atoms(dialect.close))}{SPACE})?"
        self._unclosed_next = spaced([*closers, *dialect.next_lead]) if dialect.next_call_ends_value else None

    def rule(self) -> str:
        """The arguments and all that follows them."""
        roots = self._values.branches(self._values.root, can_fall_back=False)
        return self._lark.choice(self._object(Members(node, self._values.root)) for node in roots)

    def _object(self, members: Members) -> str:
        lark, keys, then = self._lark, members.key_set(), self._then
        opener, end = f"{lark.space} {lark.regex(self._opener)}", f"{lark.space} {lark.regex(self._end)}"
        # Parametric rules, by what has just been written: an opener, a value, its closer, or the call's closers.
        opened, valued, closed, ended = (lark.reserve() for _ in range(4))

        arguments = [f"{end} {then.after_closers} %if not({keys.has_room})"]
        for key, schema in members:
            value = self._sorted(schema)
            string_head, other_head = (lark.terminal(self._head(key, members, kind)) for kind in (True, False))
            arguments += [f"{way} {keys.after(key, valued)}" for way in self._delimited(value, string_head, other_head)]
            if not value.strings:
                continue
            body = self._text_body(value)
            for marker, following in ((self._opener, opened), (self._end, ended)):
                string = lark.shortest(f"{body} {rx(self._closer + SPACE + marker)}")
                arguments.append(f"{string_head} {string} {keys.after(key, following)}")
            last = lark.terminal(f"{body} {rx(either(self._closer + SPACE + self._early_end, self._unclosed_end))}")
            arguments.append(f"{string_head} {last} %if {keys.completed_by(key)}")
            if self._unclosed_next and then.after_lead:
                string = lark.shortest(f"{body} {rx(self._unclosed_next)}")
                arguments.append(f"{string_head} {string} {then.after_lead} %if {keys.completed_by(key)}")
        lark.define(opened, arguments, parametric=True)

        unclosed = [lark.regex(self._unclosed_end)]
        if self._unclosed_next and then.after_lead:
            unclosed.append(f"{lark.regex(self._unclosed_next)} {then.after_lead}")
        closings = [f"{lark.regex(self._closer)} {closed}::_", *(f"{way} %if {keys.complete}" for way in unclosed)]
        lark.define(valued, closings, parametric=True)

        early_end = f"{lark.space} {lark.regex(self._early_end)}?" if self._early_end != either("") else lark.space
        endings = [f"{way} %if {keys.complete}" for way in (f"{end} {then.after_closers}", early_end)]
        lark.define(closed, [f"{opener} {opened}::_ %if {keys.has_room}", *endings], parametric=True)

        resumed = f"{opener} {opened}::_ %if not({keys.complete})"
        lark.define(ended, [f"{then.after_closers} %if {keys.complete}", resumed], parametric=True)
        return f"{closed}::0x0"

    def _delimited(self, value: _Value, string_head: str, other_head: str) -> Iterator[str]:
        """Values that end by themselves, each with its head."""
        lark = self._lark
        if value.listed_strings and not value.strings:
            yield f"{string_head} {lark.regex(either(*value.listed_strings))}"
        if value.scalars:
            yield f"{other_head} {lark.regex(either(*value.scalars))}"
        for branch in value.others:
            yield f"{other_head} {lark.space} {self._values.value(branch)} {lark.space}"

    def _text_body(self, value: _Value) -> str:
        terminator = self._closer + SPACE + either(self._opener, self._end)
        options = [self._free_text(node, terminator) for node in value.strings]
        return self._lark.terminal(" | ".join([*options, *map(rx, value.listed_strings)]))


class NestedArguments(_TagGrammar):
    """Arguments that are closed by their own keys, and whose arrays and objects are made of more of them."""

    def __init__(self, values: Values, tags: Tags) -> None:
        super().__init__(values, tags)
        self._rules: dict[str, str] = {}  # by schema, which ties the knot of a recursive one

    def rule(self) -> str:
        roots = self._values.branches(self._values.root, can_fall_back=False)
        return self._lark.choice(self._members(node) or '""' for node in roots)

    def _members(self, node: Json) -> str:
        members = Members(node, self._values.root)
        return self._values.any_order(members, lambda key, schema: self._element(key, schema, members), "")

    def _children(self, node: Json) -> str:
        if (key := dumps(node)) not in self._rules:
            name = self._rules[key] = self._lark.reserve()
            if node["type"] == "object":
                inside = self._members(node)
            else:
                inside = self._values.items(node, lambda item: self._element(self._tags.item, item, None), "")
            self._lark.define(name, [inside or '""'])
        return self._rules[key]

    def _element(self, key: str | None, schema: Any, members: Members | None) -> str:
        """White space belongs to the terminal after it, so that it may also begin a string."""
        lark, tags, value = self._lark, self._tags, self._sorted(schema)
        opener = spaced(tags.opener)
        closer = spaced(tags.closer(key or "\0")).replace(literal("\0"), _ANY_KEY)
        closing = lark.regex(SPACE + closer)
        options = [lark.regex(either(*listed) + closer) for listed in (value.listed_strings, value.scalars) if listed]
        containers = [node for node in value.others if node["type"] in ("array", "object")]
        for node in value.strings:
            not_children = f"& ~{rx(f'{SPACE}{opener}(?s:.*)')}" if containers else ""
            options.append(lark.shortest(f"({self._free_text(node, closer)} {not_children}) {rx(closer)}"))
        options += [f"{self._children(node)} {closing}" for node in containers if tags.item or node["type"] == "object"]
        options += [f"{lark.space} {self._values.value(node)} {closing}" for node in value.others]
        head = lark.terminal(f"{rx(SPACE + opener)} {self._head(key, members, True)}")
        return lark.rule(f"{head} {lark.choice(options)}")
