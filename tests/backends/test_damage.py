import subprocess
import sys
from pathlib import Path


def test_damaged_files_run_or_raise_a_typed_error():
    command = [sys.executable, "-m", "tests.backends.damage", "400"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
