"""The checks that every backend makes before it allocates, or hands numbers to code that trusts them."""

from collections.abc import Callable, Sequence
from typing import Protocol

from ingle.backends import budgets, machine
from ingle.backends.protocol import Description, Feed, Settings
from ingle.base.errors import ContextLengthError, InvalidRequestError, OutOfMemoryError

SMALLER_WEIGHTS = "choose a smaller quantization, as in MODEL:Q4_0, or unload another model"
_LEAST_CONTEXT = 256  # other models may squeeze a default context, but not until it is of no use


class StepLimits(Protocol):
    context_length: int
    batch_size: int
    max_outputs: int


def require_memory(needed: int, purpose: str, remedy: str = "free some, or raise the process's limit") -> None:
    available = machine.available_bytes()
    if needed > available:
        raise OutOfMemoryError(f"{purpose} would take {_size(needed)}, and {_size(available)} is available; {remedy}")


def plan_cache(settings: Settings, description: Description) -> tuple[int, int]:
    """The context length, and how many tokens all sequences together may hold, which is at least that."""
    per_token = max(1, description.cache_bytes_per_token)
    budget = settings.cache_bytes or budgets.default_cache_bytes()
    context = settings.context_length or max(1, min(description.trained_context, budget // per_token))
    needed = context * per_token
    if settings.cache_bytes and needed > settings.cache_bytes:
        raise OutOfMemoryError(
            f"a context of {context} tokens would take {_size(needed)}, and cache_bytes is {_size(budget)}; "
            "raise cache_bytes or lower context_length"
        )
    by_default = not (settings.cache_bytes or settings.context_length)
    if by_default and context < min(description.trained_context, _LEAST_CONTEXT) and budgets.promised_bytes():
        raise OutOfMemoryError(
            f"other active models may take {_size(budgets.promised_bytes())} more, which leaves room for a context of "
            f"{context}; lower their context_length or cache_bytes, deactivate one, or set this model's cache_bytes"
        )
    if settings.device == "cpu":
        require_memory(needed, f"a context of {context} tokens", "lower context_length")
    return context, max(context, budget // per_token)


def check_tokens(tokens: Sequence[int], start: int, context_length: int, vocab_size: int) -> None:
    """That `tokens` can follow `start` others."""
    if not len(tokens):
        raise InvalidRequestError("there are no tokens to run")
    if start + len(tokens) > context_length:
        raise ContextLengthError(f"{start + len(tokens)} tokens do not fit in a context of {context_length}")
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < vocab_size:
            raise InvalidRequestError(f"the token id {token} is outside the vocabulary of {vocab_size}")


def check_step(runner: StepLimits, feeds: Sequence[Feed], length_of: Callable[[int], int], vocab_size: int) -> None:
    """`length_of` gives a sequence's present length, and raises for one that does not exist."""
    if not feeds or len({feed.sequence for feed in feeds}) < len(feeds):
        raise InvalidRequestError("a step takes at least one sequence, and each only once")
    for feed in feeds:
        check_tokens(feed.tokens, length_of(feed.sequence), runner.context_length, vocab_size)
        if not (0 <= feed.outputs <= len(feed.tokens) and 0 <= feed.draft <= len(feed.tokens)):
            raise InvalidRequestError(f"outputs and draft must be from 0 to the feed's {len(feed.tokens)} tokens")
    tokens, outputs = sum(len(feed.tokens) for feed in feeds), sum(feed.outputs for feed in feeds)
    if tokens > runner.batch_size or outputs > runner.max_outputs:
        raise InvalidRequestError(
            f"a step of {tokens} tokens and {outputs} outputs passes the limits of "
            f"{runner.batch_size} and {runner.max_outputs}"
        )


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count:,} bytes"
