import os
import random
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from ingle.base.errors import Error, ModelFileError, StateError, UnsupportedModelError
from ingle.gguf.header import read_metadata
from ingle.gguf.reader import ModelFile
from ingle.gguf.types import BY_NAME
from ingle.text.tokenizer import Tokenizer
from tests.gguf.files import bpe_keys, raw_gguf, string, write_gguf

TENSORS = {
    "a": np.arange(15, dtype=np.float32).reshape(3, 5),
    "b": np.arange(7, dtype=np.float16),
    "c": np.arange(24, dtype=np.float32).reshape(2, 3, 4),
}
KEYS = {"n": 7, "x": 0.5, "s": "é", "f": True, "list": ["a", "", "ü"], "numbers": [1, -2], "nan": float("nan")}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def assert_holds_tensors(file):
    assert list(file.tensors) == list(TENSORS)
    for name, expected in TENSORS.items():
        values = np.empty(file.tensors[name].shape, expected.dtype)
        file.read_into(file.tensors[name], 0, values)
        np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize("alignment", [None, 8, 4096])
@pytest.mark.parametrize("version", [2, 3])
def test_reads_what_the_gguf_package_wrote(path, alignment, version):
    data = bytearray(write_gguf(path, KEYS, TENSORS, alignment).read_bytes())
    data[4] = version
    path.write_bytes(data)
    with ModelFile(path) as file:
        assert_holds_tensors(file)
        assert (file.size, file.paths) == (len(data), [path])
        assert [file.metadata[key] for key in ("n", "x", "s", "f", "list")] == [7, 0.5, "é", True, ["a", "", "ü"]]
        assert file.metadata.array("numbers").tolist() == [1, -2]


def test_getters_check_types_and_name_the_key(path):
    metadata = read_metadata(write_gguf(path, KEYS))
    assert (metadata.number("n"), metadata.integer("absent", None), metadata.number("absent", 2)) == (7.0, None, 2)
    for getter, key in [("integer", "f"), ("integer", "x"), ("number", "nan"), ("string", "absent"), ("array", "list")]:
        with pytest.raises(ModelFileError, match=repr(key)):
            getattr(metadata, getter)(key)


def test_strings_across_many_reads(path):
    words = ["x" * (i % 300) for i in range(20_000)] + ["y" * 3_000_000, ""]
    value = struct.pack("<IIQ", 9, 8, len(words)) + b"".join(string(word.encode()) for word in words)
    path.write_bytes(raw_gguf([(b"words", value), (b"after", struct.pack("<II", 4, 5))]))
    assert dict(read_metadata(path)) == {"words": words, "after": 5}


def test_sizes_of_types_agree_with_the_gguf_package():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        if kind.name != "Q8_1":  # never stored in files; the package has an older size than ggml
            assert BY_NAME[kind.name] == (kind.value, kind.name, *sizes)


@pytest.mark.parametrize(("name", "block_bytes"), [("Q2_0", 36), ("PQ2_0", 34)])
@pytest.mark.parametrize("count", [1, 3])
def test_spacing_tells_the_two_layouts_of_type_42_apart(path, name, block_bytes, count):
    size = 64 * block_bytes
    entries = [(b"t%d" % i, (256, 32), 42, i * size) for i in range(count)]
    path.write_bytes(raw_gguf([], entries, bytes(count * size)))
    with ModelFile(path) as file:
        assert {(tensor.type.name, tensor.nbytes) for tensor in file.tensors.values()} == {(name, size)}
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ModelFileError, match="truncated"):
        ModelFile(path)


