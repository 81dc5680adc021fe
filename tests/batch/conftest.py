import json
import shutil
import subprocess

import pytest

from ingle.cli.main import main
from tests.parrot import parrot_path  # noqa: F401


@pytest.fixture
def write_requests(tmp_path):
    """Writes chats with the ids 0, 1, ... and gives the paths of the input and the output."""

    def write(texts, **options):
        bodies = ({"model": "any", "messages": [{"role": "user", "content": text}]} | options for text in texts)
        lines = (
            json.dumps({"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions", "body": body})
            for number, body in enumerate(bodies)
        )
        (tmp_path / "in.jsonl").write_text("\n".join(lines) + "\n")
        return tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    return write


@pytest.fixture
def batch(parrot_path):  # noqa: F811
    """Runs the command, and gives its status."""

    def run(source, output, *flags, model=parrot_path):
        return main(list(map(str, ["batch", model, source, output, "--backend", "parrot", *flags])))

    return run


@pytest.fixture
def without_shared_memory():
    """The start of a command line, whose program then finds /dev/shm read-only."""
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -rt tmpfs none /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    return prefix
