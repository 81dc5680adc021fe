"""Writing grammars in llguidance's Lark, and the grammar that a request's `schema`, `regex` or `grammar` asks for."""

import json
import re
from collections.abc import Iterable

from ingle.chat.data import Json
from ingle.chat.depth import check_lark, check_schema
from ingle.chat.schemas import enforceable, read_schema
from ingle.engine.constraints import grammar_error
from ingle.errors import GrammarError
from ingle.options import Options

MAX_GRAMMAR_CHARACTERS = 1 << 20  # for a regex, a grammar, or one schema as JSON

# One fixed layout makes punctuation and keys forced tokens, and leaves a small model no whitespace to loop in.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Masks then allow any tokens for fixed text, and the constraint decides how much of it to force.
_ANY_SPELLING = '%llguidance {"no_forcing": true}'


class Lark:
    """Each method adds a definition and gives its name."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def reserve(self) -> str:
        self._lines.append("")
        return f"r{len(self._lines) - 1}"

    def rule(self, body: str, reserved: str | None = None) -> str:
        name = reserved or self.reserve()
        self._lines[int(name[1:])] = f"{name}: {body}"
        return name

    def choice(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def terminal(self, body: str) -> str:
        self._lines.append(f"T{len(self._lines)}: {body}")
        return f"T{len(self._lines) - 1}"

    def shortest(self, terminal: str) -> str:
        """A rule that ends as soon as the terminal matches."""
        name = self.reserve()
        self._lines[-1] = f"{name}[lazy]: {terminal}"
        return name

    def json(self, schema: Json) -> str:
        return self.rule(f"%json {json_grammar(schema)}")

    def check(self, start: str) -> None:
        from llguidance import LLMatcher

        check_lark("\n".join(line for line in self._lines if ": %json " not in line))
        failed, messages = LLMatcher.validate_grammar_with_warnings(self.grammar(start))
        if failed:
            raise grammar_error(messages[0])

    def grammar(self, start: str, answer: str | None = None) -> str:
        """The whole grammar. `start` may refer to `answer`, itself in Lark, as @answer."""
        grammars = [{"lark_grammar": "\n".join([_ANY_SPELLING, f"start: {start}", *self._lines])}]
        if answer:
            grammars.append({"name": "answer", "lark_grammar": answer})
        return json.dumps({"grammars": grammars})


def text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False) if literal else ""


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def json_grammar(schema: Json) -> str:
    check_schema(schema)
    try:
        source = json.dumps(schema | {"x-guidance": _JSON_LAYOUT | schema.get("x-guidance", {})}, allow_nan=False)
    except ValueError as error:
        raise GrammarError(f"the schema is not JSON: {error}") from error
    return _bounded("a schema", source)


def answer_grammar(options: Options) -> str | None:
    """Lark for the text of the reply, if the options constrain it."""
    if options.schema is not None:
        return f"start: %json {json_grammar(enforceable(read_schema(options.schema)))}"
    if options.regex is not None:
        return f"start: {regex(_bounded('regex', options.regex)) if options.regex else text('')}"
    if options.grammar is None:
        return None
    from llguidance.gbnf_to_lark import any_to_lark

    source = re.sub(r"\r\n?", "\n", _bounded("grammar", options.grammar).removeprefix("\ufeff"))
    try:
        source = any_to_lark(source + "\n")
    except Exception as error:  # the converter raises plain Exception
        raise GrammarError(f"the grammar is neither Lark with a `start` rule nor valid GBNF: {error}") from error
    check_lark(source)
    return source


def _bounded(what: str, source: str) -> str:
    if len(source) > MAX_GRAMMAR_CHARACTERS:
        raise GrammarError(f"{what} has {len(source)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}")
    try:
        source.encode()
    except UnicodeEncodeError as error:
        raise GrammarError(f"{what} is not valid Unicode: character {error.start} is a surrogate") from None
    return source
