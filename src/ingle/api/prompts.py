"""Checks what a caller asks for against the model, before the engine sees it."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ingle.base import checks
from ingle.base.errors import ContextLengthError, InvalidRequestError
from ingle.base.options import Options
from ingle.loading.info import ModelInfo
from ingle.text.tokenizer import Special, Tokenizer

type Prompt = str | Iterable[int]

_CHAT_ONLY = ("tools", "tool_choice", "parallel_tool_calls", "thinking", "reasoning_budget", "template_args")
_CHARACTERS_PER_TOKEN = 256  # more than any token spells
_ALWAYS_TOKENIZED = 1 << 20  # characters


def token_ids(name: str, prompt: Prompt, tokenizer: Tokenizer, special: Special = "all") -> list[int]:
    if isinstance(prompt, str):
        ids = tokenizer.encode(prompt, add_special=True, special=special, strict=True)
        # A prompt that was rendered from a template already spells the BOS that the file asks for.
        return ids[1:] if tokenizer.add_bos and ids[:2] == [tokenizer.bos_id] * 2 else ids
    return checked_ids(name, prompt, tokenizer.vocab_size)


def checked_ids(name: str, ids: Any, vocab_size: int) -> list[int]:
    listed = list(checks.items(name, ids.tolist() if isinstance(ids, np.ndarray) else ids))
    if listed and set(map(type, listed)) == {int} and min(listed) >= 0 and max(listed) < vocab_size:
        return listed
    return [checks.integer(f"each token id in {name}", token, 0, vocab_size - 1) for token in listed]


def check_text(name: str, prompt: Prompt, context_length: int) -> None:
    """Refuses an empty text, and a hopelessly long one without taking the time to tokenize it."""
    if not isinstance(prompt, str):
        return
    if not prompt:
        raise InvalidRequestError(f"{name} is empty")
    if len(prompt) > max(_ALWAYS_TOKENIZED, _CHARACTERS_PER_TOKEN * context_length):
        raise ContextLengthError(f"{name} has {len(prompt)} characters, and the context holds {context_length} tokens")


def check_length(name: str, length: int, context_length: int, reserve: int = 0) -> None:
    if not length:
        raise InvalidRequestError(f"{name} is empty")
    if length + reserve > context_length:
        full = ", which leaves no room for a reply" if length == context_length else ""
        raise ContextLengthError(f"{name} has {length} tokens, and the context holds {context_length}{full}")


def check_options(options: Options, info: ModelInfo, vocab_size: int) -> None:
    checked_ids("logit_bias", list(options.logit_bias), vocab_size)
    checked_ids("stop_token_ids", options.stop_token_ids, vocab_size)
    checks.known_names("LoRA adapter", options.lora, info.adapters)


def check_no_chat_options(options: Options, asked: Mapping[str, Any]) -> None:
    plain = Options()
    for name in _CHAT_ONLY:
        if name in asked and getattr(options, name) != getattr(plain, name):
            raise InvalidRequestError(f"{name} is an option of chat, and means nothing to a raw completion")
