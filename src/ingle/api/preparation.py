"""Turns a caller's messages or prompt into an immutable request.

Each function checks and copies its input at once, and returns the slow part as a function: rendering, tokenizing and
compiling a grammar. That function no longer reads anything that the caller could change, so any thread may run it.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ingle.api import prompts
from ingle.base.options import Options
from ingle.base.reply import Event, Metrics
from ingle.chat.answers import for_answer
from ingle.chat.messages import Messages, read_messages
from ingle.chat.parser import Parser
from ingle.engine.request import Prompt
from ingle.loading.lifecycle import Language


@dataclass(frozen=True)
class PreparedRequest:
    prompt: Prompt  # goes down to the engine
    new_parser: Callable[[], Parser]  # reads the text that comes up, one for each choice
    metrics: Metrics  # what preparing cost


type Preparation = Callable[[Options], PreparedRequest]


class PlainText:
    """The parser of a raw completion, and of a request that ends before it begins."""

    def push(self, text: str) -> list[Event]:
        return [Event("text", text)]

    def finish(self, truncated: bool) -> list[Event]:
        return []


def prepare_chat(language: Language, messages: Messages, context_length: int) -> Preparation:
    if isinstance(messages, str):
        prompts.check_text("the message", messages, context_length)
    history = read_messages(messages)
    for message in history:
        prompts.check_text("a message", message["content"] or " ", context_length)

    def prepare(options: Options) -> PreparedRequest:
        chat = language.chat.prepare_history(history, options)
        prompts.check_length("the prompt", len(chat.token_ids), context_length, reserve=1)
        prompt = Prompt(chat.token_ids, chat.new_constraint, keep_control=True, preamble_length=chat.preamble_length())
        spent = Metrics(template_time=chat.template_time, tokenize_time=chat.tokenize_time)
        return PreparedRequest(prompt, chat.new_parser, spent)

    return prepare


def prepare_completion(language: Language, given: prompts.Prompt, context_length: int) -> Preparation:
    prompts.check_text("the prompt", given, context_length)
    tokenizer = language.tokenizer
    source = given if isinstance(given, str) else prompts.checked_ids("the prompt", given, tokenizer.vocab_size)

    def prepare(options: Options) -> PreparedRequest:
        started = time.perf_counter()
        tokens = prompts.token_ids("the prompt", source, tokenizer) if isinstance(source, str) else source
        spent = Metrics(tokenize_time=time.perf_counter() - started)
        prompts.check_length("the prompt", len(tokens), context_length, reserve=1)
        prompt = Prompt(tokens, language.chat.constrain_completion(options))
        return PreparedRequest(prompt, partial(_completion_parser, options), spent)

    return prepare


def _completion_parser(options: Options) -> Parser:
    return for_answer(PlainText(), options)
