"""A conversation that keeps its history and its KV cache between turns."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from os import PathLike
from typing import Any, NamedTuple, Protocol, Self

from ingle.api import session_file
from ingle.api.generation import Generation
from ingle.api.stream import Stream
from ingle.base import checks
from ingle.base.errors import Error, InvalidRequestError, StateError
from ingle.base.locks import ProcessLock, holding
from ingle.base.options import Options
from ingle.base.reply import Reply
from ingle.engine.loop import Engine
from ingle.engine.prefix_cache import Pin
from ingle.engine.snapshots import restore_snapshot, take_snapshot

type Message = dict[str, Any]
type Said = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]


class _Host(Protocol):
    """What a session needs of its model."""

    @property
    def options(self) -> Options: ...

    def _stream_chat(self, messages: list[Message], options: Mapping[str, Any], pin: Pin) -> Stream: ...

    def _chat_tokens(self, messages: list[Message], options: Mapping[str, Any]) -> list[int]: ...

    def _engine_if_active(self) -> Engine | None: ...


class _Turn(NamedTuple):
    said: list[Message]
    generation: Generation  # and not its stream, whose reader must be able to drop it


class Session:
    """One turn runs at a time. A turn that is cancelled or fails leaves no trace; one that is stopped stays."""

    def __init__(self, model: _Host, system: str | None, options: Mapping[str, Any]) -> None:
        self._model, self._options = model, options
        self._last_options = options  # those of the latest turn
        self._pin = Pin()
        self._opening = [] if system is None else [{"role": "system", "content": checks.text("system", system)}]
        self._history: list[Message] = list(self._opening)
        self._turn: _Turn | None = None  # the latest, not yet part of `_history`
        self._closed = False
        self._lock = ProcessLock()

    @property
    @holding("_lock")
    def messages(self) -> list[Message]:
        """A copy of the history, without a turn that is still running. Assign to replace it."""
        return copy.deepcopy(self._history + self._turn_messages())

    @messages.setter
    @holding("_lock")
    def messages(self, messages: Sequence[Mapping[str, Any]]) -> None:
        self._settle()
        self._history = _own_copy(messages)

    def chat(self, message: Said, **options: Any) -> Reply:
        """`message` is the user's text, one message, or several (such as tool results)."""
        with self.stream_chat(message, **options) as stream:
            return stream.reply

    @holding("_lock")
    def stream_chat(self, /, message: Said, **options: Any) -> Stream:
        if message == "":
            raise InvalidRequestError("the message is empty")
        if isinstance(message, str):
            message = {"role": "user", "content": message}
        said = _own_copy([message] if isinstance(message, Mapping) else message)
        self._settle()
        options = {**self._options, **options}
        stream = self._model._stream_chat(self._history + said, options, self._pin)
        self._turn, self._last_options = _Turn(said, stream._generation), options
        return stream

    @holding("_lock")
    def clear(self) -> None:
        """Starts again from the system message."""
        self._settle()
        self._reset(self._opening)

    @holding("_lock")
    def save(self, path: str | PathLike[str]) -> None:
        """Writes the history and the KV state to one file that only its owner can read."""
        target = checks.path("path", path)
        self._settle()
        snapshot = None
        if engine := self._model._engine_if_active():
            snapshot = engine.run_with_state(partial(take_snapshot, pin=self._pin, likely_next=self._likely_next()))
        session_file.write(target, self._history, snapshot)

    @holding("_lock")
    def restore(self, path: str | PathLike[str]) -> None:
        """Replaces the conversation with a saved one. KV state that does not fit this model is computed again."""
        messages, snapshot = session_file.read(checks.path("path", path))
        self._settle()
        self._reset(messages)
        self._opening = [message for message in messages[:1] if message.get("role") == "system"]
        engine = self._model._engine_if_active()
        if engine and snapshot:
            owner = self._model.options.replace(**self._last_options).cache_key
            engine.run_with_state(partial(restore_snapshot, pin=self._pin, saved=snapshot, owner=owner))

    @holding("_lock")
    def close(self) -> None:
        """Cancels a running turn and releases the KV cache. `messages` can still be read."""
        if self._turn:
            self._turn.generation.cancel_if_running()
        with suppress(StateError):  # closed already
            self._settle()
        self._closed = True
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._release()

    def _likely_next(self) -> list[int]:
        """The prompt of one more message. Templates may write the last turn anew in it, without its reasoning."""
        role = "tool" if self._history and self._history[-1].get("tool_calls") else "user"
        try:
            return self._model._chat_tokens([*self._history, {"role": role, "content": "?"}], self._last_options)
        except Error:  # a history that cannot be continued is still worth saving
            return []

    def _turn_messages(self) -> list[Message]:
        if self._turn is None or not self._turn.generation.done:
            return []
        reply, error = self._turn.generation.outcome()
        if error or reply.finish_reason == "cancelled":
            return []
        stopped_early = self._turn.generation.transcript.stopped and not (reply.text.strip() or reply.tool_calls)
        return [*self._turn.said] if stopped_early else [*self._turn.said, reply.message]  # and so no empty turn

    def _settle(self) -> None:
        if self._closed:
            raise StateError("the session is closed")
        if self._turn is None:
            return
        if not self._turn.generation.settle():
            raise StateError("the session's last turn is still running; read it to its end, stop it or cancel it")
        self._history += self._turn_messages()
        self._turn = None

    def _reset(self, history: list[Message]) -> None:
        self._release()
        self._history, self._pin = list(history), Pin()

    def _release(self) -> None:
        self._pin.closed = True
        if engine := self._model._engine_if_active():
            engine.release(self._pin)


def _own_copy(messages: object) -> list[Message]:
    try:
        return [copy.deepcopy(checks.mapping("each message", one)) for one in checks.items("messages", messages)]
    except (TypeError, RecursionError) as error:
        raise InvalidRequestError(f"a message must hold plain data: {error}") from error
