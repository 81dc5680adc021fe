"""What all requests share: the rule for fields we do not know, and the two ways of being answered."""

import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ingle import Event, InvalidRequestError, Model, Reply, StateError, Stream

type Json = dict[str, Any]

MAX_INPUTS = 2048  # prompts or texts in one request; also prompts times `n`
MAX_ITEMS = 20_000  # in a list of messages, blocks or tools
_MAX_FIELDS = 256

type Items[T] = Annotated[list[T], Field(max_length=MAX_ITEMS, fail_fast=True)]

# Fields that mean the same as the `Options` field, which checks their values.
_OPTION_FIELDS = {
    name: name
    for name in (
        "min_tokens", "temperature", "top_k", "top_p", "min_p", "repeat_penalty", "repeat_last_n", "presence_penalty",
        "frequency_penalty", "logit_bias", "seed", "stop", "stop_token_ids", "include_stop", "ignore_eos", "lora",
        "regex", "grammar", "show_schema",
    )
} | {"repetition_penalty": "repeat_penalty", "include_stop_str_in_output": "include_stop"}  # fmt: skip

# Fields that say whose request this is. So does `metadata.user_id`.
_IDENTITY_FIELDS = (
    "user", "safety_identifier", "cache_salt", "cache_key", "prompt_cache_key", "user_profile_id", "workspace_id",
)  # fmt: skip
_GRAMMAR_FIELDS = {"tools", "response_format", "text", "output_config", "regex", "grammar"}


class FieldError(InvalidRequestError):
    """A request's field is wrong or unsupported."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field


class Fields(BaseModel):
    """A JSON object in which null means absent, and a field that is not accounted for is refused by name."""

    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)

    HARMLESS: ClassVar[Iterable[str]] = ()  # cannot change the answer, whatever the value
    NEUTRAL: ClassVar[Mapping[str, Any]] = {}  # unsupported, except at the value that asks for nothing

    @model_validator(mode="before")
    @classmethod
    def _drop_inert(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > _MAX_FIELDS:
            raise ValueError(f"has more than {_MAX_FIELDS} fields")
        return {
            name: value
            for name, value in given.items()
            if value is not None and name not in cls.HARMLESS and value != cls.NEUTRAL.get(name)
        }

    @classmethod
    def parse(cls, body: Any) -> Self:
        if not isinstance(body, dict):
            raise InvalidRequestError("a request must be a JSON object")
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            problem = "this field or value is not supported" if first["type"] == "extra_forbidden" else first["msg"]
            raise FieldError(
                ".".join(map(str, first["loc"])) or "body", problem.removeprefix("Value error, ")
            ) from None


class Request(Fields, ABC):
    model: str | None = None
    timeout: float | None = Field(default=None, ge=1e-9, le=1e9)

    _cache_key: str | None = None

    @classmethod
    def parse(cls, body: Any, caller: str | None = None) -> Self:
        """`caller` is what a server knows of the sender. No field of the body can stand in for it."""
        identity = {}
        if isinstance(body, dict):
            body, metadata = dict(body), body.get("metadata")
            identity = {name: body.pop(name, None) for name in _IDENTITY_FIELDS}
            identity["user_id"] = metadata.get("user_id") if isinstance(metadata, dict) else None
        request = super().parse(body)
        request._cache_key = _cache_key(identity | {"caller": caller})
        return request

    @property
    def engine_options(self) -> Json:
        """The keywords that generating and embedding share."""
        return _given(timeout=self.timeout, cache_key=self._cache_key)

    @property
    def may_compile(self) -> bool:
        """Whether a grammar may be needed, which can take long however short the request is."""
        return False

    @abstractmethod
    def answer(self, model: Model, name: str) -> Json:
        """The whole response, in which the model is called `name`. Blocks."""


class Writer(ABC):
    """Turns a generation into the messages of a streamed response."""

    END_MARK: ClassVar[str | None] = None  # OpenAI's older streams end with this line, and their events have no names

    @abstractmethod
    def begin(self, prompt_tokens: int) -> Iterator[Json]: ...

    @abstractmethod
    def push(self, prompt: int, event: Event) -> Iterator[Json]:
        """`prompt` is the index of the stream that gave the event."""

    @abstractmethod
    def end(self, replies: Sequence[Reply]) -> Iterator[Json]: ...

    @abstractmethod
    def fail(self, error: Exception) -> Json: ...


class Generation(Request):
    """A request that generates, with one stream for each of its prompts."""

    stream: bool = False
    sampling: Json

    @model_validator(mode="before")
    @classmethod
    def _gather_sampling(cls, given: Json) -> Json:
        if "sampling" in given:
            raise ValueError("sampling is not supported: give each option as a field of its own")
        # JSON has one kind of number, and a table exported with gaps writes 100 as 100.0.
        given = given | {name: int(value) for name, value in given.items() if type(value) is float and value % 1 == 0}
        sampling = {ours: given[name] for name, ours in _OPTION_FIELDS.items() if given.get(name) is not None}
        return {name: value for name, value in given.items() if name not in _OPTION_FIELDS} | {"sampling": sampling}

    @property
    def may_compile(self) -> bool:
        return not _GRAMMAR_FIELDS.isdisjoint((*self.model_fields_set, *self.sampling))

    def check(self, model: Model) -> Iterator[object]:
        """Raises for any prompt that would be refused after an earlier one had begun. Pauses after each."""
        yield from ()

    @abstractmethod
    def open_streams(self, model: Model) -> Iterator[Stream]: ...

    @abstractmethod
    def respond(self, replies: Sequence[Reply], name: str) -> Json: ...

    @abstractmethod
    def writer(self, name: str) -> Writer: ...

    def with_sampling(self, **options: Any) -> Json:
        """The keywords for the model. None leaves an option at the model's default."""
        return _given(**options) | self.sampling | self.engine_options

    def answer(self, model: Model, name: str) -> Json:
        with ExitStack() as cleanup:
            streams = [cleanup.enter_context(stream) for stream in self.open_streams(model)]
            return self.respond([finished(stream.reply) for stream in streams], name)


