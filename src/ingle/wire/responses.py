"""OpenAI's /v1/responses, stateless: the client sends the whole conversation each time."""

import codecs
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, count
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ingle import Event, Model, Reply, Stream, Tokenizer
from ingle.wire.base import Fields, Generation, Items, Json, effort_options, function_tool, new_id, text_as
from ingle.wire.blocks import BlockWriter
from ingle.wire.completions import BOOKKEEPING, Effort, Format
from ingle.wire.failures import Failure


class Part(Fields):
    HARMLESS = ("annotations", "logprobs", "parsed", "prompt_cache_breakpoint")

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


Parts = Annotated[Items[Part], text_as("input_text")]


class _Item(Fields):
    HARMLESS = ("id", "status", "phase", "encrypted_content", "parsed_arguments")


class MessageItem(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: Parts = Field(default_factory=list)
    summary: Parts = Field(default_factory=list)


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Parts


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem,
    Field(discriminator="type"),
    BeforeValidator(lambda item: {"type": "message"} | item if isinstance(item, dict) else item),
]


class Tool(Fields):
    HARMLESS = ("output_schema",)
    NEUTRAL: ClassVar[Json] = {"defer_loading": False}

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class NamedChoice(Fields):
    type: Literal["function"]
    name: str


class Reasoning(Fields):
    HARMLESS = ("summary", "generate_summary")
    NEUTRAL: ClassVar[Json] = {"context": "auto", "mode": "standard"}

    effort: Effort | None = None


class Text(Fields):
    NEUTRAL: ClassVar[Json] = {"verbosity": "medium"}

    format: Format = Field(default_factory=Format)


