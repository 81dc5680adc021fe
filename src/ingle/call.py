"""One call's way from a prompt to a running stream.

Rendering, tokenizing and compiling a grammar take time. The caller spends it, unless it runs an event loop: then the
engine's helper threads do, from a copy of what the caller could still change.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ingle import prompts
from ingle.chat.answers import for_answer
from ingle.chat.format import detached
from ingle.chat.messages import Messages, read_messages
from ingle.chat.parser import Parser
from ingle.engine.loop import Engine
from ingle.engine.prefix_cache import Pin
from ingle.engine.request import Request
from ingle.lifecycle import Lifecycle
from ingle.options import Options
from ingle.reply import Metrics
from ingle.stream import Stream
from ingle.transcript import PlainText, Transcript

if TYPE_CHECKING:
    from ingle.engine.constraints import Constraint


class Call:
    """It holds neither the model nor the stream, so that dropping those cancels a request that is being prepared."""

    def __init__(self, lifecycle: Lifecycle, engine: Engine, options: Options, pin: Pin | None = None) -> None:
        self._tokenizer, self._chat = lifecycle.language
        prompts.check_options(options, lifecycle.info, self._tokenizer.vocab_size)
        self._engine, self._take_load_time, self._deferred = engine, lifecycle.take_load_time, _in_event_loop()
        self._options = detached(options) if self._deferred else options
        self._request = Request(self._options, self._tokenizer, engine.context_length, pin)
        self._transcript = Transcript(self._request, lifecycle.info.name)

    def chat(self, messages: Messages, model: object) -> Stream:
        if isinstance(messages, str):
            prompts.check_text("the message", messages, self._engine.context_length)
        else:
            messages = read_messages(messages)  # also a copy, which the caller cannot change while it is prepared
            for message in messages:
                prompts.check_text("a message", message["content"] or " ", self._engine.context_length)

        def prepare() -> None:
            prepared = self._chat.prepare(messages, self._options)
            self._transcript.parse_with(prepared.new_parser)
            spent = Metrics(template_time=prepared.template_time, tokenize_time=prepared.tokenize_time)
            self._begin(prepared.token_ids, spent, prepared.new_constraint, True, prepared.preamble_length())

        return self._start(prepare, model)

    def complete(self, prompt: prompts.Prompt, model: object) -> Stream:
        prompts.check_text("the prompt", prompt, self._engine.context_length)
        if self._deferred and not isinstance(prompt, str):
            prompt = prompts.checked_ids("the prompt", prompt, self._tokenizer.vocab_size)

        def prepare() -> None:
            started = time.perf_counter()
            tokens = prompts.token_ids("the prompt", prompt, self._tokenizer)
            spent = Metrics(tokenize_time=time.perf_counter() - started)
            self._transcript.parse_with(partial(_plain_parser, self._options))
            self._begin(tokens, spent, self._chat.constrain_completion(self._options), keep_control=False)

        return self._start(prepare, model)

    def _begin(
        self,
        tokens: list[int],
        spent: Metrics,
        new_constraint: Callable[[], Constraint | None],
        keep_control: bool,
        preamble_length: int = 0,
    ) -> None:
        prompts.check_length("the prompt", len(tokens), self._engine.context_length, reserve=1)
        self._request.begin(tokens, new_constraint, keep_control, preamble_length)
        self._transcript.preparation = spent + Metrics(load_time=self._take_load_time())

    def _start(self, prepare: Callable[[], None], model: object) -> Stream:
        if not self._deferred:
            prepare()
        stream = Stream(self._transcript, self._engine, model)
        self._engine.submit(self._request, prepare if self._deferred else None)
        return stream


def _plain_parser(options: Options) -> Parser:
    return for_answer(PlainText(), options)


def _in_event_loop() -> bool:
    asyncio = sys.modules.get("asyncio")  # slow to import, and no loop runs without it
    try:
        return bool(asyncio and asyncio.get_running_loop())
    except RuntimeError:
        return False
