"""Writing grammars in llguidance's Lark.

Its lexer is greedy and never goes back: a terminal ends only at a byte that no live terminal can take. So no terminal
may run on past the end of another that is allowed at the same place, unless it admits all that could follow that one.
"""

import json
import re
from collections.abc import Iterable, Sequence

from ingle.base.errors import GrammarError
from ingle.chat.data import Json
from ingle.chat.depth import check_lark, check_schema
from ingle.chat.regexes import inside_string, literal
from ingle.engine.constraints import grammar_error, parser_limits

MAX_GRAMMAR_CHARACTERS = 1 << 20  # for a regex, a grammar, or one schema as JSON

ANY_TEXT = "/(?s:.*)/"
SPACE = r"[ \t\r\n]{0,64}"  # bounded, or a model that is refused its next word could stall in it for ever

_SOME_SPACE = r"[ \t\r\n]{1,64}"
# Masks then allow any tokens for fixed text, and the constraint decides how much of it to force.
_ANY_SPELLING = '%llguidance {"no_forcing": true}'
_TRACKED_KEYS = 64  # the bits of a rule's parameter


class Lark:
    """Each method adds a definition, unless it is there already, and gives its name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}
        self.space = self.regex(_SOME_SPACE) + "?"

    def reserve(self) -> str:
        self._lines.append("")
        return f"r{len(self._lines) - 1}"

    def define(self, reserved: str, options: Iterable[str], parametric: bool = False) -> str:
        body = " | ".join(options)
        if not body:
            raise GrammarError("the schema admits no value")
        self._lines[int(reserved[1:])] = f"{reserved}{'::_' * parametric}: {body}"
        return reserved

    def rule(self, body: str, attributes: str = "") -> str:
        return self._add("r", attributes and f"[{attributes}]", body)

    def choice(self, options: Iterable[str]) -> str:
        return self.define(self.reserve(), options)

    def terminal(self, body: str) -> str:
        return self._add("T", "", body)

    def regex(self, pattern: str) -> str:
        return self.terminal(rx(pattern))

    def shortest(self, body: str) -> str:
        """A terminal that ends, and ends all others, as soon as it matches."""
        return self.rule(self.terminal(body), "lazy")

    def json(self, schema: Json, spaced: bool = True) -> str:
        """llguidance's own grammar for a schema. It fixes the order of keys, and knows fewer spellings than ours."""
        check_schema(schema)
        layout: Json = {"whitespace_pattern": _SOME_SPACE} if spaced else {"whitespace_flexible": False}
        layout["json_allow_general_unicode_escapes"] = True
        try:
            source = json.dumps(schema | {"x-guidance": layout | schema.get("x-guidance", {})}, allow_nan=False)
        except ValueError as error:
            raise GrammarError(f"the schema is not JSON: {error}") from error
        return self.rule(f"%json {bounded('a schema', source)}")

    def check(self, start: str) -> None:
        from llguidance import LLMatcher

        check_lark("\n".join(line for line in self._lines if line.startswith("r") and ": %json " not in line))
        failed, messages = LLMatcher.validate_grammar_with_warnings(self.grammar(start), limits=parser_limits())
        if failed:
            raise grammar_error(messages[0])

    def source(self, start: str) -> str:
        return "\n".join([_ANY_SPELLING, f"start: {start}", *self._lines])

    def grammar(self, start: str, answer: str | None = None) -> str:
        """The whole grammar. `start` may refer to `answer`, itself in Lark, as @answer."""
        grammars = [{"lark_grammar": self.source(start)}]
        if answer:
            grammars.append({"name": "answer", "lark_grammar": answer})
        return json.dumps({"grammars": grammars})

    def _add(self, prefix: str, attributes: str, body: str) -> str:
        key = prefix, attributes, body
        if key not in self._names:
            self._names[key] = f"{prefix}{len(self._lines)}"
            self._lines.append(f"{self._names[key]}{attributes}: {body}")
        return self._names[key]


class InsideString(Lark):
    """Adds to another grammar the rules for JSON that is itself written inside a JSON string."""

    def __init__(self, lark: Lark) -> None:
        self._lines, self._names = lark._lines, lark._names
        self.space = super().terminal(rx(inside_string(_SOME_SPACE))) + "?"

    def terminal(self, body: str) -> str:
        def escaped(piece: re.Match[str]) -> str:
            return rx(inside_string(piece["regex"] or literal(json.loads(piece[0]))))

        # An escaped quote begins as an escaped line break does, so white space must not be a terminal apart from it.
        inner = re.sub(r'/(?P<regex>[^/]+)/|"(?:[^"\\]|\\.)*"', escaped, body)
        return super().terminal(f"{self.space} ({inner})")

    def json(self, schema: Json, spaced: bool = True) -> str:
        raise GrammarError("llguidance's own grammar cannot stand inside a string")


class KeySet:
    """Which of an object's keys have been written, as the bits of a rule's parameter. The required keys come first.

    An optional key past the last bit is not tracked, so it could be written twice.
    """

    def __init__(self, keys: Iterable[str], required: Sequence[str], has_others: bool) -> None:
        keys = sorted(keys, key=lambda key: key not in required)
        self._bits = {key: bit for bit, key in enumerate(keys[:_TRACKED_KEYS])}
        self._required = len(set(required))
        if self._required > _TRACKED_KEYS:
            raise GrammarError(f"an object whose keys come in any order can require at most {_TRACKED_KEYS} of them")
        # Conditions: whether the object may end, and whether it may have another member.
        self.complete = _all_set(0, self._required)
        self.has_room = "true" if has_others or len(keys) > _TRACKED_KEYS else f"not({_all_set(0, len(keys))})"

    def after(self, key: str | None, rule: str) -> str:
        """The end of an option that writes the key, or an unlisted one, and goes on to a parametric rule."""
        if key is None or key not in self._bits:
            return f"{rule}::_"
        return f"{rule}::set_bit({self._bits[key]}) %if bit_clear({self._bits[key]})"

    def completed_by(self, key: str | None) -> str:
        """The condition under which the key may be written last."""
        if key is None or key not in self._bits:
            return self.complete
        bit = self._bits[key]
        others = f"and({_all_set(0, min(bit, self._required))}, {_all_set(bit + 1, self._required)})"
        return f"and(bit_clear({bit}), {others})"


def _all_set(start: int, end: int) -> str:
    return f"is_ones([{start}:{end}])" if start < end else "ge(_, 0)"  # always true, and still uses the parameter


def text(string: str) -> str:
    return json.dumps(string, ensure_ascii=False) if string else ""


def rx(pattern: str) -> str:
    """A regex of our own making, which has no line break or escaped slash."""
    return f"/{pattern.replace('/', r'\x2f')}/" if pattern else '""'


def spaced(atoms: Iterable[str]) -> str:
    """A regex for the atoms with any white space between them, as the parser reads them."""
    return SPACE.join(map(literal, atoms))


def bounded(what: str, source: str) -> str:
    if len(source) > MAX_GRAMMAR_CHARACTERS:
        raise GrammarError(f"{what} has {len(source)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}")
    try:
        source.encode()
    except UnicodeEncodeError as error:
        raise GrammarError(f"{what} is not valid Unicode: character {error.start} is a surrogate") from None
    return source
