import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ingle.base.storage import replacing

WRITER = """
import pathlib, sys
from ingle.base.storage import replacing
with replacing(pathlib.Path(sys.argv[1])) as draft:
    draft.write_text("theirs")
    print(flush=True)
    input()"""


def write(path, text):
    with replacing(path) as draft:
        draft.write_text(text)


def contents(folder):
    return sorted(path.read_text() for path in folder.iterdir())


@pytest.fixture
def writer(tmp_path):
    """Another process, halfway through writing `chat`."""
    command = [sys.executable, "-c", WRITER, tmp_path / "chat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.kill()


@pytest.mark.parametrize("name", ["chat", "another"])
def test_the_next_write_removes_what_a_killed_writer_left(tmp_path, writer, name):
    writer.kill()
    writer.wait()
    assert contents(tmp_path) == ["theirs"]
    write(tmp_path / name, "ours")
    assert contents(tmp_path) == ["ours"]


def test_a_living_writer_keeps_its_draft(tmp_path, writer):
    write(tmp_path / "chat", "ours")
    writer.communicate(b"\n")
    assert (writer.returncode, contents(tmp_path)) == (0, ["theirs"])


def test_an_earlier_release_s_draft_goes_and_other_programs_files_stay(tmp_path):
    (tmp_path / ".chat.k3_x9q0z.part").write_text("earlier")
    (tmp_path / ".film.k3_x9q0z.part").write_text("foreign")
    write(tmp_path / "chat", "ours")
    assert contents(tmp_path) == ["foreign", "ours"]


def test_many_writers_at_once(tmp_path):
    texts = [str(number) * 1000 for number in range(100)]
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(write, [tmp_path / ("x" * 255)] * len(texts), texts))
    (text,) = contents(tmp_path)
    assert text in texts
