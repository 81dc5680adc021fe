import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

import ingle
from ingle.base.errors import InvalidRequestError, ModelFileError, UnsupportedModelError
from ingle.gguf import conversions
from ingle.gguf.naming import choose
from ingle.gguf.reader import ModelFile
from ingle.gguf.sources import resolve
from ingle.text.tokenizer import Tokenizer
from tests.gguf.files import overwrite_unseen, write_checkpoint, write_gguf

RESOLVE = "import sys; from ingle.gguf.sources import resolve; print(resolve(sys.argv[1]))"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INGLE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def checkpoint(tmp_path):
    write_checkpoint(tmp_path / "tiny")
    return tmp_path / "tiny"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository's files; what is asked for is copied from there to `downloads`."""
    remote, downloads = tmp_path / "remote", tmp_path / "downloads"
    remote.mkdir()
    downloads.mkdir()

    def download(repository, revision, allow_patterns, tqdm_class):
        for name in allow_patterns:
            shutil.copy(remote / name, downloads)
        return downloads

    monkeypatch.setattr(
        huggingface_hub, "list_repo_files", lambda _, revision: [path.name for path in remote.iterdir()]
    )
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return remote, downloads


def python(code, *arguments):
    return subprocess.Popen([sys.executable, "-c", code, *arguments], stdout=subprocess.PIPE, text=True)


def type_of(path):
    with ModelFile(path) as file:
        return file.tensors["output.weight"].type.name


def test_choosing_among_files():
    shards = ["BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf"]
    names = [
        "m-Q4_K_M.gguf",
        "m-Q8_0.gguf",
        "m.f16.gguf",
        "m-UD-Q4_K_XL.gguf",
        "m-IQ4_XS.gguf",
        "mmproj-F16.gguf",
        *shards,
    ]
    assert choose(names, None, "here") == ["m-Q4_K_M.gguf"]
    assert choose(names, "F16", "here") == ["m.f16.gguf"]
    assert choose(names, "bf16", "here") == shards
    assert choose(names, "m-Q8_0.gguf", "here") == ["m-Q8_0.gguf"]
    assert choose(["only.gguf", "mmproj.gguf", "._only.gguf"], None, "here") == ["only.gguf"]
    with pytest.raises(ModelFileError, match=r"no Q4_K file.*m-Q4_K_M"):
        choose(names, "Q4_K", "here")
    with pytest.raises(ModelFileError, match="several models"):
        choose(["one-Q4_K_M.gguf", "other-Q8_0.gguf"], None, "here")


def test_files_and_folders(tmp_path):
    with pytest.raises(ModelFileError, match="neither"):
        resolve(tmp_path)
    small, large = write_gguf(tmp_path / "m-Q4_K_M.gguf"), write_gguf(tmp_path / "m-F16.gguf")
    assert resolve(str(large)) == resolve(f"{tmp_path}:f16") == large
    assert resolve(tmp_path) == small


@pytest.mark.parametrize("source", ["models/absent.gguf", Path("owner/repo"), "./a/b", "absent", "a/b/c", "x" * 5000])
def test_a_missing_path_is_not_looked_for_on_the_hub(source, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "list_repo_files", pytest.fail)
    with pytest.raises(ModelFileError):
        resolve(source)


@pytest.mark.parametrize("source", ["", None, 3, b"x", "a\0b"])
def test_what_is_no_source(source):
    with pytest.raises(InvalidRequestError):
        resolve(source)


def test_a_checkpoint_converts_once_and_again_if_it_or_the_result_changes(cache, checkpoint):
    first = resolve(checkpoint)
    written = first.stat().st_mtime_ns
    assert (type_of(first), type_of(resolve(f"{checkpoint}:q4_0"))) == ("Q8_0", "Q4_0")
    assert resolve(checkpoint).stat().st_mtime_ns == written
    os.truncate(first, 20_000)
    assert type_of(resolve(checkpoint)) == "Q8_0"
    write_checkpoint(checkpoint, rope_theta=12345.0)
    with ModelFile(resolve(checkpoint)) as file:
        assert file.metadata["llama.rope.freq_base"] == 12345
    assert not first.exists()


