"""A model's chat template: conversations to prompts, and raw output back to replies."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

from ingle.base.errors import InvalidRequestError, TemplateError
from ingle.base.reply import Reply
from ingle.chat.data import Json, dumps, plain_copy
from ingle.chat.dialects import DIALECTS, Dialect, Reasoning
from ingle.chat.history import adapt, with_tool_prompt
from ingle.chat.messages import Messages, read_messages
from ingle.chat.parser import ReplySyntax, parse_whole
from ingle.chat.sandbox import MAX_PROMPT_CHARACTERS, SandboxedTemplate, TemplateLimitError
from ingle.chat.tools import Offer, Tool, read_tools
from ingle.chat.traits import Traits

_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class ChatTemplate:
    """Jinja source, or "chatml". It is compiled when first used, so a broken one raises `TemplateError` only then.

    `dialect` names the syntax of tool calls, in place of detecting it. `special_tokens`, the texts of the vocabulary's
    special tokens, help to detect it for a template that writes no calls.
    """

    def __init__(
        self,
        jinja_source: str,
        bos_token: str = "",
        eos_token: str = "",
        *,
        dialect: str | None = None,
        special_tokens: Collection[str] = (),
    ) -> None:
        if not isinstance(jinja_source, str):
            raise InvalidRequestError(f"a chat template must be a string, not a {type(jinja_source).__name__}")
        self.source = _CHATML if jinja_source == "chatml" else jinja_source.removeprefix("\ufeff")
        self.bos_token = bos_token
        self.eos_token = eos_token
        self.traits = traits = Traits(self._run, self.source, special_tokens, find_dialect(dialect), {})
        self._traits_with = lru_cache(maxsize=8)(lambda *words: traits.under(dict(words)) if words else traits)

    @property
    def dialect(self) -> str:
        """The name of the syntax in which tool calls are read."""
        self._compiled  # noqa: B018  # a broken template is an error here too
        return self.traits.dialect.name

    def render(
        self,
        messages: Messages,
        tools: Sequence[Any] | None = None,
        add_generation_prompt: bool = True,
        **template_args: Any,
    ) -> str:
        """The prompt. What the template would refuse or lose is first reshaped into what it accepts."""
        arguments = template_args | {"add_generation_prompt": add_generation_prompt}
        return self.prompt(read_messages(messages), read_tools(tools), arguments)

    def parse(self, output: str, tools: Sequence[Any] | None = None, **template_args: Any) -> Reply:
        """The `text`, `reasoning` and `tool_calls` in output that follows the generation prompt, less the end token."""
        offered = read_tools(tools)
        prompt = self.prompt(read_messages("Hello"), offered, template_args)
        return parse_whole(self.syntax_after(prompt, Offer(offered), arguments=template_args), output)

    def prompt(
        self,
        history: list[Json],
        tools: Mapping[str, Tool],
        arguments: Mapping[str, Any],
        protect: Callable[[str], str] = str,
    ) -> str:
        """Renders checked messages and tools, with `protect` applied to all text but the model's own."""
        if reserved := arguments.keys() & {"messages", "tools"}:
            raise InvalidRequestError(f"template_args cannot set {' or '.join(sorted(reserved))}")
        if sum(len(message["content"]) for message in history) > MAX_PROMPT_CHARACTERS:
            raise InvalidRequestError(f"the messages are longer than {MAX_PROMPT_CHARACTERS} characters")
        self._compiled  # noqa: B018  # probes would take a syntax error for a refusal
        traits = self._traits_for(arguments) if tools else self.traits
        if tools and traits.unread_calls:
            raise TemplateError(
                f"the chat template writes tool calls in a form that cannot be read: {traits.unread_calls[:200]!r}. "
                "Offer no tools, or load the model with another chat_template= or with dialect="
            )
        refusals = []
        for strict, describe_tools in ((False, False), (True, False), (True, True))[: 3 if tools else 2]:
            messages = plain_copy("messages", history, protect)
            for message, original in zip(messages, history, strict=True):
                if message["role"] == "assistant":
                    message.update({key: original[key] for key in ("content", "reasoning_content") if key in original})
            listed = plain_copy("tools", [_for_template(tool, strict) for tool in tools.values()], protect)
            if listed and (describe_tools or not traits.lists_tools):
                messages, listed = with_tool_prompt(messages, listed, traits.dialect), []
            extra = {
                name: value if callable(value) or name.endswith("_token") else plain_copy(name, value, protect)
                for name, value in arguments.items()
            }
            try:
                adapted = adapt(messages, traits, strict, asks=arguments.get("add_generation_prompt", True))
                return self._run(adapted, listed or traits.no_tools, True, extra)
            except TemplateLimitError:
                raise
            except TemplateError as error:
                refusals.append(error)
        raise refusals[0]

    def syntax_after(
        self,
        prompt: str,
        offer: Offer,
        verbatim: bool = False,
        thinking: bool = False,
        arguments: Mapping[str, Any] | None = None,
    ) -> ReplySyntax:
        """`<think>` is read from any model, but may precede a constrained answer only if reasoning is expected."""
        traits = self._traits_for(arguments or {}) if offer.tools else self.traits
        dialect, reasoning = traits.dialect, traits.reasoning
        if dialect.lead and prompt.endswith(dialect.opening) and traits.text_opener:
            return ReplySyntax(dialect, offer, verbatim=verbatim, text_opener=traits.text_opener)
        if not reasoning and (thinking or not (verbatim or offer.required)):
            reasoning = traits.likely_reasoning
        if not reasoning:
            return ReplySyntax(dialect, offer, verbatim=verbatim)
        tail = prompt[-256:].rstrip()
        reasoning = _as_opened(reasoning, tail)
        syntax = ReplySyntax(dialect, offer, reasoning, verbatim=verbatim)
        if tail.endswith(reasoning.open):
            return replace(syntax, prompt_end="open")
        if reasoning.answer and tail.endswith(reasoning.answer):
            return replace(syntax, prompt_end="answer")
        # Where messages end alike, the marker that closes reasoning also closes the user's turn.
        closing = reasoning.open + reasoning.close + reasoning.resume if reasoning.resume else reasoning.close
        return replace(syntax, prompt_end="closed") if tail.endswith(closing) else syntax

    def _traits_for(self, arguments: Mapping[str, Any]) -> Traits:
        """A word that is passed to a template may choose among its syntaxes for calls."""
        words = {name: value for name, value in arguments.items() if isinstance(value, str) and value.isidentifier()}
        return self._traits_with(*sorted(item for item in words.items() if item[0] in self._compiled.variables))

    @cached_property
    def _compiled(self) -> SandboxedTemplate:
        return SandboxedTemplate(self.source)

    def _run(self, messages: list[Json], tools: list[Json] | None, add_generation_prompt: bool, extra: Json) -> str:
        variables = {
            "messages": messages,
            "tools": tools,
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
            "bos_token": self.bos_token,
            "eos_token": self.eos_token,
        }
        if {"functions", "datetime"} <= self._compiled.variables:  # an older convention for passing tools
            variables |= {"functions": dumps(tools or []), "datetime": datetime.now().strftime("%b %d %Y")}
        return self._compiled.render(variables | extra)


def _as_opened(reasoning: Reasoning, tail: str) -> Reasoning:
    """A prompt may choose an effort by opening a variant of the block, such as `<think_fast>`."""
    variant = re.search(rf"{re.escape(reasoning.open[:-1])}(\w+)>$", tail)
    if not variant or not reasoning.close.endswith(">"):
        return reasoning
    return replace(reasoning, open=variant[0], close=f"{reasoning.close[:-1]}{variant[1]}>")


def find_dialect(name: str | None) -> Dialect | None:
    found = next((dialect for dialect in DIALECTS if dialect.name == name), None)
    if name is not None and found is None:
        raise InvalidRequestError(f"dialect must be one of {', '.join(d.name for d in DIALECTS)}, not {name!r}")
    return found


def _for_template(tool: Tool, filled: bool) -> Json:
    function = tool.function
    if filled:
        parameters = {"type": "object", "properties": {}, "required": []} | tool.parameters
        function = function | {"description": function.get("description", ""), "parameters": parameters}
    return {"type": "function", "function": function}
