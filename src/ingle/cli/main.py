"""The entry point. A command's module is imported only when that command runs, so that `--help` is quick."""

import io
import logging
import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

import ingle
from ingle.cli import terminal

_COMMANDS = {
    "run": ("ingle.cli.run:run", "Answer a prompt, or chat in the terminal."),
    "serve": ("ingle.cli.serve:serve", "Serve models to OpenAI and Anthropic clients."),
    "batch": ("ingle.cli.batch:batch", "Answer an OpenAI batch file, here or on Ray."),
    "info": ("ingle.cli.info:info", "Show what a model is, and whether and how it runs here."),
    "tokenize": ("ingle.cli.tokenize:tokenize", "Show or count the tokens of a text."),
    "convert": ("ingle.cli.convert:convert", "Convert a safetensors checkpoint to GGUF."),
    "bench": ("ingle.cli.bench:bench", "Measure a model's speed beside this machine's limits."),
    "token-worker": ("ingle.worker.command:token_worker", "Count and encode text over JSON Lines."),
}

_FAILED, _MISUSED, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141


def build_app() -> App:
    app = App(
        name="ingle",
        help="Run GGUF language models.",
        version=ingle.__version__,
        help_format="plaintext",
        default_parameter=Parameter(negative_iterable=(), negative_none=()),
        result_action="return_value",
        print_error=False,
        exit_on_error=False,
    )
    for position, (name, (function, summary)) in enumerate(_COMMANDS.items()):
        app.command(function, name=name, help=summary, sort_key=position)
    capi = App(name="capi", help="Build the C library.", sort_key=len(_COMMANDS))
    capi.command("ingle.capi.build:build", help="Write libingle.so, ingle.h and ingle.pc for this installation.")
    app.command(capi)
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Every failure is one line on stderr. INGLE_LOG_LEVEL=debug adds the traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")  # a file or a pipe gets the same bytes in every locale
    try:
        with terminal.showing_logs():
            return _run(arguments)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # as in `ingle run ... | head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except Exception as error:
        terminal.report(error)
        return _MISUSED if isinstance(error, CycloptsError) else _FAILED


def _run(arguments: Sequence[str] | None) -> int:
    """A command may return its exit status."""
    try:
        result = build_app()(arguments)
        sys.stdout.flush()
    except Exception:
        logging.getLogger("ingle.cli").debug("the command failed", exc_info=True)
        raise
    return result if isinstance(result, int) else 0
