import signal
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    """Outside test files (vocabularies and chat templates), which are not part of the project."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the outside test files are not here")
    return folder


@pytest.fixture(scope="session")
def smollm_path():
    """SmolLM2-135M-Instruct as Q8_0, downloaded and converted once."""
    from ingle.gguf.sources import resolve

    return resolve("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def granite_path():
    """Granite 4.0 350M as Q8_0, downloaded and converted once. It calls tools."""
    from ingle.gguf.sources import resolve

    return resolve("ibm-granite/granite-4.0-350m")


@pytest.fixture(autouse=True)
def heed_interrupts():
    """A shell's background job ignores Ctrl-C, and so would the commands that it starts."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)
