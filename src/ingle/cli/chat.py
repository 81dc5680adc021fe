"""The terminal chat of `ingle run`."""

import re
from collections.abc import Callable
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings

import ingle
from ingle.cli import answers, terminal

_HELP = """\
/clear        forget the conversation
/save FILE    write the conversation and its cache to a file
/load FILE    go on from a saved conversation
/stats        token counts and speeds of the last answer
/exit         leave, as does Ctrl-D
Ctrl-C stops an answer. Alt-Enter starts a new line. Up and Ctrl-R recall earlier input."""


class Chat:
    """Input history stays in memory: what the user types reaches the disk only through /save."""

    def __init__(self, model: ingle.Model, system: str | None, always_stats: bool) -> None:
        self._name = model.name
        self._session = model.session(system=system)
        self._always_stats = always_stats
        self._last: ingle.Reply | None = None
        self._commands: dict[str, Callable[[str], None]] = {
            "/clear": self._clear,
            "/save": self._save,
            "/load": self._load,
            "/stats": self._stats,
            "/help": lambda _: terminal.note(_HELP),
        }

    def run(self) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.newline())
        completer = WordCompleter([*self._commands, "/exit"], sentence=True)
        editor = PromptSession[str]("> ", key_bindings=keys, completer=completer, complete_while_typing=False)
        terminal.note(f"Chatting with {self._name}. /help lists the commands, and Ctrl-D leaves.")
        with self._session:
            while True:
                try:
                    line = editor.prompt().strip()
                    if line in ("/exit", "/quit", "/bye"):
                        return
                    self._handle(line)
                except KeyboardInterrupt:
                    continue
                except EOFError:
                    return
                except (ingle.Error, OSError) as error:
                    terminal.report(error)

    def _handle(self, line: str) -> None:
        word, _, argument = line.partition(" ")
        if word in self._commands:
            self._commands[word](argument.strip())
        elif re.fullmatch(r"/\w+", line):  # anything longer may be a path or a comment, and is a message
            terminal.note(f"There is no command {line}. /help lists them.")
        elif line:
            self._answer(line)

    def _answer(self, message: str) -> None:
        with self._session.stream_chat(message) as stream:
            try:
                answers.show(stream)
            except KeyboardInterrupt:
                stream.stop()
            self._last = stream.reply
        if self._always_stats:
            self._stats("")

    def _clear(self, _: str) -> None:
        self._session.clear()
        terminal.note("Cleared.")

    def _save(self, name: str) -> None:
        self._session.save(_file("/save", name))
        terminal.note(f"Saved to {name}.")

    def _load(self, name: str) -> None:
        self._session.restore(_file("/load", name))
        terminal.note(f"Loaded {len(self._session.messages)} messages.")

    def _stats(self, _: str) -> None:
        if self._last is None:
            terminal.note("There is no answer yet.")
        else:
            answers.show_stats(self._last)


def _file(command: str, name: str) -> Path:
    if not name:
        raise ingle.InvalidRequestError(f"{command} needs a file name")
    return Path(name).expanduser()
