"""What a request gives back: events while it runs, and a reply when it ends."""

import json
import math
import os
import time
from dataclasses import dataclass, field
from typing import Any, Literal, Self

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]
    recovered_by: str | None = None  # the rule that repaired the model's syntax, if one had to

    def to_openai(self) -> dict[str, Any]:
        arguments = json.dumps(self.arguments, ensure_ascii=False)
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": arguments}}

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))


@dataclass(frozen=True)
class Logprob:
    """A token's log probability under the model, before any constraint, bias, penalty or sampling option."""

    token_id: int
    logprob: float
    bytes: bytes  # may be part of a character
    top: tuple[Logprob, ...] = ()  # the likeliest tokens at this position, best first

    @property
    def token(self) -> str:
        return self.bytes.decode(errors="replace")

    def to_openai(self) -> dict[str, Any]:
        return self._plain() | {"top_logprobs": [other._plain() for other in self.top]}

    def to_dict(self) -> dict[str, Any]:
        top = [{"token_id": other.token_id} | other._plain() for other in self.top]
        return {"token_id": self.token_id} | self._plain() | {"top": top}

    def _plain(self) -> dict[str, Any]:
        return {"token": self.token, "logprob": max(self.logprob, -9999.0), "bytes": list(self.bytes)}  # JSON: no -inf


@dataclass(frozen=True)
class Event:
    kind: Literal["text", "reasoning", "tool_call"]
    text: str = ""
    tool_call: ToolCall | None = None
    choice: int = 0
    logprobs: tuple[Logprob, ...] = ()  # of the tokens since this choice's last event, if the request asked

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "tool_call": self.tool_call and self.tool_call.to_dict(),
            "logprobs": [entry.to_dict() for entry in self.logprobs],
        }


class _Summable:
    """Adds dataclasses field by field, also through `sum`."""

    def __add__(self, other: Self) -> Self:
        if type(other) is not type(self):
            return NotImplemented
        return type(self)(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def __radd__(self, other: int) -> Self:
        return self if other == 0 else NotImplemented


@dataclass(frozen=True)
class Usage(_Summable):
    prompt_tokens: int = 0
    cached_tokens: int = 0  # the part of the prompt that was not computed again
    completion_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def to_openai(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.total_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"total_tokens": self.total_tokens}


@dataclass(frozen=True)
class Metrics(_Summable):
    """Times are in seconds. Every field is a total, so metrics add; the properties are means over what was added."""

    load_time: float = 0.0  # on the first reply after each load or activation, so that sums count it once
    template_time: float = 0.0
    tokenize_time: float = 0.0
    queue_time: float = 0.0
    prefill_time: float = 0.0
    decode_time: float = 0.0
    detokenize_time: float = 0.0
    total_time: float = 0.0
    draft_tokens_proposed: int = 0
    draft_tokens_accepted: int = 0
    first_tokens: int = 0  # requests that reached a first token
    first_token_time: float = 0.0
    later_tokens: int = 0  # tokens after each choice's first
    later_token_time: float = 0.0
    later_token_time_squared: float = 0.0

    @property
    def time_to_first_token(self) -> float:
        return self.first_token_time / max(self.first_tokens, 1)

    @property
    def time_per_output_token(self) -> float:
        return self.later_token_time / max(self.later_tokens, 1)

    @property
    def time_per_output_token_std(self) -> float:
        mean_square = self.later_token_time_squared / max(self.later_tokens, 1)
        return math.sqrt(max(mean_square - self.time_per_output_token**2, 0.0))

    @property
    def tokens_per_second(self) -> float:
        return self.later_tokens / self.decode_time if self.decode_time else 0.0

    def to_dict(self) -> dict[str, Any]:
        means = ("time_to_first_token", "time_per_output_token", "time_per_output_token_std", "tokens_per_second")
        return vars(self) | {name: getattr(self, name) for name in means}


@dataclass(frozen=True, kw_only=True)
class Reply:
    """The first choice's answer, with the `usage` and `metrics` of the whole request."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    parsed: Any = None
    token_ids: list[int] = field(default_factory=list)  # all that were generated, the ending one included
    logprobs: list[Logprob] | None = None
    finish_reason: FinishReason = "stop"
    context_full: bool = False
    stop_string: str | None = None
    usage: Usage = Usage()
    metrics: Metrics = field(default=Metrics(), repr=False)
    model: str = ""
    all_choices: tuple[Reply, ...] = field(default=(), repr=False)  # empty when this reply is the only choice

    def __str__(self) -> str:
        return self.text

    @property
    def choices(self) -> list[Reply]:
        return list(self.all_choices or (self,))

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, ready to append to a history."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.to_openai() for call in self.tool_calls]
        return message

    def to_openai(self, model: str | None = None) -> dict[str, Any]:
        """A `ChatCompletion` of the OpenAI API. That has no `cancelled`, so such a reply is reported as `stop`."""
        return {
            "id": f"chatcmpl-{os.urandom(12).hex()}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.model if model is None else model,
            "choices": [choice._openai_choice(index) for index, choice in enumerate(self.choices)],
            "usage": self.usage.to_openai(),
        }

    def _openai_choice(self, index: int) -> dict[str, Any]:
        logprobs = None if self.logprobs is None else {"content": [entry.to_openai() for entry in self.logprobs]}
        return {
            "index": index,
            "message": self.message | {"content": None if self.tool_calls and not self.text else self.text},
            "logprobs": logprobs,
            "finish_reason": "stop" if self.finish_reason == "cancelled" else self.finish_reason,
        }

    def to_dict(self) -> dict[str, Any]:
        """Everything, JSON-ready. `parsed` is the plain JSON value, whatever class the schema named."""
        return self._choice_dict() | {
            "model": self.model,
            "usage": self.usage.to_dict(),
            "metrics": self.metrics.to_dict(),
            "choices": [choice._choice_dict() for choice in self.choices],
        }

    def _choice_dict(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "reasoning": self.reasoning,
            "tool_calls": [call.to_dict() for call in self.tool_calls],
            "parsed": None if self.parsed is None else json.loads(self.text),
            "token_ids": self.token_ids,
            "logprobs": None if self.logprobs is None else [entry.to_dict() for entry in self.logprobs],
            "finish_reason": self.finish_reason,
            "context_full": self.context_full,
            "stop_string": self.stop_string,
            "message": self.message,
        }
