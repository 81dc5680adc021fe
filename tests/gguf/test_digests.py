import hashlib
import shutil

import numpy as np
import pytest

from ingle.base.errors import ModelFileError
from ingle.gguf.digests import digest_of
from ingle.gguf.reader import ModelFile, content_digest
from tests.gguf.files import overwrite_unseen, write_gguf

TENSORS = {name: np.ones(1 << 16, "f4") for name in "ab"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INGLE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def path(tmp_path):
    return write_gguf(tmp_path / "model.gguf", {}, TENSORS)


@pytest.mark.parametrize("writable", [True, False])
def test_a_copy_has_the_same_digest_until_one_byte_differs(path, cache, writable):
    if not writable:
        cache.write_text("a file where the folder should be")
    copy = shutil.copy2(path, path.with_name("copy.gguf"))
    assert content_digest(copy) == content_digest(path)
    overwrite_unseen(copy, copy.stat().st_size // 2, b"\x07")
    assert content_digest(copy) != content_digest(path)


def test_every_shard_counts(tmp_path):
    write_gguf(tmp_path / "split.gguf", {}, TENSORS, split_max_tensors=1)
    first, second = sorted(tmp_path.glob("split-*.gguf"))
    before = content_digest(first)
    overwrite_unseen(second, 100_000, b"\x07")
    assert content_digest(first) != before


def test_a_later_process_reads_the_file_only_if_the_record_is_damaged(path, cache, monkeypatch):
    expected, hashed, hash_file = content_digest(path), [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *arguments: hashed.append(1) or hash_file(*arguments))
    digest_of.cache_clear()
    assert (content_digest(path), len(hashed)) == (expected, 0)
    overwrite_unseen(next(cache.glob("digests/*")), 0, b"00000000")
    digest_of.cache_clear()
    assert (content_digest(path), len(hashed)) == (expected, 1)


def test_a_file_that_was_opened_never_gets_the_digest_of_its_successor(path):
    with ModelFile(path) as file:
        write_gguf(path.with_name("next.gguf")).replace(path)
    with pytest.raises(ModelFileError, match="changed"):
        file.digest()
