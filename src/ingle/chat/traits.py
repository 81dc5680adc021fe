"""What a template accepts and how it writes calls, found by rendering small conversations through it."""

import re
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any, Literal

from ingle.base.errors import TemplateError
from ingle.chat import detection, framing
from ingle.chat.data import Json, dumps, plain_copy
from ingle.chat.dialects import ANALYSIS, HARMONY, Dialect, Reasoning, atoms
from ingle.chat.learning import CALLS, TOOLS
from ingle.chat.messages import REASONING_FIELDS
from ingle.chat.sandbox import TemplateLimitError

type Render = Callable[[list[Json], list[Json] | None, bool, Json], str]


_MAX_TURN_CHARACTERS = 8192
_THINKING_ON = {"enable_thinking": True, "thinking": True}


def _say(role: str, content: Any, **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


class Traits:
    """Each is probed when first needed, so a plain chat pays for almost none."""

    def __init__(
        self, render: Render, source: str, special_tokens: Collection[str], dialect: Dialect | None, arguments: Json
    ) -> None:
        self._arguments = arguments
        self._render = render
        self._source = source
        self._special_tokens = special_tokens
        self._chosen_dialect = dialect

    def under(self, arguments: Json) -> Traits:
        """The same template's traits when it is also given these variables."""
        return Traits(
            self._render, self._source, self._special_tokens, self._chosen_dialect, self._arguments | arguments
        )

    @cached_property
    def no_tools(self) -> list[Json] | None:
        """What to pass for no tools: some templates loop over them regardless."""
        question = [_say("user", "Question0")]
        return [] if not self._try(question, None) and self._try(question, []) else None

    @cached_property
    def needs_reasoning(self) -> bool:
        """Whether every assistant message must have reasoning, if only an empty one."""
        question, answer = _say("user", "Question0"), _say("assistant", "Answer0")
        plain, filled = ([question, answer | fields] for fields in ({}, {"reasoning_content": ""}))
        return not self._attempt(plain, self.no_tools, False) and bool(self._attempt(filled, self.no_tools, False))

    @cached_property
    def lists_tools(self) -> bool:
        return "Purpose0" in self._try([_say("user", "Question0")], TOOLS)

    @cached_property
    def system(self) -> bool:
        return "Rule0" in self._try([_say("system", "Rule0"), _say("user", "Question0")], self.no_tools)

    @cached_property
    def late_system(self) -> bool:
        turns = [("system", "Rule0"), ("user", "Question0"), ("assistant", "Answer0"), ("system", "Rule1")]
        text = self._try([*(_say(*turn) for turn in turns), _say("user", "Question1")], self.no_tools)
        return "Rule0" in text and "Rule1" in text

    @cached_property
    def system_before_result(self) -> bool:
        """False where the system prompt is written only into a user message that comes last."""
        return not self.results or "Rule0" in self._exchange(CALLS[:1], self.arguments, _say("system", "Rule0"))

    @cached_property
    def arguments(self) -> Literal["object", "string"] | None:
        """The form in which the template takes a call's arguments. None if it writes no calls."""
        forms: tuple[Literal["object", "string"], ...] = ("object", "string")
        return next((form for form in forms if "Value0" in self._exchange(CALLS[:1], form, results=False)), None)

    @cached_property
    def parallel(self) -> bool:
        text = self._exchange(CALLS, self.arguments, results=False)
        return "Value0" in text and "Value1" in text

    @cached_property
    def results(self) -> bool:
        """False too for a template that knows no tools and prints any role: its model never saw this one."""
        history = [_say("user", "Question0"), _say("assistant", "Answer0"), _say("stranger", "Result0")]
        if not self.lists_tools and not self.arguments and "stranger" in self._try(history, self.no_tools):
            return False
        return "Result0" in self._exchange(CALLS[:1], self.arguments)

    @cached_property
    def results_without_calls(self) -> bool:
        return self.results and "Result0" in self._exchange(CALLS[:1], None)

    @cached_property
    def any_id(self) -> bool:
        """False where ids must be nine letters or digits."""
        return bool(self._exchange([CALLS[0] | {"id": "call_of-another_provider"}], self.arguments, results=False))

    @cached_property
    def reasoning_as_part(self) -> bool:
        parts = [{"type": "thinking", "thinking": "Thought0"}, {"type": "text", "text": "Answer0"}]
        text = self._turn(_say("assistant", parts))
        return "Thought0" not in self._reasoned_turn and "Thought0" in text and "thinking" not in text

    def reads(self, field: str) -> bool:
        """Whether the template names a field."""
        return bool(re.search(rf"""["'.]{re.escape(field)}\b""", self._source))

    @cached_property
    def dialect(self) -> Dialect:
        return self._known_dialect or detection.dialect_of_markers(self._source, self._special_tokens)

    @cached_property
    def unread_calls(self) -> str:
        """A call as the template writes it, if no dialect reads it back."""
        return self._write_calls(CALLS[:1]) or "?" if self.arguments and not self._known_dialect else ""

    @cached_property
    def _known_dialect(self) -> Dialect | None:
        if self._chosen_dialect or not self.arguments:
            return self._chosen_dialect
        return detection.dialect_of_calls(self._write_calls, CALLS[: 1 + self.parallel], self._plain_reasoning)

    def _write_calls(self, calls: list[Json]) -> str:
        turn = self._turn(_calling(calls, self.arguments))
        return framing.calls_alone(self._plain_turn, turn, self._plain_reasoning, self._end_of_turn)

    @cached_property
    def text_opener(self) -> str:
        """Where the prompt ends with the opening of a call: what the model adds to it to write text instead."""
        before_text = self._plain_turn.partition("Answer0")[0]
        return before_text[len(self._header) :] if before_text.startswith(self._header) else ""

    @cached_property
    def reasoning(self) -> Reasoning | None:
        """None if the template has no reasoning."""
        return ANALYSIS if self.dialect is HARMONY else self._plain_reasoning

    @cached_property
    def likely_reasoning(self) -> Reasoning:
        return framing.likely_reasoning(self._special_tokens)

    @cached_property
    def _plain_reasoning(self) -> Reasoning | None:
        called = self._turn(_calling(CALLS[:1], self.arguments)) if self.arguments else ""
        found = framing.reasoning_of(self._source, self._header, self._plain_turn, self._reasoned_turn, called)
        if found or "thinking" in self._arguments or "thinking" not in self._source:
            return found
        return self.under(_THINKING_ON)._plain_reasoning

    @cached_property
    def _header(self) -> str:
        return self._try([_say("user", "Question0")], self._tools).rpartition("Question0")[2][:_MAX_TURN_CHARACTERS]

    @cached_property
    def _plain_turn(self) -> str:
        return self._turn(_say("assistant", "Answer0"))

    @cached_property
    def _reasoned_turn(self) -> str:
        return self._turn(_say("assistant", "Answer0", **dict.fromkeys(REASONING_FIELDS, "Thought0")))

    @cached_property
    def _end_of_turn(self) -> str:
        """The marker that ends an answer, for a template that leaves it out after the last."""
        if atoms(self._plain_turn.partition("Answer0")[2]):
            return ""
        history = [_say("user", "Question0"), _say("assistant", "Answer0"), _say("user", "Question1")]
        return "".join(atoms(self._try(history, self._tools).partition("Answer0")[2].partition("Question1")[0])[:1])

    def _turn(self, answer: Json) -> str:
        """All that follows the question."""
        text = self._try([_say("user", "Question0"), answer], self._tools, False)
        return text.rpartition("Question0")[2][:_MAX_TURN_CHARACTERS]

    def _exchange(self, calls: list[Json], form: str | None, *first: Json, results: bool = True) -> str:
        history = [*first, _say("user", "Question0"), _calling(calls, form) if form else _say("assistant", "Answer0")]
        if results:
            history.append(_say("tool", "Result0", tool_call_id=calls[0]["id"], name=calls[0]["function"]["name"]))
        return self._try(history, self._tools, results)

    @property
    def _tools(self) -> list[Json] | None:
        return TOOLS if self.lists_tools else self.no_tools

    def _try(self, messages: list[Json], tools: list[Json] | None, add_generation_prompt: bool = True) -> str:
        if any(message["role"] == "assistant" for message in messages) and self.needs_reasoning:
            messages = [with_reasoning(message) for message in messages]
        return self._attempt(messages, tools, add_generation_prompt)

    def _attempt(self, messages: list[Json], tools: list[Json] | None, add_generation_prompt: bool) -> str:
        try:
            copies = plain_copy("probe", [messages, tools])
            return self._render(copies[0], copies[1], add_generation_prompt, self._arguments)
        except TemplateLimitError:
            raise
        except TemplateError:
            return ""


def _calling(calls: list[Json], form: str | None) -> Json:
    return _say(
        "assistant", "", tool_calls=[with_string_arguments(call) for call in calls] if form == "string" else calls
    )


def with_reasoning(message: Json) -> Json:
    return {"reasoning_content": ""} | message if message["role"] == "assistant" else message


def with_string_arguments(call: Json) -> Json:
    return call | {"function": call["function"] | {"arguments": dumps(call["function"]["arguments"])}}