def _given(**values: Any) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def _cache_key(identity: Json) -> str | None:
    """Equal only where every part is: JSON keeps one part from running into the next."""
    parts = _given(**identity)
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest() if parts else None


def finished(reply: Reply) -> Reply:
    """No format can say that a reply was cancelled, and it must not pass for a whole one."""
    if reply.finish_reason == "cancelled":
        raise StateError("the model was deactivated while it was answering")
    return reply


def replay(reply: Reply) -> Iterator[Event]:
    """The reply as the fewest events that add up to it."""
    if reply.reasoning:
        yield Event("reasoning", reply.reasoning)
    if reply.text:
        yield Event("text", reply.text, logprobs=tuple(reply.logprobs or ()))
    for call in reply.tool_calls:
        yield Event("tool_call", tool_call=call)


def effort_options(effort: str | None) -> Json:
    """Any effort but "none" turns thinking on, and templates that grade it are told the grade."""
    if effort is None:
        return {}
    if effort == "none":
        return {"thinking": False}
    grade = {"minimal": "low", "xhigh": "high", "max": "high"}.get(effort, effort)
    return {"thinking": True, "template_args": {"reasoning_effort": grade}}


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    function = _given(name=name, description=description, parameters=parameters, strict=strict or None)
    return {"type": "function", "function": function}


def new_id(prefix: str) -> str:
    return prefix + os.urandom(12).hex()


def text_as(kind: str) -> BeforeValidator:
    """Lets a string stand for a list of one content part of this kind."""
    return BeforeValidator(lambda given: [{"type": kind, "text": given}] if isinstance(given, str) else given)


def _as_inputs(given: Any) -> list[Any]:
    def is_ids(value: Any) -> bool:
        return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)

    inputs = [given] if isinstance(given, str) or is_ids(given) else given
    if not isinstance(inputs, list) or not all(isinstance(one, str) or is_ids(one) for one in inputs):
        raise ValueError("must be a string, a list of token ids, or a list of these")
    if not 0 < len(inputs) <= MAX_INPUTS:
        raise ValueError(f"must hold 1 to {MAX_INPUTS} inputs, not {len(inputs)}")
    return inputs


Inputs = Annotated[list[Any], BeforeValidator(_as_inputs)]  # each a string or a list of token ids
