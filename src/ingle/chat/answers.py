"""What a request's `schema`, `regex` or `grammar` does to the prompt, the constraint and the reply's text."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ingle.base.errors import GrammarError
from ingle.base.options import Options
from ingle.base.reply import Event
from ingle.chat.data import Json, dumps
from ingle.chat.depth import check_lark
from ingle.chat.lark import Lark, bounded
from ingle.chat.literals import JSON
from ingle.chat.parser import Parser
from ingle.chat.schemas import enforceable, read_schema, without
from ingle.chat.value_grammar import UNENFORCEABLE, Values, check_keywords

_LINE_BREAK = re.compile(r"(,?)[ \t]*[\r\n][ \t\r\n]*")


class Answer(NamedTuple):
    """The grammar of a reply's text."""

    lark: str
    is_json: bool = False


def answer_grammar(options: Options) -> Answer | None:
    if options.schema is not None:
        return Answer(_schema_grammar(dumps(read_schema(options.schema))), is_json=True)
    if options.regex is not None:
        from llguidance import regex_to_lark

        pattern = bounded("regex", options.regex)
        return Answer(f"start: /{regex_to_lark(pattern, 'dw')}/" if pattern else 'start: ""')
    if options.grammar is None:
        return None
    from llguidance.gbnf_to_lark import any_to_lark, is_lark_syntax

    source = re.sub(r"\r\n?", "\n", bounded("grammar", options.grammar).removeprefix("\ufeff"))
    try:
        source = any_to_lark((source if is_lark_syntax(source) else _joined_alternatives(source)) + "\n")
    except Exception as error:  # the converter raises plain Exception
        raise GrammarError(f"the grammar is neither Lark with a `start` rule nor valid GBNF: {error}") from error
    check_lark(source)
    return Answer(source)


def _joined_alternatives(gbnf: str) -> str:
    """GBNF in which no line begins with `|`, where llguidance would take the rule to have ended."""
    quoted = r""""(?:[^"\\]|\\.)*+"|\[(?:[^\]\\]|\\.)*+\]"""
    gap = r"(?:\s|#[^\n]*+)++"
    return re.sub(rf"{quoted}|{gap}(\|)?", lambda found: " |" if found[1] else found[0], gbnf)


@lru_cache(maxsize=16)
def _schema_grammar(schema_json: str) -> str:
    schema = enforceable(json.loads(schema_json))
    check_keywords(schema)

    def checked(rule: Callable[[Values], str]) -> str:
        lark = Lark()
        start = f"{lark.space} {rule(Values(lark, schema, JSON, strict=False))} {lark.regex(r'[\r\n]{1,2}')}?"
        lark.check(start)
        return lark.source(start)

    try:
        return checked(lambda values: values.value(schema))
    except UNENFORCEABLE:  # ours takes more rules, so it may be too deep where llguidance's own is not
        return checked(lambda values: values.in_plain_json(schema))


def with_schema_shown(history: list[Json], options: Options) -> list[Json]:
    """The history with the schema after the last user message, so that all before that message stays cached."""
    if options.schema is None or not options.show_schema:
        return history
    schema = read_schema(options.schema)
    if not without(schema, "type", "title", "$schema", "additionalProperties"):  # any JSON, which the prompt explains
        return history
    lead = "When you answer without a tool, reply" if options.tools else "Reply"
    note = f"{lead} with JSON that fits this schema:\n{dumps(schema)}"
    asked = [place for place, message in enumerate(history) if message["role"] == "user"]
    if not asked:
        return [*history, {"role": "user", "content": note}]
    question = history[asked[-1]]
    return [
        *history[: asked[-1]],
        question | {"content": f"{question['content']}\n\n{note}"},
        *history[asked[-1] + 1 :],
    ]


def for_answer(parser: Parser, options: Options) -> Parser:
    return parser if options.schema is None else _OneLine(parser)


class _OneLine:
    """Puts a parser's text, which is JSON, on one line. The model lays it out as it likes."""

    def __init__(self, parser: Parser) -> None:
        self._parser = parser
        self._last = ""  # the last character given out
        self._held = ""  # white space, which is dropped if it turns out to belong to a line break

    def push(self, text: str) -> list[Event]:
        return self._joined(self._parser.push(text))

    def finish(self, truncated: bool) -> list[Event]:
        return self._joined(self._parser.finish(truncated))

    def _joined(self, events: list[Event]) -> list[Event]:
        events = [replace(event, text=self._join(event.text)) if event.kind == "text" else event for event in events]
        return [event for event in events if event.kind != "text" or event.text]

    def _join(self, text: str) -> str:
        """A string holds no bare line break, so every one is between values."""
        text = self._held + text if self._last else text.lstrip(" \t\r\n")
        body = text.rstrip(" \t\r\n")
        self._held = text[len(body) :]
        joined = _LINE_BREAK.sub(lambda found: ", " if found[1] else "", self._last + body)[len(self._last) :]
        self._last = joined[-1:] or self._last
        return joined
