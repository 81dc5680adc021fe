import subprocess
import sys
from pathlib import Path


def test_damaged_files_run_or_raise_a_typed_error():
    # A direct child would inherit this process's peak memory as its own, so a shell stands between.
    command = ["sh", "-c", '"$0" -m tests.backends.damage 400; exit $?', sys.executable]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