def test_shards(path):
    write_gguf(path, KEYS, TENSORS, split_max_tensors=1)
    first, second, third = sorted(path.parent.iterdir())
    with ModelFile(first) as file:
        assert_holds_tensors(file)
        assert file.paths == [first, second, third]
    with pytest.raises(ModelFileError, match=f"not the first shard: open {first.name}"):
        ModelFile(second)
    third.replace(second)
    with pytest.raises(ModelFileError, match="not shard 2 of 3"):
        ModelFile(first)
    second.unlink()
    with pytest.raises(ModelFileError, match=second.name):
        ModelFile(first)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "HTML page"),
        (b"hello", "not a GGUF file"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "tensors, and the limit"),
        (raw_gguf([(b"k", struct.pack("<IQ", 8, 2**62))]), "truncated"),
        (raw_gguf([(b"k", struct.pack("<IIQ", 9, 6, 2**62))]), "truncated"),
        (raw_gguf([(b"k", struct.pack("<IIQ", 9, 8, 2**62))]), "strings, and the limit"),
        (raw_gguf([(b"k", struct.pack("<I", 13))]), "unknown value type"),
        (raw_gguf([(b"k", bytes(5))] * 2), "appears twice"),
        (raw_gguf([(b"general.alignment", struct.pack("<II", 4, 0))]), "power of two"),
        (raw_gguf([], [(b"t", (8,), 0, 0), (b"t", (8,), 0, 32)], bytes(64)), "appears twice"),
        (raw_gguf([], [(b"t", (16,), 0, 0), (b"u", (8,), 0, 32)], bytes(64)), "overlaps"),
        (raw_gguf([], [(b"t", (8,), 0, 4)], bytes(64)), "misaligned"),
        (raw_gguf([], [(b"t", (33,), 8, 0)], bytes(128)), "cannot be Q8_0"),
        (raw_gguf([], [(b"t", (0, 2**63), 0, 0)]), "cannot be F32"),
        (raw_gguf([], [(b"t", (2**32, 2**32), 0, 0)], bytes(64)), "truncated"),
        (raw_gguf([], [(b"t", (1,) * 5, 0, 0)], bytes(64)), "dimensions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused_with_the_reason(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ModelFileError, match=message):
        ModelFile(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (raw_gguf(version=1), "version 1"),
        (raw_gguf(version=3 << 24), "big-endian"),
        (raw_gguf([(b"k", struct.pack("<II", 9, 9))]), "nested"),
        (raw_gguf([], [(b"t", (8,), 99, 0)], bytes(32)), "'t' .* unknown type 99"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_files_are_refused_by_name(path, content, message):
    path.write_bytes(content)
    with pytest.raises(UnsupportedModelError, match=message):
        ModelFile(path)


def test_only_regular_files_are_opened(path):
    for missing_or_folder in (path, path.parent):
        with pytest.raises(ModelFileError):
            ModelFile(missing_or_folder)
    if hasattr(os, "mkfifo"):
        os.mkfifo(path)
        with pytest.raises(ModelFileError, match="not a regular file"):
            ModelFile(path)


def test_a_file_cut_anywhere_is_truncated(path):
    data = write_gguf(path, KEYS, TENSORS).read_bytes()
    for length in range(4, len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(ModelFileError, match="truncated"):
            ModelFile(path)


@pytest.mark.parametrize("has_preadv", [True, False])
def test_threads_read_parts_at_once(path, monkeypatch, has_preadv):
    if not has_preadv:
        monkeypatch.delattr(os, "preadv", raising=False)
    expected = np.arange(1 << 18, dtype=np.float32).reshape(256, -1)
    values = np.zeros_like(expected)
    with ModelFile(write_gguf(path, {}, {"t": expected})) as file, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: file.read_into(file.tensors["t"], row * 4096, values[row]), range(256)))
        with pytest.raises(ValueError, match="inside"):
            file.read_into(file.tensors["t"], 4, values)
    np.testing.assert_array_equal(values, expected)
    with pytest.raises(StateError):
        file.read_into(file.tensors["t"], 0, values)


def test_a_replaced_file_still_reads_and_a_shrunk_one_is_an_error(path):
    with ModelFile(write_gguf(path, KEYS, TENSORS)) as old, ModelFile(path) as same:
        write_gguf(path.with_suffix(".new"), KEYS, TENSORS | {"c": TENSORS["c"] + 1}).replace(path)
        assert_holds_tensors(old)
        with ModelFile(path) as new:
            assert old.fingerprint == same.fingerprint != new.fingerprint
            os.truncate(path, 100)
            with pytest.raises(ModelFileError, match="changed"):
                assert_holds_tensors(new)


def test_mutated_headers_give_only_typed_errors(path):
    """INGLE_FUZZ_CASES makes the run longer."""
    pieces = {"tokens": ["<unk>", "<s>", "</s>", "<0x41>", "▁", "a", "▁a"], "token_type": [2, 3, 3, 6, 1, 1, 1]}
    small = pieces | {"scores": [0.0] * 7, "merges": ["▁ a"], "bos_token_id": 1, "unknown_token_id": 0}
    models = ("gpt2", "llama", "gemma4", "bert")
    seeds = [write_gguf(path, bpe_keys(model=model, **small), TENSORS).read_bytes() for model in models]
    extremes = [
        b"\0",
        b"\1",
        b"\7",
        b"\x08",
        b"\x09",
        b"\x2a",
        b"\x80",
        b"\xff" * 4,
        b"\xff" * 8,
        bytes(8),
        b"\0\0\0\x7f",
    ]
    rng, loaded = random.Random(0), 0
    tracemalloc.start()
    for _ in range(int(os.environ.get("INGLE_FUZZ_CASES", 2000))):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.choice([1, 1, 2, 4])):
            at, patch = rng.randrange(len(data)), rng.choice([*extremes, rng.randbytes(1), rng.randbytes(4)])
            data[at : at + (len(patch) if rng.random() < 0.9 else 3)] = patch
        path.write_bytes(data)
        try:
            with ModelFile(path) as file:
                for tensor in file.tensors.values():
                    file.read_into(tensor, 0, bytearray(tensor.nbytes))
                tokenizer = Tokenizer.from_metadata(file.metadata)
                tokenizer.decode(
                    [*tokenizer.encode("a A é<s>\n", True, "all", strict=False), *range(tokenizer.vocab_size)]
                )
                loaded += 1
        except Error:
            pass
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert loaded > 100
    assert peak < 64 << 20
