"""Everything that the command line shows passes through here, so that no model or file can control the terminal."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from cyclopts import CycloptsError, UnusedCliTokensError

import ingle

# C0 and C1 controls but tab and line feed. A carriage return could overwrite a line, unless a line feed follows.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def harmless(text: str) -> str:
    """With each control character spelled out, as in `\\x1b`."""
    return _CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", text)


def write(text: str, file: TextIO, *, dim: bool = False) -> None:
    encoding = file.encoding or "utf-8"
    shown = harmless(text).encode(encoding, "backslashreplace").decode(encoding)
    if dim and file.isatty() and not os.environ.get("NO_COLOR"):
        shown = f"\x1b[2m{shown}\x1b[0m"
    file.write(shown)
    file.flush()


def say(line: str) -> None:
    """A result, on stdout."""
    write(line + "\n", sys.stdout)


def say_json(value: object) -> None:
    """Exact, and harmless as it is, because JSON escapes all but printable ASCII."""
    say(json.dumps(value))


def note(line: str) -> None:
    """A remark, on stderr."""
    write(line + "\n", sys.stderr, dim=True)


def report(error: Exception) -> None:
    if isinstance(error, UnusedCliTokensError):
        message = f"too many arguments: {' '.join(error.unused_tokens or ())}; put quotes around a text with spaces"
    elif isinstance(error, ingle.Error | CycloptsError):
        message = str(error)
    elif isinstance(error, OSError):
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
    else:
        message = f"unexpected {type(error).__name__}: {error} (INGLE_LOG_LEVEL=debug shows where)"
    write(f"ingle: error: {' '.join(message.split())}\n", sys.stderr)


class Printer:
    """Writes a text that arrives in pieces."""

    def __init__(self, file: TextIO, *, dim: bool = False) -> None:
        self._file = file
        self._dim = dim
        self._held = ""  # a carriage return, until the next piece shows whether it ends a line
        self._mid_line = False

    def add(self, piece: str) -> None:
        text = self._held + piece
        self._held = "\r" if text.endswith("\r") else ""
        write(text.removesuffix("\r"), self._file, dim=self._dim)
        self._mid_line = not text.endswith("\n") if text else self._mid_line

    def end_line(self) -> None:
        if self._mid_line:
            self.add("\n")


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"ingle: {self.format(record)}")


@contextmanager
def showing_logs() -> Iterator[None]:
    """Warnings go to stderr, and so does the progress of compiling kernels, which is a pause that needs explaining."""
    logger, compiler = logging.getLogger("ingle"), logging.getLogger("ingle.jit")
    handler = _LogLines()
    logger.addHandler(handler)
    try:
        if os.environ.get("INGLE_LOG_LEVEL"):
            ingle.configure_logging()
        else:
            compiler.setLevel(logging.INFO)
        yield
    finally:
        logger.removeHandler(handler)
        compiler.setLevel(logging.NOTSET)
