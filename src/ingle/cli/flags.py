"""The flags that several commands share. One that is left out takes the model's own default."""

import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter, Token

import ingle
from ingle.cli import files


def _size(kind: type, tokens: Sequence[Token]) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", tokens[0].value.lower())
    if not match:
        raise ValueError("give a size such as 500MB, 4GiB or a number of bytes")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def _whole(kind: type, tokens: Sequence[Token]) -> int:
    """The parser's own conversion rounds a fraction without a word."""
    if not re.fullmatch(r"[+-]?\d+", tokens[0].value):
        raise ValueError("give a whole number")
    return int(tokens[0].value)


Whole = Annotated[int | None, Parameter(converter=_whole)]
Size = Annotated[int | None, Parameter(converter=_size)]
Switch = Annotated[bool, Parameter(negative=(), show_default=False)]
Source = Annotated[str, Parameter(help="A GGUF file, a folder, or owner/repo[:QUANT] on the Hugging Face hub.")]


def _given(flags: object) -> dict[str, Any]:
    return {name: value for name, value in vars(flags).items() if value is not None}


def _pairs(flag: str, form: str, items: Sequence[str]) -> dict[str, str]:
    if not all("=" in item for item in items):
        raise ingle.InvalidRequestError(f"{flag} takes {form}")
    return dict(item.split("=", 1) for item in items)


def _numbers(flag: str, form: str, items: Sequence[str]) -> dict[str, float]:
    try:
        return {key: float(value) for key, value in _pairs(flag, form, items).items()}
    except ValueError:
        raise ingle.InvalidRequestError(f"{flag} takes {form}") from None


@Parameter(name="*", group="Model")
@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    context_length: Whole = None
    "The most tokens in one conversation."
    cache_bytes: Size = None
    "Memory for the KV cache, such as 2GB."
    threads: Whole = None
    "By default, the physical cores that this process may use."
    batch_size: Whole = None
    "Tokens per step."
    prefix_cache: bool | None = None
    "Reuse the work on prompts that begin alike. On by default."
    speculate: bool | None = None
    "Speculative decoding. On by default."
    draft: str | None = None
    "A smaller model with the same vocabulary, to draft tokens."
    adapter: list[str] | None = None
    "NAME=FILE: a LoRA adapter that requests may use. Repeatable."
    chat_template: str | None = None
    "A file of Jinja source, or chatml."
    dialect: str | None = None
    "The syntax of tool calls, if detection is wrong."
    backend: str | None = None
    "auto, native, llama.cpp or an installed plug-in."
    device: Literal["cpu", "gpu"] | None = None
    "A GPU needs the llama.cpp backend."
    gpu_layers: Whole = None
    "Offload only this many layers."
    flash_attention: bool | None = None
    "For the llama.cpp backend."
    mlock: bool | None = None
    "Keep the weights out of swap."

    def config(self) -> dict[str, Any]:
        config = _given(self)
        if adapters := config.pop("adapter", None):
            pairs = _pairs("--adapter", "NAME=FILE", adapters)
            config["adapters"] = {name: Path(file).absolute() for name, file in pairs.items()}
        if self.chat_template and self.chat_template != "chatml":
            config["chat_template"] = files.read_source(Path(self.chat_template))
        return config

    def open(self, source: str, **config: Any) -> ingle.Model:
        """A cold model. A download or a conversion shows its progress."""
        return ingle.Model(source, progress=sys.stderr.isatty(), **self.config() | config)


@Parameter(name="*", group="Generation")
@dataclass(frozen=True, kw_only=True)
class OptionFlags:
    max_tokens: Whole = None
    "By default, until the context ends."
    min_tokens: Whole = None
    "Do not end before this many."
    temperature: float | None = None
    "0 is greedy."
    top_k: Whole = None
    "Sample among this many tokens; 0 is all."
    top_p: float | None = None
    "Sample within this much probability."
    min_p: float | None = None
    "Leave out tokens below this share of the best one's probability."
    repeat_penalty: float | None = None
    "Above 1, discourages recent tokens."
    repeat_last_n: Whole = None
    "How far back the repeat penalty looks."
    presence_penalty: float | None = None
    "Subtracted from tokens already generated."
    frequency_penalty: float | None = None
    "Subtracted once for each time a token was generated."
    logit_bias: list[str] | None = None
    "ID=BIAS. Repeatable."
    seed: Whole = None
    "Makes sampling repeatable."
    stop: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True, json_list=False)] = None
    "End at this text. Repeatable."
    stop_token_ids: list[int] | None = None
    "End at this token. Repeatable."
    include_stop: bool | None = None
    "Keep the stop text in the answer."
    ignore_eos: bool | None = None
    "Go on past the end of the turn."
    logprobs: Whole = None
    "Log probabilities, with this many alternatives. Needs --json."
    n: Annotated[Whole, Parameter(name=("--n", "-n"))] = None
    "How many answers. Needs --json."
    timeout: float | None = None
    "Seconds."
    cache_key: str | None = None
    "Requests with different keys share no cached prompts."
    lora: list[str] | None = None
    "NAME=SCALE: apply an adapter loaded with --adapter. Repeatable."
    schema: Path | None = None
    "A JSON Schema file that the answer must match."
    show_schema: bool | None = None
    "Whether the prompt shows the schema."
    regex: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    "A pattern that the answer must match."
    grammar: Path | None = None
    "A GBNF or Lark file that the answer must match."
    tools: Path | None = None
    "A JSON file of OpenAI tool definitions. Calls are printed as JSON lines."
    tool_choice: str | None = None
    "auto, none, required or a tool's name."
    parallel_tool_calls: bool | None = None
    "Allow several calls in one turn."
    thinking: bool | None = None
    "Whether a reasoning model reasons first."
    reasoning_budget: Whole = None
    "The most tokens of reasoning."
    options: Path | None = None
    "A JSON file of options, which other flags override."

    def over(self, defaults: ingle.Options) -> ingle.Options:
        changes = _given(self)
        if path := changes.pop("options", None):
            defaults = defaults.updated_from_json(files.read_text(path))
        readers: dict[str, Callable[[Any], Any]] = {
            "schema": files.read_schema,
            "grammar": files.read_source,
            "tools": lambda path: files.read_list(path, "tools"),
            "logit_bias": lambda items: _numbers("--logit-bias", "ID=BIAS", items),
            "lora": lambda items: _numbers("--lora", "NAME=SCALE", items),
        }
        return defaults.replace(**changes | {name: readers[name](changes[name]) for name in readers if name in changes})


NO_MODEL_FLAGS = ModelFlags()
NO_OPTION_FLAGS = OptionFlags()
