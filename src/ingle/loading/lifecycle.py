"""Moves a model between cold, warm and active, and holds what each state owns."""

import dataclasses
import enum
import gc
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from ingle.backends import budgets, registry
from ingle.backends.limits import SMALLER_WEIGHTS, plan_cache, require_memory
from ingle.backends.protocol import Backend, Description, Provider, Runner, Settings
from ingle.base.errors import InvalidRequestError, ModelFileError, StateError, UnsupportedModelError
from ingle.base.locks import ProcessLock, holding
from ingle.base.log import logger
from ingle.chat.format import ChatFormat
from ingle.engine.drafting import DraftModel
from ingle.engine.loop import Engine
from ingle.gguf.reader import ModelFile
from ingle.gguf.sources import repair, resolve
from ingle.loading.config import Config
from ingle.loading.info import ModelInfo, default_options, describe_file, with_backend
from ingle.text.tokenizer import Tokenizer

_VOCABULARY_PADDING = 256  # sizes of one family pad the same vocabulary differently

_activating = ProcessLock()  # two models that planned at once would both count on the same memory


class State(enum.IntEnum):
    COLD = 0  # on disk
    WARM = 1  # weights and tokenizer in memory
    ACTIVE = 2  # KV cache and threads as well


class Language(NamedTuple):
    tokenizer: Tokenizer
    chat: ChatFormat


class _Weights(NamedTuple):
    backend: Backend
    draft: Backend | None = None
    draft_vocab_size: int = 0


