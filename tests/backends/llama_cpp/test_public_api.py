"""The shared engine on top of this backend. INGLE_TEST_DEVICE=gpu offloads it."""

import os
from dataclasses import dataclass

import numpy as np
import pytest

import ingle
from tests.backends import tiny_files

pytestmark = pytest.mark.llama_cpp

CONFIG = {"backend": "llama.cpp", "threads": 1, "device": os.environ.get("INGLE_TEST_DEVICE", "cpu")}


@dataclass
class Verdict:
    true: bool


def test_the_real_model_chats_keeps_sessions_and_obeys_a_schema(smollm_path, tmp_path):
    with ingle.load(smollm_path, context_length=512, **CONFIG) as model:
        assert model.info.backend == "llama.cpp"
        with model.session(temperature=0, max_tokens=16) as session:
            assert "Paris" in "".join(session.stream_chat("What is the capital of France?"))
            session.save(tmp_path / "session")
        model.deactivate()
        model.activate()
        with model.session(temperature=0, max_tokens=16) as session:
            session.restore(tmp_path / "session")
            reply = session.chat("And of Italy?")
        assert "Rome" in reply.text
        assert reply.usage.cached_tokens > 30
        assert isinstance(model.chat("Is water wet?", schema=Verdict, seed=1).parsed, Verdict)


def test_both_backends_agree(tiny_model, tmp_path):
    adapters = {"a": tiny_files.write_adapter(tmp_path / "adapter.gguf", "llama")}
    results = []
    for config in (CONFIG, {"backend": "native", "threads": 1}):
        with ingle.load(tiny_model("llama"), adapters=adapters, **config) as model:
            results.append((model.logits(range(200), lora={"a": 0.5}), model.embed(["hello", "a longer text"])))
    for theirs, ours in zip(*results, strict=True):
        assert (theirs - ours).std() < 0.02 * ours.std()


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "mamba", "jamba"])
def test_crowded_requests_follow_the_logits_of_lone_ones(tiny_model, architecture):
    """More streams than slots and more tokens than cells, with shared prefixes and repeats that invite drafts."""
    random = np.random.default_rng(2)
    openings = [random.integers(20, 24, 40).tolist() for _ in range(3)]
    prompts = [openings[index % 3] + random.integers(20, 24, index % 7 * 9).tolist() for index in range(80)]
    with ingle.load(tiny_model(architecture), context_length=256, cache_bytes=300_000, **CONFIG) as model:
        streams = [model.stream_complete(prompt, max_tokens=20, temperature=0, ignore_eos=True) for prompt in prompts]
        for prompt, tokens in zip(prompts, [stream.reply.token_ids for stream in streams], strict=True):
            logits = model.logits(prompt + tokens)[len(prompt) - 1 : -1]
            assert len(tokens) == 20
            assert (logits.max(axis=1) - logits[np.arange(20), tokens]).max() < 0.05  # rounding may flip a near tie
