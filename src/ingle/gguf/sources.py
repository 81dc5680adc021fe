"""Finds the GGUF file that a source names."""

import os
from pathlib import Path


def resolve(source: str | os.PathLike[str], progress: bool = False) -> Path:
    return Path(source)
