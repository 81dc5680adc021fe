"""Anthropic's /v1/messages and its count_tokens."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ingle import Event, Model, Reply, Stream
from ingle.wire.base import (
    FieldError,
    Fields,
    Generation,
    Items,
    Json,
    Request,
    effort_options,
    function_tool,
    new_id,
    text_as,
)
from ingle.wire.blocks import BlockWriter
from ingle.wire.completions import Effort, Format
from ingle.wire.failures import Failure


class _Block(Fields):
    HARMLESS = ("cache_control", "citations", "signature", "caller", "parsed_output")


class TextBlock(_Block):
    type: Literal["text"]
    text: str


Texts = Annotated[Items[TextBlock], text_as("text")]


class ThinkingBlock(_Block):
    type: Literal["thinking"]
    thinking: str


class RedactedBlock(_Block):
    """Reasoning that only the provider that encrypted it can read."""

    type: Literal["redacted_thinking"]
    data: str


class CallBlock(_Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ResultBlock(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = Field(default_factory=list)
    is_error: bool = False


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Items[
            Annotated[TextBlock | ThinkingBlock | RedactedBlock | CallBlock | ResultBlock, Field(discriminator="type")]
        ],
        text_as("text"),
    ]

    def to_chat(self) -> Iterator[Json]:
        """Tool results are blocks of a user's message here, and messages of their own to a template."""
        results = [block for block in self.content if isinstance(block, ResultBlock)]
        for result in results:
            content = ("Error: " if result.is_error else "") + _joined(result.content)
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        if results and len(results) == len(self.content):
            return
        message: Json = {"role": self.role, "content": _joined(self.content)}
        if thoughts := [block.thinking for block in self.content if isinstance(block, ThinkingBlock)]:
            message["reasoning_content"] = "\n".join(thoughts)
        if calls := [block for block in self.content if isinstance(block, CallBlock)]:
            message["tool_calls"] = [{"id": call.id, "name": call.name, "arguments": call.input} for call in calls]
        yield message


def _joined(blocks: Sequence[_Block]) -> str:
    return "\n".join(block.text for block in blocks if isinstance(block, TextBlock))


class Tool(Fields):
    HARMLESS = ("cache_control", "eager_input_streaming")
    NEUTRAL: ClassVar[Json] = {"defer_loading": False, "allowed_callers": ["direct"]}

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def option(self) -> str | Json:
        if self.type == "tool":
            return function_tool(self.name, None, None, None)
        return "required" if self.type == "any" else self.type


class Thinking(Fields):
    HARMLESS = ("display",)

    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: int | None = Field(default=None, ge=0)


class OutputConfig(Fields):
    effort: Effort | None = None
    format: Format = Field(default_factory=Format)


class _Conversation(Fields):
    HARMLESS: ClassVar[Iterable[str]] = ("metadata", "service_tier", "speed", "cache_control", "inference_geo")
    NEUTRAL: ClassVar[Json] = {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}

    messages: Items[Message] = Field(min_length=1)
    system: Texts = Field(default_factory=list)
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking = Field(default_factory=Thinking)
    output_config: OutputConfig = Field(default_factory=OutputConfig)

    def chat_messages(self) -> list[Json]:
        system = [{"role": "system", "content": text}] if (text := _joined(self.system)) else []
        return system + [part for message in self.messages for part in message.to_chat()]

    def options(self) -> Json:
        return effort_options(self.output_config.effort) | {
            "tools": [
                function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools
            ],
            "tool_choice": self.tool_choice.option(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "thinking": self.thinking.type != "disabled",
            "reasoning_budget": self.thinking.budget_tokens,
            "schema": self.output_config.format.schema_option(),
        }


class CountTokens(_Conversation, Request):
    HARMLESS = (*_Conversation.HARMLESS, "max_tokens", "stop_sequences", "stream", "temperature", "top_k", "top_p")

    def answer(self, model: Model, name: str) -> Json:
        return {"input_tokens": model.count_chat_tokens(self.chat_messages(), **self.options())}


class Messages(_Conversation, Generation):
    max_tokens: int
    stop_sequences: Items[str] | None = None

    def open_streams(self, model: Model) -> Iterator[Stream]:
        if self.messages[-1].role == "assistant":
            raise FieldError("messages", "prefill (ending with an assistant message to be continued) is not supported")
        options = self.with_sampling(max_tokens=self.max_tokens, stop=self.stop_sequences, **self.options())
        yield model.stream_chat(self.chat_messages(), **options)

    def respond(self, replies: Sequence[Reply], name: str) -> Json:
        return self.writer(name).whole(replies[0])

    def writer(self, name: str) -> BlockWriter:
        return _Events(name)


class _Events(BlockWriter):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._message: Json = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": name}

    def begin(self, prompt_tokens: int) -> Iterator[Json]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        message: Json = self._message | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": message}

    def open_block(self, first: Event) -> Iterator[Json]:
        empty = _block(first) | {"input": {}} if first.tool_call else _block(Event(first.kind))
        yield {"type": "content_block_start", "index": len(self.blocks), "content_block": empty}

    def extend_block(self, event: Event) -> Iterator[Json]:
        if event.tool_call:
            delta = {"type": "input_json_delta", "partial_json": event.tool_call.to_openai()["function"]["arguments"]}
        elif event.kind == "reasoning":
            delta = {"type": "thinking_delta", "thinking": event.text}
        else:
            delta = {"type": "text_delta", "text": event.text}
        yield {"type": "content_block_delta", "index": len(self.blocks), "delta": delta}

    def close_block(self, whole: Event) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": len(self.blocks)}
        self.blocks.append(_block(whole))

    def conclude(self, reply: Reply) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": _ending(reply), "usage": _usage(reply)}
        yield {"type": "message_stop"}

    def document(self, reply: Reply) -> Json:
        return self._message | {"content": self.blocks, "usage": _usage(reply)} | _ending(reply)

    def fail(self, error: Exception) -> Json:
        return Failure.of(error).to_anthropic()


def _block(event: Event) -> Json:
    if call := event.tool_call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
    if event.kind == "reasoning":
        return {"type": "thinking", "thinking": event.text, "signature": ""}
    return {"type": "text", "text": event.text}


def _ending(reply: Reply) -> Json:
    if reply.finish_reason == "tool_calls":
        reason = "tool_use"
    elif reply.finish_reason == "length":
        reason = "model_context_window_exceeded" if reply.context_full else "max_tokens"
    else:
        reason = "end_turn" if reply.stop_string is None else "stop_sequence"
    return {"stop_reason": reason, "stop_sequence": reply.stop_string}


def _usage(reply: Reply) -> Json:
    """Anthropic's `input_tokens` leaves out the cached ones."""
    return {
        "input_tokens": reply.usage.prompt_tokens - reply.usage.cached_tokens,
        "cache_read_input_tokens": reply.usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.usage.completion_tokens,
    }
