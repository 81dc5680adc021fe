import functools

import pytest

from tests.backends import tiny_files


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The path of the small file of an architecture."""
    folder = tmp_path_factory.mktemp("tiny")
    return functools.cache(lambda architecture: tiny_files.write_model(folder / f"{architecture}.gguf", architecture))
