"""Loads llama-cpp-python's low-level bindings on first use, and routes llama.cpp's log."""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ingle.base.errors import UnsupportedModelError

# The bindings mirror C structures that change between releases, so no other release is safe to call.
BINDINGS_VERSION = "0.3.38"
INSTALL = f"`pip install llama-cpp-python=={BINDINGS_VERSION}`"

logger = logging.getLogger("ingle.llama_cpp")

_WARNING, _ERROR = 3, 4  # of enum ggml_log_level
_complaints: ContextVar[list[str] | None] = ContextVar("complaints", default=None)


@functools.cache
def bindings() -> Any:
    try:
        import llama_cpp
    except (ImportError, OSError, RuntimeError) as error:
        raise UnsupportedModelError(
            f"the llama.cpp backend, for GPUs and more architectures, needs {INSTALL} ({error})"
        ) from error
    if llama_cpp.__version__ != BINDINGS_VERSION:
        raise UnsupportedModelError(
            f"the llama.cpp backend needs llama-cpp-python {BINDINGS_VERSION}, not {llama_cpp.__version__}: {INSTALL}"
        )
    llama_cpp.llama_log_set(_log_callback(llama_cpp), None)
    llama_cpp.llama_backend_init()
    return llama_cpp


@contextmanager
def complaints() -> Iterator[list[str]]:
    """Collects this thread's warnings and errors from llama.cpp, which is all the reason it gives for a failure."""
    lines: list[str] = []
    token = _complaints.set(lines)
    try:
        yield lines
    finally:
        _complaints.reset(token)


@functools.cache  # keeps the C function alive, as llama.cpp holds it for the life of the process
def _log_callback(llama_cpp: Any) -> Any:
    return llama_cpp.llama_log_callback(_log)


def _log(level: int, text: bytes, _: object) -> None:
    line = "".join(filter(str.isprintable, text.decode(errors="replace").replace("\n", " "))).strip()
    collected = _complaints.get()
    if level in (_WARNING, _ERROR) and collected is not None:
        collected.append(line)
        logger.info("%s", line)  # if it matters, the caller raises an error that repeats it
    elif line.strip("."):  # loading reports its progress in dots
        logger.log({_WARNING: logging.WARNING, _ERROR: logging.ERROR}.get(level, logging.DEBUG), "%s", line)
