"""How one request is sampled, constrained and ended."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

from ingle.base import checks
from ingle.base.errors import InvalidRequestError

MAX_CHOICES = 128
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096
MAX_TOP_LOGPROBS = 100
MAX_TOKEN_ENTRIES = 1 << 20  # in `logit_bias` and `stop_token_ids`


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checked when made, so an `Options` is always valid. Lists become tuples, and `logit_bias` keys integers."""

    max_tokens: int | None = None  # None: until the context ends
    min_tokens: int = 0
    temperature: float = 0.7  # 0: greedy
    top_k: int = 40  # 0: off
    top_p: float = 0.95
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64  # -1: the whole context
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None  # None: fresh entropy
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    include_stop: bool = False
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to give beside each token's own log probability
    n: int = 1
    timeout: float | None = None  # seconds
    cache_key: str | None = None  # requests with different keys learn nothing of each other from the cache
    lora: Mapping[str, float] = field(default_factory=dict)
    schema: Any = None  # a Pydantic model, a dataclass or a JSON Schema
    show_schema: bool = True  # in chat, whether the prompt shows the schema
    regex: str | None = None
    grammar: str | None = None
    tools: Sequence[Any] = ()  # OpenAI dicts or typed functions
    tool_choice: str | Mapping[str, Any] = "auto"  # "auto", "none", "required", a tool's name, or OpenAI's dict
    parallel_tool_calls: bool = True
    thinking: bool | None = None  # None: as the template has it
    reasoning_budget: int | None = None  # tokens
    template_args: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for spec in dataclasses.fields(self):
            value = getattr(self, spec.name)
            if value is spec.default:
                continue
            if value is not None:
                value = _CHECKS[spec.name](spec.name, value)
            else:  # JSON's null and a Python caller's None both ask for the default
                value = {} if spec.default is dataclasses.MISSING else spec.default
            object.__setattr__(self, spec.name, value)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError(f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens})")
        constraints = [name for name in ("schema", "regex", "grammar") if getattr(self, name) is not None]
        if len(constraints) > 1:
            raise InvalidRequestError(f"{' and '.join(constraints)} cannot be used together")

    def replace(self, /, **changes: Any) -> Self:
        """These options with some fields changed. None turns an optional field off, and leaves any other as it is."""
        checks.known_names("option", changes, _CHECKS)
        changes = {name: new for name, new in changes.items() if new is not None or getattr(Options, name, ()) is None}
        return dataclasses.replace(self, **changes) if changes else self

    def updated_from_json(self, source: str | bytes) -> Self:
        """These options with the fields of a JSON object changed."""
        return self.replace(**_json_object("options", source))

    @classmethod
    def from_json(cls, source: str | bytes) -> Self:
        return cls().updated_from_json(source)

    @classmethod
    def from_generation_config(cls, path: str | PathLike[str]) -> Self:
        """From a checkpoint's generation_config.json, or the folder that holds one."""
        file = Path(path) / "generation_config.json" if Path(path).is_dir() else Path(path)
        try:
            config = _json_object(str(file), file.read_bytes())
        except OSError as error:
            raise InvalidRequestError(f"cannot read {file}: {error.strerror}") from error
        for key, neutral in _UNSUPPORTED_GENERATION_KEYS.items():
            if config.get(key) not in (None, neutral, []):
                raise InvalidRequestError(f"{file} sets {key}, which ingle does not have")
        values = {ours: config[key] for key, ours in _GENERATION_KEYS.items() if config.get(key) is not None}
        if isinstance(values.get("stop_token_ids"), int):
            values["stop_token_ids"] = [values["stop_token_ids"]]
        if config.get("do_sample") is False:
            values["temperature"] = 0
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """Every field. JSON-ready unless `schema` or `tools` holds a Python class or function."""
        return {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}


def _json_object(name: str, source: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(source.removeprefix("\ufeff") if isinstance(source, str) else source)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name} is not valid JSON: {error}") from error
    return checks.mapping(name, value)