class Response(Generation):
    HARMLESS = (*BOOKKEEPING, "client_metadata", "stream_options", "max_tool_calls")  # the last counts built-in tools
    NEUTRAL: ClassVar[Json] = {"background": False, "truncation": "disabled"}

    input: Annotated[
        Items[Item],
        Field(min_length=1),
        BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given),
    ]
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Field(default_factory=Reasoning)
    text: Text = Field(default_factory=Text)
    include: Items[str] = Field(default_factory=list)
    top_logprobs: int = Field(default=0, ge=0)

    _tokenizer: Tokenizer  # counts the reasoning, which a reply's usage does not tell apart

    def open_streams(self, model: Model) -> Iterator[Stream]:
        self._tokenizer = model.tokenizer
        choice: Any = self.tool_choice
        if isinstance(choice, NamedChoice):
            choice = function_tool(choice.name, None, None, None)
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        options = self.with_sampling(
            max_tokens=self.max_output_tokens,
            tools=[function_tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in self.tools],
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            schema=self.text.format.schema_option(),
            logprobs=self.top_logprobs if wants_logprobs else None,
            **effort_options(self.reasoning.effort),
        )
        yield model.stream_chat(self._messages(), **options)

    def respond(self, replies: Sequence[Reply], name: str) -> Json:
        return self.writer(name).whole(replies[0])

    def writer(self, name: str) -> BlockWriter:
        return _Events(self, name, self._tokenizer)

    def _messages(self) -> list[Json]:
        """The reasoning, text and calls of one turn are separate items here, and one message to a template."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            if isinstance(item, ResultItem):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _joined(item.output)})
                continue
            if isinstance(item, MessageItem) and item.role != "assistant":
                messages.append({"role": item.role, "content": _joined(item.content)})
                continue
            in_turn = messages and messages[-1]["role"] == "assistant"
            if not in_turn or (messages[-1]["content"] and not isinstance(item, CallItem)):
                messages.append({"role": "assistant", "content": ""})
            turn = messages[-1]
            if isinstance(item, CallItem):
                call = {"id": item.call_id, "name": item.name, "arguments": item.arguments}
                turn.setdefault("tool_calls", []).append(call)
            elif isinstance(item, ReasoningItem):
                turn["reasoning_content"] = turn.get("reasoning_content", "") + _joined(item.content or item.summary)
            else:
                turn["content"] = _joined(item.content)
        return messages


def _joined(parts: list[Part]) -> str:
    return "\n".join(part.text for part in parts)


def _count_reasoning(reply: Reply, tokenizer: Tokenizer) -> int:
    """How many of the generated tokens spell the reasoning, which markers or calls may divide into several runs."""
    rest = reply.reasoning
    if not rest:
        return 0
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    last = len(reply.token_ids) - 1
    pieces = [decode(tokenizer.token_bytes(token), at == last) for at, token in enumerate(reply.token_ids)]
    text, ends = "".join(pieces), list(accumulate(map(len, pieces)))
    tokens, position = 0, 0
    while length := _longest_start(rest, text, position):
        start = text.index(rest[:length], position)
        rest, position = rest[length:], start + length
        first = bisect_left(ends, start)
        # A token that ends where the run starts is no part of it. Those after it hold the first character's bytes.
        tokens += bisect_left(ends, position) - first + (not start or ends[first] > start)
    return tokens


def _longest_start(part: str, text: str, position: int) -> int:
    """The length of the longest start of `part` that is in `text` from `position` on."""
    return bisect_left(range(1, len(part) + 1), True, key=lambda length: text.find(part[:length], position) < 0)


class _Events(BlockWriter):
    _NAMES: ClassVar = {"text": "output_text", "reasoning": "reasoning_text", "tool_call": "function_call_arguments"}

    def __init__(self, request: Response, name: str, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._tokenizer = tokenizer
        self._numbers = count()
        self._item_id = ""
        self._response = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "store": False,
            "temperature": request.sampling.get("temperature"),
            "top_p": request.sampling.get("top_p"),
            **request.model_dump(
                include={"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"}
            ),
        }

    def begin(self, prompt_tokens: int) -> Iterator[Json]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def open_block(self, first: Event) -> Iterator[Json]:
        self._item_id = new_id({"text": "msg_", "reasoning": "rs_", "tool_call": "fc_"}[first.kind])
        empty: Json = {"arguments": ""} if first.tool_call else {"content": []}
        item = self._item(first) | empty | {"status": "in_progress"}
        yield self._event("output_item.added", output_index=len(self.blocks), item=item)
        if not first.tool_call:
            yield self._item_event("content_part.added", content_index=0, part=self._part(Event(first.kind)))

    def extend_block(self, event: Event) -> Iterator[Json]:
        yield self._content_event(event, "delta", "delta")

    def close_block(self, whole: Event) -> Iterator[Json]:
        yield self._content_event(whole, "done", "arguments" if whole.tool_call else "text")
        if not whole.tool_call:
            yield self._item_event("content_part.done", content_index=0, part=self._part(whole))
        item = self._item(whole)
        yield self._event("output_item.done", output_index=len(self.blocks), item=item)
        self.blocks.append(item)

    def conclude(self, reply: Reply) -> Iterator[Json]:
        response = self.document(reply)
        yield self._event(response["status"], response=response)

    def document(self, reply: Reply) -> Json:
        cut_short = reply.finish_reason == "length"
        reasoning_tokens = _count_reasoning(reply, self._tokenizer)
        return self._response | {
            "status": "incomplete" if cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "output": self.blocks,
            "usage": {
                "input_tokens": reply.usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": reply.usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": reply.usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
                "total_tokens": reply.usage.total_tokens,
            },
        }

    def fail(self, error: Exception) -> Json:
        cause = {"code": "server_error", "message": Failure.of(error).message}
        response = self._response | {"status": "failed", "error": cause, "output": self.blocks}
        return self._event("failed", response=response)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, name: str, /, **fields: Any) -> Json:
        return self._event(name, item_id=self._item_id, output_index=len(self.blocks), **fields)

    def _content_event(self, event: Event, stage: str, key: str) -> Json:
        fields: Json = {key: event.text, "content_index": 0}
        if event.tool_call:
            fields = {key: event.tool_call.to_openai()["function"]["arguments"]}
            if stage == "done":  # some releases of OpenAI's client require it
                fields["name"] = event.tool_call.name
        elif event.kind == "text":
            fields["logprobs"] = [entry.to_openai() for entry in event.logprobs]
        return self._item_event(f"{self._NAMES[event.kind]}.{stage}", **fields)

    def _part(self, event: Event) -> Json:
        part: Json = {"type": self._NAMES[event.kind], "text": event.text}
        if event.kind == "text":
            part |= {"annotations": [], "logprobs": [entry.to_openai() for entry in event.logprobs]}
        return part

    def _item(self, event: Event) -> Json:
        item: Json = {"id": self._item_id, "status": "completed"}
        if event.tool_call:
            function: Json = event.tool_call.to_openai()["function"]
            return item | {"type": "function_call", "call_id": event.tool_call.id} | function
        if event.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [self._part(event)]}
        return item | {"type": "message", "role": "assistant", "content": [self._part(event)]}