def zero_the_middle(path):
    overwrite_unseen(path, path.stat().st_size // 2, bytes(4096))


@pytest.mark.parametrize("named_by", ["checkpoint", "repository", "path"])
def test_a_conversion_damaged_in_place_is_made_again(cache, hub, checkpoint, named_by):
    write_checkpoint(hub[0])
    source = "owner/repo" if named_by == "repository" else checkpoint
    path = resolve(source)
    sound = path.read_bytes()
    shutil.rmtree(hub[0])  # the checkpoint that was downloaded serves, so the revision stays
    zero_the_middle(path)
    assert resolve(path if named_by == "path" else source).read_bytes() == sound


def test_a_conversion_damaged_while_its_model_is_cold(cache, checkpoint):
    model = ingle.Model(checkpoint)
    sound = model.path.read_bytes()
    zero_the_middle(model.path)
    assert model.tokenizer.vocab_size
    assert model.path.read_bytes() == sound


def test_the_checkpoint_s_content_counts_and_its_times_do_not(cache, checkpoint):
    first, weights = resolve(checkpoint), next(checkpoint.glob("*.safetensors"))
    before = first.read_bytes()
    os.utime(weights, (1, 1))
    assert resolve(checkpoint) == first
    zero_the_middle(weights)
    assert resolve(checkpoint).read_bytes() != before


def test_another_converter_converts_again(cache, checkpoint, monkeypatch):
    written = resolve(checkpoint).stat().st_mtime_ns
    monkeypatch.setattr(conversions, "converter_digest", lambda: "newer")
    assert resolve(checkpoint).stat().st_mtime_ns != written


def test_without_its_checkpoint_an_older_conversion_serves_unless_it_is_damaged(cache, hub, monkeypatch):
    write_checkpoint(hub[0])
    path = resolve("owner/repo")
    for folder in hub:
        shutil.rmtree(folder)
    monkeypatch.setattr(conversions, "converter_digest", lambda: "newer")
    assert resolve("owner/repo") == path
    zero_the_middle(path)
    with pytest.raises(ModelFileError, match="cannot be downloaded"):
        resolve("owner/repo")


def test_a_conversion_without_a_receipt_is_made_again(cache, hub):
    write_checkpoint(hub[0])
    path = resolve("owner/repo")
    sound = path.read_bytes()
    path.with_suffix(".receipt").unlink()
    zero_the_middle(path)
    assert resolve("owner/repo").read_bytes() == sound


def test_a_cache_that_cannot_be_written(cache, checkpoint):
    cache.write_text("a file where the folder should be")
    with pytest.raises(ModelFileError, match="INGLE_CACHE_DIR"):
        resolve(checkpoint)


def test_a_full_disk_leaves_nothing_behind(cache, checkpoint):
    pytest.importorskip("resource")
    limited = f"""
import resource, ingle.base.errors, ingle.gguf.convert
resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
try: {RESOLVE}
except ingle.base.errors.ModelFileError as error: print(error)"""
    assert python(limited, checkpoint).communicate()[0].startswith("cannot write")
    assert {path.name for path in cache.glob("models/**") if path.is_file()} <= {"lock"}


def test_two_processes_convert_once_between_them(cache, checkpoint):
    slow = f"""
import time, ingle.gguf.convert as module
convert = module.convert
module.convert = lambda *arguments: (print("converting"), time.sleep(0.5), convert(*arguments))
{RESOLVE}"""
    processes = [python(slow, checkpoint) for _ in range(2)]
    lines = [line for process in processes for line in process.communicate()[0].splitlines()]
    assert sorted(lines) == sorted(["converting", *[str(resolve(checkpoint))] * 2])


def test_a_kill_during_conversion(cache, checkpoint):
    stalled = f"""
import time, ingle.gguf.checkpoint.weights as module
module.Weight.read = lambda _: (print("midway", flush=True), time.sleep(60))
{RESOLVE}"""
    with python(stalled, checkpoint) as process:
        assert process.stdout.readline() == "midway\n"
        process.kill()
    assert list(cache.rglob("*.part"))
    assert not list(cache.rglob("*.gguf"))
    assert type_of(resolve(checkpoint)) == "Q8_0"
    assert not list(cache.rglob("*.part"))


def test_a_gguf_repository_gives_the_shards_of_one_type_and_then_works_offline(cache, hub):
    remote, downloads = hub
    write_gguf(remote / "m-Q8_0.gguf", {}, {name: np.ones(8, "f4") for name in "ab"}, split_max_tensors=1)
    write_gguf(remote / "m-Q4_0.gguf")
    path = resolve("owner/repo:Q8_0")
    with ModelFile(path) as file:
        assert file.paths == sorted(downloads.iterdir())
    shutil.rmtree(remote)
    assert resolve("owner/repo:q8_0") == path


def test_a_cached_checkpoint_repository_needs_no_hub_client(cache, hub, monkeypatch):
    remote, downloads = hub
    write_checkpoint(remote)
    (remote / "pytorch_model.bin").touch()
    path = resolve("owner/repo:F16")
    assert type_of(path) == "F16"
    assert not (downloads / "pytorch_model.bin").exists()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    code = f"{RESOLVE}; print(sorted({{'huggingface_hub', 'gguf', 'filelock'}} & set(sys.modules)))"
    assert python(code, "owner/repo:F16").communicate()[0].splitlines() == [str(path), "[]"]


def test_an_unsupported_checkpoint_is_refused_before_its_weights_are_fetched(cache, hub):
    remote, downloads = hub
    write_checkpoint(remote, "mamba")
    with pytest.raises(UnsupportedModelError, match="mamba"):
        resolve("owner/repo")
    assert not list(downloads.glob("*.safetensors"))


def test_a_published_checkpoint_tokenizes_as_llama_cpp_does(smollm_path):
    tokenizer = Tokenizer.load(smollm_path)
    assert tokenizer.encode("<|im_start|>Hello world 123", True, "all") == [1, 19556, 905, 216, 33, 34, 35]


def test_offline_and_not_cached(cache, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    with pytest.raises(ModelFileError, match=r"owner/repo .* cannot be downloaded"):
        resolve("owner/repo")
