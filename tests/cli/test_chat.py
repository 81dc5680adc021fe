"""The terminal chat, through a real pseudo-terminal."""

import os
import select
import signal
import subprocess

import pytest

import ingle
from tests.parrot import INGLE

pty = pytest.importorskip("pty")

PROMPT_SHOWN = b"\x1b[?2004h"  # the editor turns bracketed paste on once it reads keys


class Terminal:
    def __init__(self, descriptor):
        self.descriptor, self.unread = descriptor, b""

    def expect(self, text):
        while text not in self.unread:
            assert select.select([self.descriptor], [], [], 60)[0], self.unread
            self.unread += os.read(self.descriptor, 65536)
        self.unread = self.unread.partition(text)[2]

    def type(self, keys, then):
        self.expect(PROMPT_SHOWN)
        os.write(self.descriptor, keys)
        self.expect(then)


def test_a_conversation(parrot_path, tmp_path):
    ours, theirs = pty.openpty()
    command = [INGLE, "run", parrot_path, "--backend", "parrot", "--no-speculate"]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, cwd=tmp_path, env=environment) as chat:
        try:
            terminal = Terminal(ours)
            terminal.type(b"forgotten\r", then=b"forgotten\r\n")
            terminal.type(b"/clear\r", then=b"Cleared")
            terminal.type(b"bc\x01a\r", then=b"abc\r\n")  # Ctrl-A goes to the start of the line
            terminal.type(b"/stats\r", then=b"ended by stop")
            terminal.type(b"\x1b[200~" + b"z" * 3000 + b"\x1b[201~\r", then=b"\x1b[?2004l")
            terminal.expect(b"zzz")
            chat.send_signal(signal.SIGINT)
            terminal.type(b"/save\r", then=b"needs a file name")
            terminal.type(b"/save my chat\r", then=b"Saved")
            terminal.type(b"/load my chat\r", then=b"Loaded 4 messages")
            terminal.type(b"\x04", then=b"\x1b[?2004l")
            assert chat.wait(60) == 0
        finally:
            chat.kill()
            os.close(ours)
            os.close(theirs)

    with ingle.load(parrot_path, backend="parrot") as model, model.session() as session:
        session.restore(tmp_path / "my chat")
        first, echo, long, stopped = (message["content"] for message in session.messages)
    assert first == echo == "abc"
    assert 3 <= len(stopped) < len(long) == 3000
    assert list(tmp_path.iterdir()) == [tmp_path / "my chat"]
