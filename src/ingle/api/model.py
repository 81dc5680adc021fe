"""The model: one object that any number of threads and tasks may use at once."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from ingle.api import prompts
from ingle.api.generation import submit
from ingle.api.job import Job
from ingle.api.preparation import prepare_chat, prepare_completion
from ingle.api.prompts import Prompt
from ingle.api.session import Session
from ingle.api.stream import Stream
from ingle.backends.limits import require_memory
from ingle.base import checks, log
from ingle.base.errors import StateError, UnsupportedModelError
from ingle.base.options import Options
from ingle.base.reply import Reply
from ingle.chat.messages import Messages
from ingle.engine import jobs
from ingle.engine.loop import Engine
from ingle.engine.prefix_cache import Pin
from ingle.gguf.sources import resolve
from ingle.loading.config import Config, Source
from ingle.loading.info import ModelInfo
from ingle.loading.lifecycle import Lifecycle, State
from ingle.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from ingle.chat.template import ChatTemplate


def load(source: Source, /, **config: Any) -> Model:
    """An active model, from a GGUF file, a folder or `owner/repo[:QUANT]`. The keywords are the fields of `Config`."""
    model = Model.__new__(Model)
    model._open(source, config, State.ACTIVE)
    return model


class Model:
    """Made cold: the source is fetched and its header read, but no weights. Leaving a `with` block unloads it.

    Keywords named `options` below are the fields of `Options`, and override those of the `options` attribute.
    """

    def __init__(self, source: Source, /, **config: Any) -> None:
        self._open(source, config, State.COLD)

    def _open(self, source: Source, config: Mapping[str, Any], state: State) -> None:
        log.apply_environment()
        checks.path("source", source)
        self.config = Config.from_keywords(config)
        self.path: Path = resolve(source, self.config.progress).absolute()
        self._lifecycle = Lifecycle(self.path, self.config, state)
        self._options = self._lifecycle.default_options

    def __repr__(self) -> str:
        return f"<ingle.Model {self.name!r}, {self.state.name.lower()}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.unload()

    @property
    def state(self) -> State:
        return self._lifecycle.state

    @property
    def info(self) -> ModelInfo:
        return self._lifecycle.info

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def context_length(self) -> int:
        return self.info.context_length

    @property
    def tokenizer(self) -> Tokenizer:
        return self._lifecycle.language.tokenizer

    @property
    def template(self) -> ChatTemplate:
        return self._lifecycle.language.chat.template

    @property
    def active_requests(self) -> int:
        """How many requests and jobs are running or waiting."""
        engine = self._lifecycle.engine
        return engine.active_requests if engine else 0

    @property
    def options(self) -> Options:
        return self._options

    @options.setter
    def options(self, options: Options) -> None:
        if not isinstance(options, Options):
            checks.refuse("options", "an ingle.Options", options)
        self._options = options

    def warm(self) -> None:
        """Reads the weights and the tokenizer."""
        self._lifecycle.warm()

    def activate(self) -> None:
        """Gives a warm model its KV cache and threads."""
        self._lifecycle.activate()

    def deactivate(self) -> None:
        """Cancels running requests, and frees the KV cache and the threads. The weights stay."""
        self._lifecycle.deactivate()

    def unload(self) -> None:
        """Cancels running requests, and frees everything."""
        self._lifecycle.unload()

    close = unload

    def chat(self, messages: Messages, **options: Any) -> Reply:
        with self.stream_chat(messages, **options) as stream:
            return stream.reply

    def complete(self, prompt: Prompt, **options: Any) -> Reply:
        with self.stream_complete(prompt, **options) as stream:
            return stream.reply

    def stream_chat(self, messages: Messages, **options: Any) -> Stream:
        """Starts at once. A request that cannot run raises here or, on an event loop, perhaps from the stream."""
        return self._stream_chat(messages, options, None)

    def stream_complete(self, prompt: Prompt, **options: Any) -> Stream:
        """Continues a text, in which special tokens are recognised, or a list of token ids."""
        engine, chosen = self._generating_engine(), self.options.replace(**options)
        prompts.check_no_chat_options(chosen, options)
        prepare = prepare_completion(self._lifecycle.language, prompt, engine.context_length)
        return Stream(submit(self._lifecycle, engine, prepare, chosen), self)

    def session(self, system: str | None = None, **options: Any) -> Session:
        """A conversation that keeps its history and KV cache. Its options apply to every turn."""
        self.options.replace(**options)
        return Session(self, system, options)

    def count_tokens(self, text: str) -> int:
        """The prompt length that `complete` would use."""
        return len(prompts.token_ids("text", text, self.tokenizer))

    def count_chat_tokens(self, messages: Messages, **options: Any) -> int:
        """The prompt length that `chat` would use."""
        return len(self._chat_tokens(messages, options))

    def count_embedding_tokens(self, texts: str | Iterable[Prompt]) -> int:
        """How many tokens `embed` would read in all, before any truncation."""
        return sum(len(self._embedding_ids(name, text)) for name, text in _named_texts(texts))

    def logits(self, token_ids: Iterable[int], **options: Any) -> NDArray[np.float32]:
        """[len(token_ids), vocabulary]: each row scores the token that would follow. See `start_logits`."""
        return self.start_logits(token_ids, **options).result()

    def embed(self, texts: str | Iterable[Prompt], truncate: bool = False, **options: Any) -> NDArray[np.float32]:
        """One row of unit length for each text or list of token ids. See `start_embed`."""
        return self.start_embed(texts, truncate, **options).result()

    def start_logits(
        self,
        token_ids: Iterable[int],
        *,
        lora: Mapping[str, float] | None = None,
        timeout: float | None = None,
        cache_key: str | None = None,
    ) -> Job[NDArray[np.float32]]:
        engine, width = self._generating_engine(), self.info.vocab_size
        options = self.options.replace(lora=lora, timeout=timeout, cache_key=cache_key)
        prompts.check_options(options, self.info, width)
        tokens = prompts.checked_ids("token_ids", token_ids, width)
        prompts.check_length("token_ids", len(tokens), engine.context_length)
        require_memory(len(tokens) * width * 4, f"the logits of {len(tokens)} tokens", "ask for fewer tokens")
        out = np.empty((len(tokens), width), np.float32)
        job = jobs.Logits(tokens, options.lora, out, owner=options.cache_key, timeout=options.timeout)
        return Job(job, engine, self)

    def start_embed(
        self,
        texts: str | Iterable[Prompt],
        truncate: bool = False,
        *,
        timeout: float | None = None,
        cache_key: str | None = None,
    ) -> Job[NDArray[np.float32]]:
        """Tokenizes the texts, and returns while they are computed. `truncate` cuts those that are too long."""
        engine, inputs = self._active_engine(), list[list[int]]()
        limit, tokenizer = engine.context_length, self.tokenizer
        options = Options(timeout=timeout, cache_key=cache_key)
        job = jobs.Embedding(inputs, owner=options.cache_key, timeout=options.timeout)  # its time runs from here
        checks.flag("truncate", truncate)
        for name, text in _named_texts(texts):
            if not truncate:
                prompts.check_text(name, text, limit)
            ids = self._embedding_ids(name, text)
            if truncate and len(ids) > limit:  # pooling may rely on the closing token
                closing = ids[-1:] if tokenizer.add_eos and ids[-1] == tokenizer.eos_id else []
                ids = ids[: limit - len(closing)] + closing
            prompts.check_length(name, len(ids), limit)
            inputs.append(ids)
        prompts.check_length("texts", bool(inputs), limit)
        return Job(job, engine, self)

    def _embedding_ids(self, name: str, text: Prompt) -> list[int]:
        return prompts.token_ids(name, text, self.tokenizer, special="none")

    def _chat_tokens(self, messages: Messages, options: Mapping[str, Any]) -> list[int]:
        return self._lifecycle.language.chat.prepare(messages, self.options.replace(**options)).token_ids

    def _stream_chat(self, messages: Messages, options: Mapping[str, Any], pin: Pin | None) -> Stream:
        engine, chosen = self._generating_engine(), self.options.replace(**options)
        prepare = prepare_chat(self._lifecycle.language, messages, engine.context_length)
        return Stream(submit(self._lifecycle, engine, prepare, chosen, pin), self)

    def _engine_if_active(self) -> Engine | None:
        return self._lifecycle.engine

    def _active_engine(self) -> Engine:
        if engine := self._lifecycle.engine:
            return engine
        advice = "warm() and activate()" if self.state is State.COLD else "activate()"
        raise StateError(f"the model is {self.state.name.lower()}, not active; call {advice} first")

    def _generating_engine(self) -> Engine:
        engine = self._active_engine()
        if not self.info.generates:
            raise UnsupportedModelError(f"{self.name} is an encoder: it can embed, but not generate")
        return engine


def _named_texts(texts: str | Iterable[Prompt]) -> list[tuple[str, Prompt]]:
    listed = (texts,) if isinstance(texts, str) else checks.items("texts", texts)
    return [(f"texts[{index}]", text) for index, text in enumerate(listed)]
