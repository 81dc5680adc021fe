"""A model's chat template: conversations to prompts, and raw output back to replies."""

from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from ingle.chat.data import Json, dumps, plain_copy
from ingle.chat.dialects import DIALECTS, THINK, Dialect
from ingle.chat.history import adapt, with_tool_prompt
from ingle.chat.messages import Messages, read_messages
from ingle.chat.parser import ReplySyntax, parse_whole
from ingle.chat.sandbox import MAX_PROMPT_CHARACTERS, SandboxedTemplate, TemplateLimitError
from ingle.chat.tools import Offer, Tool, read_tools
from ingle.chat.traits import Traits
from ingle.errors import InvalidRequestError, TemplateError
from ingle.reply import Reply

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
        self.traits = Traits(self._run, self.source, special_tokens, find_dialect(dialect))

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
        return parse_whole(self.syntax_after(prompt, Offer(offered)), output)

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
        refusals = []
        for strict, describe_tools in ((False, False), (True, False), (True, True))[: 3 if tools else 2]:
            messages = plain_copy("messages", history, protect)
            for message, original in zip(messages, history, strict=True):
                if message["role"] == "assistant":
                    message.update({key: original[key] for key in ("content", "reasoning_content") if key in original})
            listed = plain_copy("tools", [_for_template(tool, strict) for tool in tools.values()], protect)
            if listed and (describe_tools or not self.traits.lists_tools):
                messages, listed = with_tool_prompt(messages, listed, self.traits.dialect), []
            extra = {
                name: value if callable(value) or name.endswith("_token") else plain_copy(name, value, protect)
                for name, value in arguments.items()
            }
            try:
                adapted = adapt(messages, self.traits, strict, asks=arguments.get("add_generation_prompt", True))
                return self._run(adapted, listed or self.traits.no_tools, True, extra)
            except TemplateLimitError:
                raise
            except TemplateError as error:
                refusals.append(error)
        raise refusals[0]

    def syntax_after(self, prompt: str, offer: Offer, verbatim: bool = False, thinking: bool = False) -> ReplySyntax:
        """`<think>` is read from any model, but may precede a constrained answer only if reasoning is expected."""
        dialect = self.traits.dialect
        if dialect.lead and prompt.endswith(dialect.opening) and self.traits.text_opener:
            return ReplySyntax(dialect, offer, verbatim=verbatim, text_opener=self.traits.text_opener)
        reasoning = self.traits.reasoning or (THINK if thinking or not (verbatim or offer.required) else None)
        tail = prompt[-256:].rstrip()
        if reasoning and tail.endswith(reasoning.open):
            return ReplySyntax(dialect, offer, reasoning, "open", verbatim)
        if reasoning and tail.endswith(reasoning.close):
            return ReplySyntax(dialect, offer, reasoning, "closed", verbatim)
        return ReplySyntax(dialect, offer, reasoning, "none", verbatim)

    @cached_property
    def _compiled(self) -> SandboxedTemplate:
        return SandboxedTemplate(self.source)

    def _run(
        self, messages: list[Json], tools: list[Json] | None, add_generation_prompt: bool, extra: Json | None = None
    ) -> str:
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
        return self._compiled.render(variables | (extra or {}))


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
