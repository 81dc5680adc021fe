"""The Python examples of each page run as one script, in the page's order."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/tools.md", "docs/model-files.md"])
def test_the_examples_run(page, tmp_path, monkeypatch):
    examples = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)
    assert examples
    monkeypatch.chdir(tmp_path)
    Path("examples.py").write_text("\n".join(examples), "utf-8")
    runpy.run_path("examples.py", run_name="__main__")
