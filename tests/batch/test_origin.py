"""An output holds the answers of one model under one set of settings."""

import os
import shutil
from pathlib import Path

import pytest

import ingle
from ingle.batch.origin import Origin
from tests.batch.outputs import answers, results
from tests.parrot import CONTEXT, TEMPLATE

RELEASED = Path(__file__).parent / "released"  # results.jsonl is as ingle 0.1.0 wrote it


def write_other_weights(original, path):
    """The same size, header and modification time."""
    status, content = original.stat(), original.read_bytes()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content[:-1] + b"\x01")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    return path


@pytest.fixture
def resumes(batch, write_requests, capsys):
    """Whether a job that has gained a row goes on. If not, it must have left the output as it was."""

    def run(*flags, **model):
        source, output = write_requests("abc")
        before = output.read_bytes()
        if batch(source, output, *flags, **model) == 0:
            assert answers(output) == list("abc")
            assert output.read_bytes().startswith(before)
            return True
        assert "with this model and these settings" in capsys.readouterr().err
        assert output.read_bytes() == before
        return False

    return run


def test_a_model_is_known_by_its_content(batch, resumes, write_requests, parrot_path, tmp_path):
    model = shutil.copy(parrot_path, tmp_path / parrot_path.name)
    batch(*write_requests("ab"), model=model)
    assert not resumes(model=write_other_weights(model, tmp_path / "v2" / model.name))
    assert not resumes(model=write_other_weights(model, model))
    assert resumes(model=shutil.copy(parrot_path, tmp_path / "renamed.gguf"))


def test_an_adapter_is_known_by_its_name_and_content(batch, resumes, write_requests, parrot_path, tmp_path):
    adapter = shutil.copy(parrot_path, tmp_path / "lora.gguf")  # the parrot takes any file
    batch(*write_requests("ab"), "--adapter", f"a={adapter}")
    assert not resumes()
    assert not resumes("--adapter", f"b={adapter}")
    assert not resumes("--adapter", f"a={write_other_weights(adapter, adapter)}")
    assert resumes("--adapter", f"a={parrot_path}")


def test_a_template_is_known_by_its_content(batch, resumes, write_requests, parrot_path, tmp_path):
    (tmp_path / "one").write_text(TEMPLATE)
    batch(*write_requests("ab"), "--chat-template", tmp_path / "one")
    shutil.copy(tmp_path / "one", tmp_path / "two")
    (tmp_path / "one").write_text("Be brief." + TEMPLATE)
    assert not resumes("--chat-template", tmp_path / "one")
    assert resumes("--chat-template", tmp_path / "two")


@pytest.mark.parametrize(
    "flags",
    [
        "--chat-template chatml",
        "--dialect hermes",
        "--context-length 512",
        "--cache-bytes 512",
        "--device gpu",
        "--flash-attention",
    ],
)
def test_a_setting_that_changes_answers_is_refused(batch, resumes, write_requests, flags):
    batch(*write_requests("ab"))
    assert not resumes(*flags.split())


@pytest.mark.parametrize(
    "flags",
    [
        "--threads 3 --concurrency 2 --batch-size 64 --no-prefix-cache --no-speculate --mlock",
        "--cache-bytes 1MB",
        f"--context-length {CONTEXT} --device cpu",
    ],
)
def test_other_settings_do_not_matter(batch, resumes, write_requests, flags):
    batch(*write_requests("ab"))
    assert resumes(*flags.split())


def test_a_model_that_is_replaced_before_it_loads_answers_nothing(parrot_path, tmp_path):
    path = shutil.copy(parrot_path, tmp_path / "model.gguf")
    with ingle.Model(path, backend="parrot") as model:
        origin = Origin.of(model)
        write_other_weights(path, path)
        with pytest.raises(ingle.ModelFileError, match="began this job"):
            origin.load(model)


def test_the_output_of_the_first_release_resumes(batch, parrot_path, tmp_path, capsys):
    source, output = (shutil.copy(RELEASED / name, tmp_path / name) for name in ("requests.jsonl", "results.jsonl"))
    answered = output.read_bytes().splitlines()[:3]
    source.write_bytes(source.read_bytes().replace(b"-1", b'1, "max_tokens": 1'))
    assert batch(source, output, model=shutil.copy(parrot_path, tmp_path / "other.gguf")) == 1
    assert batch(source, output) == 0
    assert "4 answered (3 by an earlier run)" in capsys.readouterr().err
    assert output.read_bytes().splitlines()[:3] == answered
    assert [row["custom_id"] for row in results(output)] == ["chat", "text", "vector", "refused"]

    assert batch(source, output) == 0
    assert batch(source, output, model=write_other_weights(parrot_path, tmp_path / "v2" / parrot_path.name)) == 1
