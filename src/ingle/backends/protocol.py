"""What the engine asks of whatever runs the network. It speaks of token sequences, never of pages or tensors.

A `Backend` is a warm model: it holds the weights. A `Runner` is an active one: it holds threads and the state of
sequences. Calls on a runner come from one thread at a time.
"""

import ctypes
from collections.abc import Generator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from ingle.gguf.reader import ModelFile

API_VERSION = 1


@dataclass(frozen=True)
class Settings:
    """The part of a model's configuration that concerns its backend, with `threads` already decided."""

    threads: int
    context_length: int | None = None  # None: the trained length, or what `cache_bytes` holds if that is less
    cache_bytes: int | None = None  # None: `budgets.default_cache_bytes()` at activation
    batch_size: int | None = None  # None: the backend's own choice
    adapters: Mapping[str, Path] = field(default_factory=dict)
    device: Literal["cpu", "gpu"] = "cpu"
    gpu_layers: int | None = None
    flash_attention: bool | None = None
    mlock: bool = False


@dataclass(frozen=True)
class Description:
    """What a backend would make of a file, known from its header alone."""

    vocab_size: int  # the width of a row of logits
    trained_context: int
    weight_bytes: int  # in memory once loaded
    cache_bytes_per_token: int
    instruction_set: str | None
    generates: bool = True  # False for an encoder, which only embeds


class Feed(NamedTuple):
    """One sequence's share of a step."""

    sequence: int
    tokens: Sequence[int]  # appended to the sequence; at least one
    outputs: int  # how many of the last tokens need their logits
    draft: int = 0  # how many of the last tokens a `trim` before this sequence's next step may remove exactly


class CacheFull(Exception):
    """There is no room for this call, and it changed nothing. Free a sequence and try again."""


class Interrupted(Exception):
    """A call was abandoned. Its sequences have grown by tokens that were not computed: trim them back, or free them."""


class Runner(Protocol):
    context_length: int  # the most tokens in one sequence; one such sequence always fits when alone
    batch_size: int  # the most tokens in one step
    chunk_unit: int  # prefill is fastest in multiples of this many tokens
    max_outputs: int  # the most rows of logits from one step
    rewinds_anywhere: bool  # every layer keeps all its state, so every length is reachable without checkpoints

    @property
    def fingerprint(self) -> str:
        """Equal for two runners only if each can `restore` the other's snapshots. Any thread may read it."""

    def create(self, adapters: Mapping[str, float]) -> int:
        """A new empty sequence, computed with these LoRA scales for life. May raise `CacheFull`."""

    def step(self, feeds: Sequence[Feed]) -> NDArray[np.float32]:
        """Runs the network once. Each sequence appears at most once. May raise `CacheFull`.

        Returns [sum of outputs, vocab_size] in the order of `feeds`. The caller may write to the array,
        which is valid until the next call.
        """

    def checkpoint(self, sequence: int) -> None:
        """Asks that `fork` and `trim` can later return to the present length. Only the latest few are kept."""

    def reachable(self, sequence: int, length: int) -> int:
        """The greatest length up to `length` that `fork` and `trim` can return to.

        Full attention can return anywhere. Windowed and recurrent layers can return to the present length,
        into the last draft, to a checkpoint, and to 0.
        """

    def fork(self, sequence: int, length: int) -> int:
        """A new sequence that starts as this one's first `length` (reachable) tokens. May raise `CacheFull`."""

    def trim(self, sequence: int, length: int) -> None:
        """Forgets all but the first `length` (reachable) tokens."""

    def free(self, sequence: int) -> None: ...

    def snapshot(self, sequence: int) -> bytes:
        """The sequence's whole state."""

    def restore(self, snapshot: bytes, length: int, adapters: Mapping[str, float]) -> int:
        """A new sequence from the snapshot of one of `length` tokens. May raise `CacheFull` or `ModelFileError`."""

    def embed(self, texts: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """[len(texts), width], pooled as the file says and not normalised. May raise `CacheFull`."""

    def close(self) -> None:
        """Ends the threads and gives back the memory of all sequences."""


# Optional capabilities of a runner. The engine uses those that it finds.


@runtime_checkable
class Interruptible(Protocol):
    def until(self, stop: ctypes.c_int64) -> AbstractContextManager[None]:
        """Within the block, computing raises `Interrupted` soon after another thread makes `stop` non-zero."""


@runtime_checkable
class EmbedsInSteps(Protocol):
    def embed_in_steps(self, text: Sequence[int], step_tokens: int) -> Generator[int, None, NDArray[np.float32]]:
        """Returns one row of `embed`. Between steps it yields how many tokens were computed: 0 if it lacks room."""


class Inputs(NamedTuple):
    """What replaces the usual inputs of one feed's tokens."""

    embeddings: NDArray[np.float32] | None = None  # [tokens, width], in place of the rows of their ids
    positions: NDArray[np.int64] | None = None  # [tokens, 4], for RoPE alone. KV slots still follow the sequence


@runtime_checkable
class TakesInputs(Protocol):
    def step_with(self, feeds: Sequence[Feed], inputs: Mapping[int, Inputs]) -> NDArray[np.float32]:
        """`step`, with `inputs` for some of the feeds' sequences."""


@runtime_checkable
class GivesHiddenStates(Protocol):
    def hidden_states(self) -> NDArray[np.float32]:
        """After the final norm, for each row of the last step's logits. Valid until the next call."""


@runtime_checkable
class GivesTopK(Protocol):
    def step_top_k(self, feeds: Sequence[Feed], k: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """`step`, giving only the ids and logits of each row's `k` best tokens, the best first."""


class Backend(Protocol):
    def activate(self) -> Runner: ...

    def close(self) -> None:
        """Gives back the weights' memory. Every runner is closed first."""


class Provider(Protocol):
    """What an `ingle.backends` entry point names: usually a module."""

    API_VERSION: int

    def describe(self, file: ModelFile, settings: Settings) -> Description:
        """Cheap. Raises `UnsupportedModelError`, naming the cause, if it cannot run this file with these settings."""

    def load(self, file: ModelFile, settings: Settings) -> Backend:
        """Reads the weights. The caller closes `file` afterwards."""
