"""Tries a file in a child process before this one opens it, since llama.cpp aborts on many that are damaged."""

import hashlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from ingle.backends.llama_cpp.library import BINDINGS_VERSION, bindings
from ingle.base.child import run_module
from ingle.base.errors import ModelFileError, UnsupportedModelError
from ingle.base.storage import cache_dir
from ingle.gguf.reader import ModelFile

REFUSED = 75  # the child's status after an ordinary error, which this process can safely meet for itself


def require_survivable(files: Sequence[ModelFile], depth: Literal["outline", "run"], threads: int) -> None:
    """`files` are a model and its adapters. An outline reads no weights. A pass is remembered until a file changes."""
    bindings()
    key = ascii((BINDINGS_VERSION, depth, [file.fingerprint for file in files]))
    passed = cache_dir() / "trials" / hashlib.sha256(key.encode()).hexdigest()[:32]
    with suppress(OSError):
        passed.stat()
        return
    arguments = [depth, str(threads), *(str(file.path) for file in files)]
    try:
        done = run_module("ingle.backends.llama_cpp.trial_child", arguments, os.environ | {"GGML_NO_BACKTRACE": "1"})
    except OSError as error:
        raise UnsupportedModelError(f"cannot start {sys.executable!r} to try {files[0].path}: {error}") from error
    if done.returncode == 0:
        with suppress(OSError):  # the next load then makes the trial again
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()
    elif done.returncode != REFUSED:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ModelFileError(
            f"llama.cpp crashes on {files[0].path}, which may be damaged: {last_words or f'status {done.returncode}'}"
        )