class Lifecycle:
    _info: ModelInfo

    def __init__(self, path: Path, config: Config, state: State) -> None:
        self._path, self._config = path, config
        self._settings = config.backend_settings()
        self._lock = ProcessLock()
        self._language: Language | None = None
        self._weights: _Weights | None = None
        self._engine: Engine | None = None
        self._runners: list[Runner] = []
        self._load_times: list[float] = []
        with ModelFile(path) as file:
            self._read_header(file)
            self.default_options = default_options(file.metadata)
            if state >= State.WARM:
                self._load(file)
        if state is State.ACTIVE:
            try:
                self.activate()
            except BaseException:
                self.unload()
                raise

    @property
    def info(self) -> ModelInfo:
        """A default cache budget moves as other models come and go."""
        limits = [getattr(runner, "cache_bytes", None) for runner in self._runners]
        if not limits or None in limits or self._settings.cache_bytes:
            return self._info
        return dataclasses.replace(self._info, cache_bytes=sum(filter(None, limits)))

    @property
    def state(self) -> State:
        return State.ACTIVE if self._engine else State.WARM if self._weights else State.COLD

    @property
    def engine(self) -> Engine | None:
        return self._engine

    @property
    def language(self) -> Language:
        """When cold, read from the file's header on first use."""
        return self._language or self._cold_language()

    @holding("_lock")
    def _cold_language(self) -> Language:
        if self._language is None:
            with self._reopened() as file:
                self._language = self._read_language(file)
        return self._language

    def take_load_time(self) -> float:
        """The time spent loading and activating that no reply has reported yet."""
        times, self._load_times = self._load_times, []
        return sum(times)

    @holding("_lock")
    def warm(self) -> None:
        if self._weights is None:
            with self._reopened() as file:
                self._load(file)

    @holding("_lock")
    def activate(self) -> None:
        if self._weights is None:
            raise StateError("a cold model cannot be activated; call warm() first")
        if self._engine is None:
            with self._timed("activated"), _activating():
                engine = self._engine = self._start_engine(self._weights)
                budgets.rebalance()
            self._info = dataclasses.replace(self._info, context_length=engine.context_length)
            self._when_dropped = weakref.finalize(self, engine.close_soon)

    @holding("_lock")
    def deactivate(self) -> None:
        if self._engine:
            self._engine.close()
            self._when_dropped.detach()
            self._engine, self._runners = None, []

    @holding("_lock")
    def unload(self) -> None:
        self.deactivate()
        weights, self._weights, self._language = self._weights, None, None
        self._load_times.clear()
        if weights:
            weights.backend.close()
            if weights.draft:
                weights.draft.close()
            gc.collect()  # finished requests and compiled grammars hold the tokenizer in cycles
            budgets.rebalance()

    @contextmanager
    def _timed(self, done: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds = time.perf_counter() - started
        self._load_times.append(seconds)
        logger.info("%s %r on the %s backend in %.2f s", done, self._path.name, self.info.backend, seconds)

    @contextmanager
    def _reopened(self) -> Iterator[ModelFile]:
        repair(self._path, self._config.progress)
        with ModelFile(self._path) as file:
            if file.fingerprint != self._fingerprint:  # replaced since it was last read
                self._read_header(file)
                self._language = None
            yield file

    def _read_header(self, file: ModelFile) -> None:
        if file.metadata.string("general.type", None) == "adapter":
            raise ModelFileError(f"{file.path} is a LoRA adapter: load its base model, with this in adapters")
        facts = describe_file(file, self._settings)
        self._choice: tuple[Provider, Description] | None = None
        try:
            name, provider, description = registry.choose(self._config.backend, file, self._settings)
            self._choice = provider, description
            facts = with_backend(facts, name, description, self._settings)
        except UnsupportedModelError as problem:
            facts = dataclasses.replace(facts, problem=str(problem))
        self._info, self._fingerprint = facts, file.fingerprint

    def _read_language(self, file: ModelFile) -> Language:
        metadata = file.metadata
        tokenizer = (
            registry.load_tokenizer(self._choice[0], file) if self._choice else Tokenizer.from_metadata(metadata)
        )
        if self._choice and tokenizer.vocab_size > self.info.vocab_size:
            raise ModelFileError(
                f"{file.path} has {tokenizer.vocab_size} tokens but weights for {self.info.vocab_size}"
            )
        template = self._config.chat_template or metadata.string("tokenizer.chat_template", None)
        for_tools = None if self._config.chat_template else metadata.string("tokenizer.chat_template.tool_use", None)
        return Language(tokenizer, ChatFormat(tokenizer, template, self._config.dialect, for_tools))

    def _load(self, file: ModelFile) -> None:
        if self._choice is None:
            raise UnsupportedModelError(self.info.problem)
        provider, description = self._choice
        with self._timed("loaded"), ExitStack() as on_failure:
            language = self._language or self._read_language(file)
            if self._config.draft is None:
                weights = _Weights(_load_weights(provider, file, description, self._settings))
            else:
                with ModelFile(resolve(self._config.draft, self._config.progress)) as draft_file:
                    _check_vocabularies(file, draft_file)
                    plain = dataclasses.replace(self._settings, adapters={})
                    _, draft_provider, small = registry.choose(self._config.backend, draft_file, plain)
                    settings, draft_settings = _divide_cache(self._settings, description, small)
                    backend = _load_weights(provider, file, description, settings)
                    on_failure.callback(backend.close)
                    draft = _load_weights(draft_provider, draft_file, small, draft_settings)
                    weights = _Weights(backend, draft, min(small.vocab_size, description.vocab_size))
            on_failure.pop_all()
        self._language, self._weights = language, weights
        budgets.rebalance()

    def _start_engine(self, weights: _Weights) -> Engine:
        config, draft = self._config, None
        with ExitStack() as on_failure:
            runner = weights.backend.activate()
            on_failure.callback(runner.close)
            if weights.draft:
                draft = DraftModel(weights.draft.activate(), weights.draft_vocab_size, config.prefix_cache)
                on_failure.callback(draft.runner.close)
            engine = Engine(runner, prefix_cache=config.prefix_cache, speculate=config.speculate, draft=draft)
            on_failure.pop_all()
        self._runners = [runner, draft.runner] if draft else [runner]
        return engine


def _load_weights(provider: Provider, file: ModelFile, description: Description, settings: Settings) -> Backend:
    """Refuses weights or a context that cannot fit before reading anything."""
    if settings.device == "cpu":
        require_memory(description.weight_bytes, f"the weights of {file.path.name}", SMALLER_WEIGHTS)
    if settings.context_length:
        plan_cache(settings, description)
    return provider.load(file, settings)


def _check_vocabularies(file: ModelFile, draft: ModelFile) -> None:
    ours, theirs = (one.metadata.byte_strings("tokenizer.ggml.tokens") for one in (file, draft))
    shared = min(len(ours), len(theirs))
    if abs(len(ours) - len(theirs)) > _VOCABULARY_PADDING or ours[:shared] != theirs[:shared]:
        raise InvalidRequestError(f"the draft model {draft.path} has a different vocabulary from {file.path}")


def _divide_cache(settings: Settings, target: Description, draft: Description) -> tuple[Settings, Settings]:
    """Shares a stated budget so that both hold the same number of tokens. Default ones fit together as they are."""
    plain = dataclasses.replace(settings, adapters={})
    if settings.cache_bytes is None:
        return settings, plain
    ours, theirs = max(target.cache_bytes_per_token, 1), max(draft.cache_bytes_per_token, 1)
    tokens = max(settings.cache_bytes // (ours + theirs), 1)
    return (
        dataclasses.replace(settings, cache_bytes=tokens * ours),
        dataclasses.replace(plain, cache_bytes=tokens * theirs),
    )
