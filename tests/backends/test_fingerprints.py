"""Saved KV state belongs to the content of a model's files, whatever their names, sizes and times."""

import hashlib
import shutil

import pytest

import ingle
from ingle.gguf.reader import ModelFile
from tests.gguf.files import overwrite_unseen

CONFIG = {"threads": 1, "context_length": 128}


@pytest.fixture
def path(smollm_path, tmp_path):
    yield (path := shutil.copy2(smollm_path, tmp_path / "model.gguf"))
    path.unlink(missing_ok=True)


def fine_tune(path):
    """Keeps the header, the size, both ends and the modification time."""
    with ModelFile(path) as file:
        offset = file.tensors["blk.15.attn_k.weight"].offset
    overwrite_unseen(path, offset, bytes(3400))


def save(model, saved):
    session = model.session(max_tokens=2, temperature=0)
    session.chat("Hello")
    session.save(saved)


def tokens_reused(path, saved):
    with ingle.load(path, **CONFIG) as model:
        session = model.session(max_tokens=1)
        session.restore(saved)
        assert len(session.messages) == 2
        return session.chat("And?").usage.cached_tokens


def test_state_serves_a_copy_of_the_model_and_no_other_fine_tune(smollm_path, path, tmp_path):
    with ingle.load(smollm_path, **CONFIG) as model:
        save(model, tmp_path / "saved")
    assert tokens_reused(path, tmp_path / "saved") > 0
    fine_tune(path)
    assert tokens_reused(path, tmp_path / "saved") == 0


def test_loading_hashes_nothing_and_a_file_changed_since_is_not_taken_for_the_loaded_one(path, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(hashlib, "file_digest", lambda *_: pytest.fail("hashed"))
        model = ingle.load(path, **CONFIG)
    with model:
        fine_tune(path)
        save(model, tmp_path / "saved")
    assert tokens_reused(path, tmp_path / "saved") == 0
