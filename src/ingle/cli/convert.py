"""`ingle convert`."""

import sys
from pathlib import Path

from ingle.cli import terminal
from ingle.gguf import convert as conversion


def convert(source: str, out: Path, /, *, type: str = "Q8_0") -> None:
    """Convert a safetensors checkpoint to GGUF.

    Args:
        source: A checkpoint's folder, or owner/repo on the Hugging Face hub.
        out: The GGUF file to write.
        type: The type of the weights, such as F16, BF16, Q8_0, Q5_0 or Q4_0.
    """
    conversion.convert(source, out, type, progress=sys.stderr.isatty())
    terminal.note(f"Wrote {out} ({out.stat().st_size:,} bytes).")