def _stop_strings(name: str, value: object) -> tuple[str, ...]:
    stops = (value,) if isinstance(value, str) else checks.items(name, value, MAX_STOP_STRINGS)
    for stop in stops:
        if not isinstance(stop, str) or not 0 < len(stop) <= MAX_STOP_LENGTH:
            checks.refuse(f"each of {name}", f"a string of 1 to {MAX_STOP_LENGTH} characters", stop)
    return stops


def _token_ids(name: str, value: object) -> tuple[int, ...]:
    return tuple(checks.integer(f"each of {name}", token, 0) for token in checks.items(name, value, MAX_TOKEN_ENTRIES))


def _logit_bias(name: str, value: object) -> dict[int, float]:
    biases = {}
    for key, bias in checks.items(name, checks.mapping(name, value).items(), MAX_TOKEN_ENTRIES):
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 19 else key
        token = checks.integer(f"each key of {name} (a token id)", token, 0)
        biases[token] = bias if bias == -math.inf else checks.number(f"{name}[{token}]", bias, -1e6, 1e6)
    return biases


def _lora(name: str, value: object) -> dict[str, float]:
    return {
        checks.text(f"each key of {name}", adapter): checks.number(f"{name}[{adapter!r}]", scale, -1e3, 1e3)
        for adapter, scale in checks.mapping(name, value).items()
    }


def _logprobs(name: str, value: object) -> int | None:
    if isinstance(value, bool):
        return 0 if value else None
    return checks.integer(name, value, 0, MAX_TOP_LOGPROBS)


def _tool_choice(name: str, value: object) -> object:
    return value if isinstance(value, str | Mapping) else checks.refuse(name, "a string or a mapping", value)


def _schema(name: str, value: object) -> object:
    if isinstance(value, str | bytes | int | float | list | tuple):
        checks.refuse(name, "a Pydantic model, a dataclass or a JSON Schema dict", value)
    return value


_CHECKS: Mapping[str, Callable[[str, Any], Any]] = {
    "max_tokens": partial(checks.integer, low=1),
    "min_tokens": partial(checks.integer, low=0),
    "temperature": partial(checks.number, low=0, high=1e3),
    "top_k": partial(checks.integer, low=0),
    "top_p": partial(checks.number, low=0, high=1),
    "min_p": partial(checks.number, low=0, high=1),
    "repeat_penalty": partial(checks.number, low=1e-3, high=1e3),
    "repeat_last_n": partial(checks.integer, low=-1),
    "presence_penalty": partial(checks.number, low=-1e3, high=1e3),
    "frequency_penalty": partial(checks.number, low=-1e3, high=1e3),
    "logit_bias": _logit_bias,
    "seed": partial(checks.integer, low=-(2**63), high=2**64 - 1),
    "stop": _stop_strings,
    "stop_token_ids": _token_ids,
    "include_stop": checks.flag,
    "ignore_eos": checks.flag,
    "logprobs": _logprobs,
    "n": partial(checks.integer, low=1, high=MAX_CHOICES),
    "timeout": partial(checks.number, low=1e-9, high=1e9),
    "cache_key": checks.text,
    "lora": _lora,
    "schema": _schema,
    "show_schema": checks.flag,
    "regex": checks.text,
    "grammar": checks.text,
    "tools": checks.items,
    "tool_choice": _tool_choice,
    "parallel_tool_calls": checks.flag,
    "thinking": checks.flag,
    "reasoning_budget": partial(checks.integer, low=0),
    "template_args": checks.mapping,
}

_GENERATION_KEYS = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repeat_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "num_return_sequences": "n",
    "stop_strings": "stop",
    "eos_token_id": "stop_token_ids",
}

# Keys that would change the output, with the value at which they do nothing.
_UNSUPPORTED_GENERATION_KEYS = {
    "num_beams": 1,
    "typical_p": 1,
    "no_repeat_ngram_size": 0,
    "penalty_alpha": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "bad_words_ids": None,
    "suppress_tokens": None,
    "sequence_bias": None,
}
