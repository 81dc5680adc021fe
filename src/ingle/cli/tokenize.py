"""`ingle tokenize`."""

import json as jsonlib
import sys
from pathlib import Path
from typing import Literal

from ingle import InvalidRequestError, Tokenizer
from ingle.cli import files, terminal
from ingle.cli.flags import Source, Switch
from ingle.gguf.sources import resolve


def tokenize(
    model: Source,
    text: str | None = None,
    /,
    *,
    file: Path | None = None,
    count: Switch = False,
    pieces: Switch = False,
    add_special: Switch = False,
    special: Literal["none", "user_defined", "all"] = "all",
    lossy: Switch = False,
) -> None:
    """Show or count the tokens of a text.

    Args:
        text: By default, standard input.
        file: Read the text from this file.
        count: Print only the number of tokens.
        pieces: Print each id with its text, one to a line.
        add_special: Add the BOS and EOS tokens that the model asks for.
        special: Which special tokens to recognise in the text.
        lossy: Leave out bytes that have no token, as llama.cpp does. By default they are an error.
    """
    if text is not None and file:
        raise InvalidRequestError("give a text or --file, not both")
    if count and pieces:
        raise InvalidRequestError("give --count or --pieces, not both")
    tokenizer = Tokenizer.load(resolve(model, progress=sys.stderr.isatty()))
    text = files.read_text(file or files.STDIN) if text is None else text
    ids = tokenizer.encode(text, add_special, special, strict=not lossy)
    if count:
        terminal.say(str(len(ids)))
    elif pieces:
        terminal.say("\n".join(f"{token}\t{_quoted(tokenizer.token_bytes(token))}" for token in ids))
    else:
        terminal.say_json(ids)


def _quoted(piece: bytes) -> str:
    """A piece that holds part of a character is shown as bytes."""
    try:
        return jsonlib.dumps(piece.decode(), ensure_ascii=False)
    except UnicodeDecodeError:
        return repr(piece)
