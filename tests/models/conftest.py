from contextlib import ExitStack
from functools import cache

import pytest

from ingle.backends import native
from ingle.backends.protocol import Settings
from ingle.gguf.reader import ModelFile
from tests.models.random_files import write_model


@pytest.fixture(scope="session")
def path_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return cache(lambda variant: write_model(folder / f"{variant}.gguf", variant))


@pytest.fixture
def run():
    """Gives a runner for a file, which is closed after the test."""
    with ExitStack() as stack:

        def start(path, **settings):
            with ModelFile(path) as file:
                backend = native.load(file, Settings(**{"threads": 1, "cache_bytes": 1 << 26} | settings))
            stack.callback(backend.close)
            runner = backend.activate()
            stack.callback(runner.close)
            return runner

        yield start
