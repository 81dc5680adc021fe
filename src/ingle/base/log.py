"""The `ingle` logger. It is quiet below warnings unless asked, and no prompt or reply is ever written to it."""

import logging
import os
import traceback
from pathlib import Path

from ingle.base import checks
from ingle.base.errors import InvalidRequestError, StateError

logger = logging.getLogger("ingle")

_HANDLER_NAME = "ingle"
_SILENT = logging.CRITICAL + 1


def configure_logging(
    level: str | int | None = None, file: str | os.PathLike[str] | None = None, silent: bool = False
) -> None:
    """Sets the level, appends the log to a file instead of standard error, or silences it.

    Without `level`, the level stays as set before, or comes from `INGLE_LOG_LEVEL`. Naming the same file again
    changes nothing; naming another is a `StateError` until `silent=True` has closed the first.
    """
    if silent and (level is not None or file is not None):
        raise InvalidRequestError("silent cannot be combined with a level or a file")
    if silent:
        _install(logging.NullHandler())
        logger.setLevel(_SILENT)
        return
    number = _environment_level() if level is None else _level_number("level", level)
    if file is not None:
        _log_to(Path(file).resolve())
    elif isinstance(_installed(), logging.NullHandler) or not logger.hasHandlers():
        _install(None if logging.getLogger().handlers else logging.StreamHandler())
    if level is not None or logger.level in (logging.NOTSET, _SILENT):
        logger.setLevel(number)


def log_failure(message: str, error: BaseException) -> None:
    """Logs an unforeseen error's type and where it was raised, but not its message, which might quote a prompt."""
    logger.error("%s: %s\n%s", message, type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))


def apply_environment() -> None:
    """Honours `INGLE_LOG_LEVEL`, unless the program has set a level itself."""
    if os.environ.get("INGLE_LOG_LEVEL") and logger.level == logging.NOTSET:
        configure_logging()


def _log_to(path: Path) -> None:
    current = _installed()
    if isinstance(current, logging.FileHandler):
        if Path(current.baseFilename) != path:
            raise StateError(f"the log already goes to {current.baseFilename}")
        return
    try:
        _install(logging.FileHandler(path, encoding="utf-8", errors="backslashreplace"))
    except OSError as error:
        raise InvalidRequestError(f"cannot write the log to {path}: {error.strerror}") from error


def _installed() -> logging.Handler | None:
    return next((handler for handler in logger.handlers if handler.name == _HANDLER_NAME), None)


def _install(handler: logging.Handler | None) -> None:
    if old := _installed():
        logger.removeHandler(old)
        old.close()
    logger.propagate = handler is None or type(handler) is logging.StreamHandler
    if handler:
        handler.name = _HANDLER_NAME
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        logger.addHandler(handler)


def _environment_level() -> int:
    return _level_number("INGLE_LOG_LEVEL", os.environ.get("INGLE_LOG_LEVEL") or "warning")


def _level_number(name: str, level: str | int) -> int:
    if not isinstance(level, str):
        return checks.integer(name, level, 0, _SILENT)
    number = (logging.getLevelNamesMapping() | {"OFF": _SILENT}).get(level.strip().upper())
    if number is None:
        checks.refuse(name, "one of debug, info, warning, error, critical and off", level)
    return number
