"""What the host's handles stand for. Any threads may use these at once."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import ingle
from ingle.capi.status import Failure, Status

_FIRST_HANDLE = 0x10_0000  # well above the small numbers that a careless host might pass


class Handles:
    """Numbers are never reused, so a stale handle cannot reach a newer object."""

    def __init__(self) -> None:
        self._objects: dict[int, object] = {}
        self._numbers = count(_FIRST_HANDLE)
        self._lock = threading.Lock()

    def add(self, value: object) -> int:
        with self._lock:
            handle = next(self._numbers)
            self._objects[handle] = value
        return handle

    def find[T](self, handle: int, kind: type[T]) -> T | None:
        value = self._objects.get(handle)
        return value if isinstance(value, kind) else None

    def get[T](self, handle: int, kind: type[T]) -> T:
        value = self.find(handle, kind)
        if value is None:
            problem = "null" if not handle else "of another kind" if handle in self._objects else "destroyed or unknown"
            raise Failure(Status.INVALID_HANDLE, f"the {kind.__name__.lower()} handle is {problem}")
        return value

    def remove[T](self, handle: int, kind: type[T]) -> T:
        with self._lock:
            value = self.get(handle, kind)
            del self._objects[handle]
        return value


class Result:
    def __init__(self, document: bytes) -> None:
        self.buffer = ctypes.create_string_buffer(document)  # with a NUL


class Model:
    """A handle exists before it has a model, and its model can be replaced."""

    def __init__(self) -> None:
        self._model: ingle.Model | None = None
        self._destroyed = False
        self._changing = threading.Lock()

    @property
    def state(self) -> int:
        model = self._model
        return model.state.value if model else 0

    def get(self) -> ingle.Model:
        model = self._model
        if model is None:
            raise ingle.StateError("the handle has no model: call ingle_model_load first")
        return model

    @contextmanager
    def changing(self) -> Iterator[None]:
        """One change at a time, and none after `destroy`, which would leave memory that no handle can release."""
        with self._changing:
            if self._destroyed:
                raise Failure(Status.INVALID_HANDLE, "the model handle is destroyed")
            yield

    def load(self, source: str, state: str, config: dict[str, Any]) -> None:
        with self.changing():
            if self.state:
                raise ingle.StateError("the handle's model is loaded: call ingle_model_unload first")
            model = (ingle.load if state == "active" else ingle.Model)(source, **config)
            if state == "warm":
                model.warm()
            self._model = model

    def unload(self, destroy: bool = False) -> None:
        with self.changing():
            self._destroyed = destroy
            if self._model:
                self._model.unload()


class Cancel:
    def __init__(self) -> None:
        self.is_set = False
        self._actions: list[Callable[[], object]] = []
        self._lock = threading.Lock()

    def set(self) -> None:
        with self._lock:
            self.is_set = True
            for action in self._actions:
                action()

    @contextmanager
    def watching(self, action: Callable[[], object]) -> Iterator[None]:
        """Calls `action` if the token is set before the block ends, and never afterwards."""
        with self._lock:
            self._actions.append(action)
            if self.is_set:
                action()
        try:
            yield
        finally:
            with self._lock:
                self._actions.remove(action)
