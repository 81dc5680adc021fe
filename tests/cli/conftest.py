import io
import sys

import pytest

from ingle.cli.main import main
from tests.parrot import parrot_path  # noqa: F401


@pytest.fixture
def ingle_command(capsys, monkeypatch):
    """Runs a command in this process, and gives its status, stdout and stderr."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
