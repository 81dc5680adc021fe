"""The functions of ingle.h, each as the method of the same name without `ingle_`, on the public Python API.

Every argument arrives as a number: a handle, an address or a length. A method returns its output parameter's value.
"""

import ctypes
import logging
import sys
import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import ingle
from ingle.capi.encoding import encode_json, encode_text, read_object, read_text, refuse_rest, take, take_flag
from ingle.capi.handles import Cancel, Handles, Model, Result
from ingle.capi.status import ABI_VERSION, Failure, Status, describe
from ingle.capi.streaming import generate

_logger = logging.getLogger("ingle.capi")


class Library:
    def __init__(self, abi_version: int, owns_interpreter: int) -> None:
        if abi_version != ABI_VERSION:
            raise ImportError(f"libingle.so has ABI {abi_version}, not {ABI_VERSION}: run `ingle capi build` again")
        self._handles = Handles()
        if owns_interpreter:
            _keep_python_quiet()

    def call(self, name: str, arguments: tuple[int, ...]) -> tuple[int, int, bytes]:
        """The status, the output and the error message."""
        try:
            return Status.OK, getattr(self, name)(*arguments) or 0, b""
        except Exception as error:
            status, message = describe(error)
            output = error.output if isinstance(error, Failure) else 0
            return status, output, encode_text(message.replace("\0", "\\0"))

    def result_json(self, result: int) -> int:
        return ctypes.addressof(self._handles.get(result, Result).buffer)

    def result_copy(self, result: int, buffer: int, room: int) -> int:
        document = self._handles.get(result, Result).buffer
        size = len(document)
        if buffer and room < size:
            raise Failure(Status.OUT_OF_BOUNDS, f"the result needs {size} bytes, and the buffer has {room}", size)
        if buffer:
            ctypes.memmove(buffer, document, size)
        return size

    def result_free(self, result: int) -> None:
        self._handles.remove(result, Result)

    def model_create(self) -> int:
        return self._handles.add(Model())

    def model_destroy(self, model: int) -> None:
        self._handles.remove(model, Model).unload(destroy=True)

    def model_load(self, model: int, config_json: int) -> None:
        holder, config = self._handles.get(model, Model), read_object("config_json", config_json)
        source, state = take(config, "source"), config.pop("state", "active")
        if not isinstance(source, str) or state not in ("cold", "warm", "active"):
            raise ingle.InvalidRequestError('source must be a string, and state one of "cold", "warm" and "active"')
        holder.load(source, state, config)

    def model_warm(self, model: int) -> None:
        self._change(model, ingle.Model.warm)

    def model_activate(self, model: int) -> None:
        self._change(model, ingle.Model.activate)

    def model_deactivate(self, model: int) -> None:
        self._change(model, ingle.Model.deactivate)

    def model_unload(self, model: int) -> None:
        self._handles.get(model, Model).unload()

    def model_state(self, model: int) -> int:
        holder = self._handles.find(model, Model)
        return holder.state if holder else 0

    def model_info(self, model: int) -> int:
        return self._result(self._model(model).info.to_dict())

    def model_get_options(self, model: int) -> int:
        return self._result(self._model(model).options.to_dict())

    def model_set_options(self, model: int, options_json: int) -> None:
        def update(target: ingle.Model) -> None:
            target.options = target.options.replace(**read_object("options_json", options_json))

        self._change(model, update)

    def count_tokens(self, model: int, text: int, length: int) -> int:
        return self._model(model).count_tokens(read_text("text", text, length))

    def count_chat_tokens(self, model: int, request_json: int) -> int:
        target, request = self._model(model), read_object("request_json", request_json)
        return target.count_chat_tokens(take(request, "messages"), **request)

    def tokenize(self, model: int, text: int, length: int, options_json: int) -> int:
        tokenizer, options = self._model(model).tokenizer, read_object("options_json", options_json, optional=True)
        add_special, special = take_flag(options, "add_special"), options.pop("special", "user_defined")
        strict = take_flag(options, "strict", default=True)
        refuse_rest(options)
        ids = tokenizer.encode(read_text("text", text, length), add_special, special, strict=strict)
        return self._result({"token_ids": ids})

    def detokenize(self, model: int, tokens_json: int) -> int:
        tokenizer, request = self._model(model).tokenizer, read_object("tokens_json", tokens_json)
        token_ids = take(request, "token_ids")
        refuse_rest(request)
        return self._result({"text": tokenizer.decode(token_ids)})

    def cancel_create(self) -> int:
        return self._handles.add(Cancel())

    def cancel_set(self, cancel: int) -> None:
        self._handles.get(cancel, Cancel).set()

    def cancel_destroy(self, cancel: int) -> None:
        self._handles.remove(cancel, Cancel)

    def chat(self, model: int, *arguments: int) -> int:
        return self._generate(self._model(model).stream_chat, "messages", *arguments)

    def complete(self, model: int, *arguments: int) -> int:
        return self._generate(self._model(model).stream_complete, "prompt", *arguments)

    def embed(self, model: int, request_json: int) -> int:
        target, request = self._model(model), read_object("request_json", request_json)
        texts, truncate = take(request, "texts"), take_flag(request, "truncate")
        options = {name: request.pop(name, None) for name in ("timeout", "cache_key")}
        refuse_rest(request)
        return self._result({"embeddings": target.embed(texts, truncate, **options).tolist()})

    def session_start(self, model: int, options_json: int) -> int:
        target = self._model(model)
        return self._handles.add(target.session(**read_object("options_json", options_json, optional=True)))

    def session_chat(self, session: int, *arguments: int) -> int:
        return self._generate(self._handles.get(session, ingle.Session).stream_chat, "messages", *arguments)

    def session_messages(self, session: int) -> int:
        return self._result({"messages": self._handles.get(session, ingle.Session).messages})

    def session_save(self, session: int, path: int) -> None:
        self._handles.get(session, ingle.Session).save(read_text("path", path))

    def session_restore(self, session: int, path: int) -> None:
        self._handles.get(session, ingle.Session).restore(read_text("path", path))

    def session_finish(self, session: int) -> None:
        self._handles.remove(session, ingle.Session).close()

    def log_level(self, level: int) -> None:
        ingle.configure_logging(level=read_text("level", level))

    def log_to_file(self, path: int) -> None:
        ingle.configure_logging(file=read_text("path", path))

    def log_silence(self) -> None:
        ingle.configure_logging(silent=True)

    def _model(self, model: int) -> ingle.Model:
        return self._handles.get(model, Model).get()

    def _change(self, model: int, change: Callable[[ingle.Model], object]) -> None:
        holder = self._handles.get(model, Model)
        with holder.changing():
            change(holder.get())

    def _result(self, value: object) -> int:
        return self._handles.add(Result(encode_json(value)))

    def _generate(self, start: Callable[..., ingle.Stream], field: str, *arguments: int) -> int:
        request_json, callback, user_data, cancel, wants_result = arguments
        if not callback and not wants_result:
            raise Failure(Status.INVALID_ARGUMENT, "callback and result are both null")
        token = self._handles.get(cancel, Cancel) if cancel else Cancel()
        request = read_object("request_json", request_json)
        prompt = take(request, field)
        status, message, reply = generate(partial(start, prompt, **request), callback, user_data, token)
        output = self._result(reply.to_dict()) if wants_result and reply else 0
        if status:
            raise Failure(status, message, output)
        return output


def _keep_python_quiet() -> None:
    """The interpreter is ours alone, and the standard streams are the host's: what Python would print is logged."""
    logging.lastResort = logging.NullHandler()  # the log is off until the host asks for it
    warnings.showwarning = lambda message, *_, **__: _logger.info("Python warned: %s", message)
    sys.unraisablehook = threading.excepthook = _log_uncaught


def _log_uncaught(fault: Any) -> None:
    _logger.error("uncaught in the background: %r", fault.exc_value)
