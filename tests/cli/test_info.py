"""`ingle info` on the native backend."""

import json

import gguf
import numpy as np
import pytest

from ingle.backends import machine
from tests.models.random_files import Sizes, sketch_of, write_model


@pytest.fixture
def info(ingle_command):
    def rows(*arguments):
        status, out, err = ingle_command("info", *arguments, "--backend", "native")
        assert (status, err) == (0, "")
        return {line[:15].strip(): line[15:] for line in out.splitlines()}

    return rows


@pytest.mark.parametrize(("type_name", "grows"), [("Q4_K", False), ("TQ1_0", True), ("IQ2_XXS", True)])
def test_it_says_when_the_weights_outgrow_the_file(info, tmp_path, type_name, grows):
    kind = gguf.GGMLQuantizationType[type_name]

    def zeros(name, shape, gain):
        return np.zeros(gguf.quant_shape_to_byte_shape(shape, kind), np.uint8), kind

    sizes = Sizes(vocabulary=512, width=256, hidden=256, heads=8, layers=1)
    path = sketch_of("qwen3", sizes).write(tmp_path / "model.gguf", zeros)
    assert ("more than the file" in info(path)["weights"]) == grows


@pytest.mark.parametrize(
    ("available", "flags", "cause"),
    [
        (1 << 30, ["--context-length", 500, "--cache-bytes", "1kB"], "cache_bytes"),
        (1 << 30, ["--cache-bytes", 1], "cache_bytes"),
        (1 << 30, ["--context-length", 10**8], "a context of 100000000 tokens"),
        (1 << 19, [], "the weights"),
    ],
)
def test_what_does_not_fit_does_not_run(info, ingle_command, tmp_path, monkeypatch, available, flags, cause):
    path = write_model(tmp_path / "model.gguf", "qwen3")
    monkeypatch.setattr(machine, "physical_bytes", lambda *_: available)
    rows = info(path, *flags)
    assert (rows["runs here"][:3], cause in rows["runs here"], "memory needed" in rows) == ("no:", True, True)
    assert cause in json.loads(ingle_command("info", path, *flags, "--json")[1])["problem"]


def test_an_encoder_only_embeds(info, tmp_path):
    assert "embeddings only" in info(write_model(tmp_path / "model.gguf", "bert"))["runs here"]


def test_an_unused_tensor_is_named(info, tmp_path):
    sketch = sketch_of("qwen3")
    sketch.norms("spare")
    assert "spare.weight" in info(sketch.write(tmp_path / "model.gguf"))["runs here"]
