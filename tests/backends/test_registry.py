import sys

import pytest

from ingle.backends import registry
from ingle.backends.llama_cpp.library import bindings
from ingle.backends.protocol import API_VERSION, Settings
from ingle.base.errors import InvalidRequestError, UnsupportedModelError
from ingle.gguf.reader import ModelFile
from tests.backends import tiny_files


def choose(name, path, **settings):
    with ModelFile(path) as file:
        return registry.choose(name, file, Settings(threads=1, **settings))


@pytest.fixture
def without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    bindings.cache_clear()


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    def install(source):
        record = tmp_path / "sample_backend-1.0.dist-info"
        record.mkdir()
        (record / "METADATA").write_text("Name: sample-backend\nVersion: 1.0\n")
        (record / "entry_points.txt").write_text("[ingle.backends]\nsample = sample_backend\n")
        (tmp_path / "sample_backend.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("sample_backend", None)


def test_auto_prefers_the_native_backend(tiny_model):
    assert choose("auto", tiny_model("llama"))[0] == "native"


def test_without_the_extra_a_refusal_names_it(tiny_model, without_the_extra):
    with pytest.raises(UnsupportedModelError, match=r"mamba.*pip install llama-cpp-python=="):
        choose("auto", tiny_model("mamba"))
    with pytest.raises(UnsupportedModelError, match=r"pip install llama-cpp-python=="):
        choose("auto", tiny_model("llama"), device="gpu")


def test_an_unknown_vocabulary_names_the_extra(tmp_path):
    with (
        ModelFile(tiny_files.write_model(tmp_path / "model.gguf", "llama", "unheard-of")) as file,
        pytest.raises(UnsupportedModelError, match=r"unheard-of.*pip install llama-cpp-python=="),
    ):
        registry.load_tokenizer(registry.find("native"), file)


def test_another_package_can_register_a_backend(tiny_model, install_plugin):
    install_plugin(f"API_VERSION = {API_VERSION}\ndef describe(file, settings): return file.path.name")
    name, provider, description = choose("sample", tiny_model("llama"))
    assert (name, provider.__name__, description) == ("sample", "sample_backend", "llama.gguf")
    with pytest.raises(InvalidRequestError, match=r"auto, native, llama.cpp, sample, not 'other'"):
        choose("other", tiny_model("llama"))


@pytest.mark.parametrize(
    ("source", "cause"), [("API_VERSION = 99", "99"), ("", "API_VERSION None"), ("import absent_module", "absent")]
)
def test_an_incompatible_backend_is_refused(tiny_model, install_plugin, source, cause):
    install_plugin(source)
    with pytest.raises(UnsupportedModelError, match=cause):
        choose("sample", tiny_model("llama"))
