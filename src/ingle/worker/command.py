"""The `ingle token-worker` command: verifies the file, then serves standard input until it ends."""

import hashlib
import logging
import os
import re
from pathlib import Path
from typing import Annotated, get_args

from cyclopts import Parameter

from ingle.base.errors import InvalidRequestError, ModelFileError
from ingle.gguf.header import MAX_HEADER_BYTES, open_file, read_header, reporting
from ingle.gguf.metadata import Metadata
from ingle.text.tokenizer import Tokenizer
from ingle.worker.protocol import MAX_CONTEXT, MAX_FRAME_BYTES, FrameTooLong, InsertSpecial, SpecialInput, Worker

_WHOLE = Parameter(converter=lambda _, tokens: int(tokens[0].value))  # the usual converter rounds fractions


def token_worker(
    *,
    model: Path,
    bytes: Annotated[int | None, _WHOLE] = None,
    sha256: str | None = None,
    memory_bytes: Annotated[int, _WHOLE] = MAX_HEADER_BYTES,
    context: Annotated[int | None, _WHOLE] = None,
    reserved_output_tokens: Annotated[int, _WHOLE] = 0,
    special_input: SpecialInput = "literal",
    insert_special: InsertSpecial = "none",
    max_frame_bytes: Annotated[int, _WHOLE] = MAX_FRAME_BYTES,
) -> None:
    """Count and encode text for one model file, over JSON Lines on standard input and output.

    Args:
        model: The GGUF file. Only its header is kept in memory.
        bytes: The size that the file must have.
        sha256: The SHA-256 that the file must have, in hexadecimal.
        memory_bytes: The most bytes that the file's header may take.
        context: The context length, from 1 to 262144. By default the trained length, within that range.
        reserved_output_tokens: The part of the context that a prompt may not use.
        special_input: Whether special tokens in text stay text (literal) or are recognised (parse).
        insert_special: Whether text gets the BOS and EOS that the file asks for (model) or not (none).
        max_frame_bytes: The longest request line, from 1 to 1048576. A longer one ends the process.
    """
    _check_range("bytes", bytes, 1, 2**64 - 1)
    _check_range("memory-bytes", memory_bytes, 1, 2**64 - 1)
    _check_range("context", context, 1, MAX_CONTEXT)
    _check_range("max-frame-bytes", max_frame_bytes, 1, MAX_FRAME_BYTES)
    if sha256 is not None and not re.fullmatch("[0-9a-fA-F]{64}", sha256):
        raise InvalidRequestError("--sha256 must be 64 hexadecimal digits")
    if special_input not in get_args(SpecialInput) or insert_special not in get_args(InsertSpecial):
        raise InvalidRequestError("--special-input must be literal or parse, and --insert-special none or model")

    metadata, digest = _read_verified(model, bytes, sha256, min(memory_bytes, MAX_HEADER_BYTES))
    context = context or _trained_context(metadata)
    _check_range("reserved-output-tokens", reserved_output_tokens, 0, context - 1)
    tokenizer = Tokenizer.from_metadata(metadata)
    worker = Worker(tokenizer, digest, context, reserved_output_tokens, max_frame_bytes, special_input, insert_special)

    logging.disable()  # this process is the worker's own, and the protocol allows no diagnostics once it is ready
    try:
        with open(0, "rb", closefd=False) as requests, open(1, "wb", closefd=False) as responses:
            worker.serve(requests, responses)
    except FrameTooLong, OSError:
        raise SystemExit(1) from None


def _check_range(flag: str, value: int | None, lowest: int, highest: int) -> None:
    if value is not None and not lowest <= value <= highest:
        raise InvalidRequestError(f"--{flag} must be from {lowest} to {highest}, not {value}")


def _read_verified(path: Path, size: int | None, sha256: str | None, budget: int) -> tuple[Metadata, str]:
    """The header and the hash come from one open file, which must not change meanwhile."""
    with open_file(path) as stream, reporting(path):
        before = os.fstat(stream.fileno())
        if size is not None and before.st_size != size:
            raise ModelFileError(f"{path} has {before.st_size} bytes, not the {size} of --bytes")
        metadata = read_header(stream, path, budget).metadata
        stream.seek(0)
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
        after = os.fstat(stream.fileno())
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise ModelFileError(f"{path} changed while it was being read")
    if sha256 is not None and digest != sha256.lower():
        raise ModelFileError(f"{path} has the SHA-256 {digest}, not that of --sha256")
    return metadata, digest


def _trained_context(metadata: Metadata) -> int:
    trained = metadata.integer(f"{metadata.string('general.architecture', '')}.context_length", MAX_CONTEXT)
    return trained if 0 < trained < MAX_CONTEXT else MAX_CONTEXT
