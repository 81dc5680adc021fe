"""One model's way from messages and options to prompt tokens, a reply parser and a constraint."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from ingle.base.errors import TemplateError
from ingle.base.options import Options
from ingle.chat.answers import answer_grammar, for_answer, with_schema_shown
from ingle.chat.data import plain_copy
from ingle.chat.lark import Lark
from ingle.chat.messages import Messages, read_messages
from ingle.chat.parser import Parser, ReplyParser, ReplySyntax
from ingle.chat.shield import Shield
from ingle.chat.stages import markers_of, plan_reply
from ingle.chat.tools import read_choice, read_tools
from ingle.engine.constraints import Constraint, Stage, StagedConstraint, Vocabulary
from ingle.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from ingle.chat.template import ChatTemplate

_ANY_QUESTION = f"Question{os.urandom(12).hex()}"  # which no system message contains


@dataclass(frozen=True)
class PreparedChat:
    """Each choice takes its own parser and constraint."""

    token_ids: list[int]
    new_parser: Callable[[], Parser]
    new_constraint: Callable[[], Constraint | None]
    preamble_length: Callable[[], int]  # of the leading tokens that come from the system message and tools alone
    template_time: float
    tokenize_time: float


class ChatFormat:
    """Cheap to build, and thread-safe. A missing or broken template is an error only when it is used."""

    def __init__(
        self, tokenizer: Tokenizer, template_source: str | None, dialect: str | None, tool_source: str | None = None
    ) -> None:
        """`tool_source` is a second template, which some files have for conversations in which tools are offered."""
        self._tokenizer = tokenizer
        self._source, self._tool_source = template_source, tool_source
        self._dialect = dialect
        self._vocabulary = lru_cache(maxsize=4)(partial(Vocabulary, tokenizer))
        self._plan_reply = lru_cache(maxsize=16)(plan_reply)  # an agent offers the same tools turn after turn

    @cached_property
    def template(self) -> ChatTemplate:
        return self._load(self._source or self._tool_source)

    @cached_property
    def _tool_template(self) -> ChatTemplate:
        return self._load(self._tool_source) if self._tool_source else self.template

    def _load(self, source: str | None) -> ChatTemplate:
        from ingle.chat.template import ChatTemplate  # `complete` has no use for Jinja

        if not source:
            raise TemplateError(
                "this model file has no chat template: load it with chat_template= (Jinja source, or 'chatml'), "
                "or use complete() with a prompt of your own"
            )
        tokenizer = self._tokenizer
        bos, eos = (self._text_of(token) for token in (tokenizer.bos_id, tokenizer.eos_id))
        return ChatTemplate(source, bos, eos, dialect=self._dialect, special_tokens=tokenizer.special_tokens)

    def prepare(self, messages: Messages, options: Options) -> PreparedChat:
        return self.prepare_history(read_messages(messages), options)

    def prepare_history(self, history: list[dict[str, Any]], options: Options) -> PreparedChat:
        """For messages as `read_messages` gives them."""
        started = time.perf_counter()
        tools = read_tools(options.tools)
        offer = read_choice(tools, options.tool_choice, options.parallel_tool_calls)
        template, arguments = self._tool_template if tools else self.template, _arguments(options)
        history = history if offer.required else with_schema_shown(history, options)
        prompt = template.prompt(history, tools, arguments, self._shield.protect)
        verbatim = any(option is not None for option in (options.schema, options.regex, options.grammar))
        syntax = template.syntax_after(prompt, offer, verbatim, bool(options.thinking), arguments)
        if options.thinking is False and syntax.reasoning and syntax.prompt_end == "open":
            prompt += syntax.reasoning.pad + syntax.reasoning.close  # the template has no switch
            syntax = replace(syntax, prompt_end="closed")
        budget = options.reasoning_budget
        if options.thinking is False and template.traits.reasoning:
            budget = 0 if syntax.prompt_end == "none" else None
        rendered = time.perf_counter()
        token_ids = self._encode(prompt)

        def preamble_length() -> int:
            system = list(takewhile(lambda message: message["role"] == "system", history))
            if not (system or tools):
                return 0
            question = {"role": "user", "content": _ANY_QUESTION}
            with suppress(TemplateError):
                other_prompt = template.prompt([*system, question], tools, arguments, self._shield.protect)
                text, found, _ = other_prompt.partition(_ANY_QUESTION)
                preamble = self._encode(text)[:-1]  # the last token could merge with the user's first word
                return len(preamble) if found and token_ids[: len(preamble)] == preamble else 0
            return 0

        @cache  # and not before it is needed, so that counting tokens compiles no grammar
        def planned_constraint() -> Callable[[], Constraint | None]:
            return self._constrain_reply(syntax, options, budget)

        def new_constraint() -> Constraint | None:
            make = planned_constraint()
            return make()

        return PreparedChat(
            token_ids,
            new_parser=lambda: for_answer(ReplyParser(syntax), options),
            new_constraint=new_constraint,
            preamble_length=preamble_length,
            template_time=rendered - started,
            tokenize_time=time.perf_counter() - rendered,
        )

    def _encode(self, prompt: str) -> list[int]:
        token_ids, bos = self._tokenizer.encode_parts(self._shield.parts(prompt)), self._tokenizer.bos_id
        lacks_bos = self._tokenizer.add_bos and token_ids[:1] != [bos]
        return [bos, *token_ids] if lacks_bos and bos is not None else token_ids

    def constrain_completion(self, options: Options) -> Callable[[], Constraint | None]:
        if (answer := answer_grammar(options)) is None:
            return lambda: None
        vocabulary = self._vocabulary(None)
        grammar = vocabulary.compile(Lark().grammar("@answer", answer.lark))
        return partial(StagedConstraint, vocabulary, Stage(grammar, space_is_layout=answer.is_json))

    def _constrain_reply(
        self, syntax: ReplySyntax, options: Options, budget: int | None
    ) -> Callable[[], Constraint | None]:
        if budget is None and not syntax.verbatim and not options.tools:
            return lambda: None
        spelled = "\0".join(markers_of(syntax))
        vocabulary = self._vocabulary(frozenset(text for text in self._tokenizer.special_tokens if text in spelled))
        calls_barred = bool(options.tools) and not syntax.offer.tools
        start = self._plan_reply(vocabulary, syntax, answer_grammar(options), budget, calls_barred)
        return partial(StagedConstraint, vocabulary, start) if start.grammar or start.exits else lambda: None

    @cached_property
    def _shield(self) -> Shield:
        return Shield(self._tokenizer.special_tokens)

    def _text_of(self, token: int | None) -> str:
        return "" if token is None else self._tokenizer.token_bytes(token).decode(errors="replace")


def detached(options: Options) -> Options:
    """The options with their own copy of the data that the caller could still change."""
    copies = plain_copy("tools", [None if callable(tool) else tool for tool in options.tools])
    return replace(
        options,
        tools=[tool if callable(tool) else copy for tool, copy in zip(options.tools, copies, strict=True)],
        tool_choice=plain_copy("tool_choice", options.tool_choice),
        schema=plain_copy("schema", options.schema) if isinstance(options.schema, Mapping) else options.schema,
        template_args={
            name: value if callable(value) else plain_copy(name, value) for name, value in options.template_args.items()
        },
    )


def _arguments(options: Options) -> dict[str, Any]:
    """`template_args`, with `thinking` under each name that templates know it by."""
    switches: dict[str, Any] = {}
    if options.thinking is not None:
        switches = {"enable_thinking": options.thinking, "thinking": options.thinking}
    if options.thinking is False:
        switches["thinking_budget"] = 0
    return switches | dict(options.template_args)
