"""Runs one of ingle's modules in a process of its own, which imports the same packages as this one."""

import os
import subprocess
import sys
from collections.abc import Iterable, Mapping


def run_module(
    module: str, arguments: Iterable[str], environment: Mapping[str, str]
) -> subprocess.CompletedProcess[bytes]:
    variables = {**environment, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    if sys.flags.ignore_environment:
        variables.pop("PYTHONHOME", None)
    command = [sys.executable, "-P", "-m", module, *arguments]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=variables)
