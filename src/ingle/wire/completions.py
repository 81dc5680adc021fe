"""OpenAI's /v1/chat/completions and /v1/completions."""

import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, ClassVar, Literal

from pydantic import Field

from ingle import Event, Logprob, Model, Reply, Stream, Usage
from ingle.api import prompts
from ingle.wire.base import (
    MAX_INPUTS,
    FieldError,
    Fields,
    Generation,
    Inputs,
    Items,
    Json,
    Writer,
    effort_options,
    new_id,
)
from ingle.wire.failures import Failure

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# Billing, storage and caching hints that all of OpenAI's generating endpoints take.
BOOKKEEPING = ("metadata", "store", "service_tier", "prompt_cache_options", "prompt_cache_retention")


class SchemaHolder(Fields):
    HARMLESS = ("name", "strict")  # a schema is always enforced

    description: str | None = None
    definition: Json | None = Field(default=None, alias="schema")


class Format(SchemaHolder):
    """Chat completions nest the schema under `json_schema`; the other APIs put it beside `type`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: SchemaHolder | None = None

    def schema_option(self) -> Json | None:
        holder = self.json_schema or self
        definition = holder.definition
        if definition is not None and holder.description:
            definition = {"description": holder.description} | definition
        if self.type == "json_schema" and definition is None:
            raise FieldError("schema", "a json_schema format needs one")
        if self.type == "text" and definition is not None:
            raise FieldError("schema", "needs the format type json_schema")
        return {"type": "object"} if self.type == "json_object" and definition is None else definition


class StreamOptions(Fields):
    HARMLESS = ("include_obfuscation",)
    NEUTRAL: ClassVar[Json] = {"continuous_usage_stats": False}

    include_usage: bool = False


class _Choices(Generation):
    n: int = 1
    max_tokens: int | None = None
    response_format: Format = Field(default_factory=Format)
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    def options(self) -> Json:
        schema = self.response_format.schema_option()
        return {"n": self.n, "max_tokens": self.max_tokens, "schema": schema}


class ChatCompletion(_Choices):
    HARMLESS = (*BOOKKEEPING, "prediction")
    NEUTRAL: ClassVar[Json] = {"modalities": ["text"], "verbosity": "medium", "cache_prompt": True, "functions": []}

    messages: Items[Json] = Field(min_length=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0)
    tools: Items[Json] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    reasoning_budget: int | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)

    def open_streams(self, model: Model) -> Iterator[Stream]:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true")
        options = self.options() | effort_options(self.reasoning_effort)
        template_args = options.get("template_args", {}) | self.chat_template_kwargs
        if "enable_thinking" in template_args:
            options["thinking"] = template_args.pop("enable_thinking")
        options |= {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_budget": self.reasoning_budget,
            "template_args": template_args or None,
        }
        yield model.stream_chat(self.messages, **self.with_sampling(**options))

    def respond(self, replies: Sequence[Reply], name: str) -> Json:
        return replies[0].to_openai(name)

    def writer(self, name: str) -> Writer:
        return _ChatChunks(self, _envelope("chatcmpl-", "chat.completion.chunk", name))


class Completion(_Choices):
    HARMLESS = BOOKKEEPING
    NEUTRAL: ClassVar[Json] = {"echo": False, "best_of": 1, "suffix": "", "cache_prompt": True}

    prompt: Inputs
    max_tokens: int | None = 16
    logprobs: int | None = None

    def check(self, model: Model) -> Iterator[object]:
        for index, prompt in enumerate(self.prompt[1:], 1):
            name = f"prompt[{index}]"
            prompts.check_text(name, prompt, model.context_length)
            ids = prompts.token_ids(name, prompt, model.tokenizer)
            prompts.check_length(name, len(ids), model.context_length, reserve=1)
            yield None

    def open_streams(self, model: Model) -> Iterator[Stream]:
        if len(self.prompt) * self.n > MAX_INPUTS:
            raise FieldError("n", f"prompts times n must be at most {MAX_INPUTS}")
        for prompt in self.prompt:
            yield model.stream_complete(prompt, **self.with_sampling(logprobs=self.logprobs, **self.options()))

    def respond(self, replies: Sequence[Reply], name: str) -> Json:
        choices = [
            _text_choice(index, choice.text, choice.logprobs, 0, choice.finish_reason)
            for index, choice in enumerate(_all_choices(replies))
        ]
        return _envelope("cmpl-", "text_completion", name) | {"choices": choices, "usage": _usage(replies)}

    def writer(self, name: str) -> Writer:
        return _TextChunks(self, _envelope("cmpl-", "text_completion", name))


class _Chunks(Writer):
    END_MARK = "[DONE]"

    def __init__(self, request: _Choices, envelope: Json) -> None:
        self.n = request.n
        self._include_usage = request.stream_options.include_usage
        self._envelope = envelope | ({"usage": None} if self._include_usage else {})
        self._logprobs_sent = Counter[int]()

    @abstractmethod
    def choice(self, index: int, event: Event | None, logprobs: Sequence[Logprob], finish: str | None) -> Json: ...

    def chunk(self, choice: Json) -> Json:
        return self._envelope | {"choices": [choice]}

    def begin(self, prompt_tokens: int) -> Iterator[Json]:
        yield from ()

    def push(self, prompt: int, event: Event) -> Iterator[Json]:
        index = prompt * self.n + event.choice
        self._logprobs_sent[index] += len(event.logprobs)
        yield self.chunk(self.choice(index, event, event.logprobs, None))

    def end(self, replies: Sequence[Reply]) -> Iterator[Json]:
        for index, choice in enumerate(_all_choices(replies)):
            unsent = (choice.logprobs or [])[self._logprobs_sent[index] :]
            yield self.chunk(self.choice(index, None, unsent, choice.finish_reason))
        if self._include_usage:
            yield self._envelope | {"choices": [], "usage": _usage(replies)}

    def fail(self, error: Exception) -> Json:
        return Failure.of(error).to_openai()


class _ChatChunks(_Chunks):
    def __init__(self, request: _Choices, envelope: Json) -> None:
        super().__init__(request, envelope)
        self._calls_sent = Counter[int]()

    def begin(self, prompt_tokens: int) -> Iterator[Json]:
        for index in range(self.n):
            yield self.chunk(self.choice(index, None, (), None) | {"delta": {"role": "assistant", "content": ""}})

    def choice(self, index: int, event: Event | None, logprobs: Sequence[Logprob], finish: str | None) -> Json:
        delta: Json = {}
        if event and event.tool_call:
            delta["tool_calls"] = [event.tool_call.to_openai() | {"index": self._calls_sent[index]}]
            self._calls_sent[index] += 1
        elif event:
            delta["content" if event.kind == "text" else "reasoning_content"] = event.text
        entries = {"content": [entry.to_openai() for entry in logprobs]} if logprobs else None
        return {"index": index, "delta": delta, "logprobs": entries, "finish_reason": finish}


class _TextChunks(_Chunks):
    def __init__(self, request: _Choices, envelope: Json) -> None:
        super().__init__(request, envelope)
        self._offsets = Counter[int]()

    def choice(self, index: int, event: Event | None, logprobs: Sequence[Logprob], finish: str | None) -> Json:
        offset = self._offsets[index]
        self._offsets[index] += sum(len(entry.token) for entry in logprobs)
        return _text_choice(index, event.text if event else "", logprobs, offset, finish)


def _text_choice(index: int, text: str, logprobs: Sequence[Logprob] | None, offset: int, finish: str | None) -> Json:
    columns = None
    if logprobs:
        entries = [entry.to_openai() for entry in logprobs]
        columns = {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [  # this format always lists the chosen token, however unlikely
                {top["token"]: top["logprob"] for top in (*entry["top_logprobs"], entry)} for entry in entries
            ],
            "text_offset": list(accumulate((len(entry["token"]) for entry in entries[:-1]), initial=offset)),
        }
    return {"index": index, "text": text, "logprobs": columns, "finish_reason": finish}


def _envelope(id_prefix: str, kind: str, name: str) -> Json:
    return {"id": new_id(id_prefix), "object": kind, "created": int(time.time()), "model": name}


def _all_choices(replies: Sequence[Reply]) -> list[Reply]:
    return [choice for reply in replies for choice in reply.choices]


def _usage(replies: Sequence[Reply]) -> Json:
    return sum((reply.usage for reply in replies), Usage()).to_openai()
