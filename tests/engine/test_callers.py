"""Callers learn nothing of each other from the cache, and share the engine fairly. Steps are counted, never timed."""

import asyncio
import threading

import numpy as np
import pytest

import ingle
from ingle.engine.admission import FAIR_SHARE
from ingle.engine.pacing import Pacing
from tests.scripted import Scripted, rambling

both_kinds = pytest.mark.parametrize("recurrent", [False, True])
RULES = "Answer briefly, and in the language of the question."
TOOLS = [{"name": "look_up"}]


def cached(model, key, text, system=None, **options):
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": text}]
    return model.chat(messages, cache_key=key, max_tokens=1, **options).usage.cached_tokens


@both_kinds
@pytest.mark.parametrize("system", [None, RULES])
def test_a_guess_at_another_callers_prompt_shows_nothing(load, recurrent, system):
    backend = Scripted(recurrent=recurrent)
    model, secret = load(backend), "Please remember that my PIN is 7391, and tell nobody else about it."
    cached(model, "victim", secret, system)
    seen = set()
    for number, guess in enumerate([secret, secret.replace("7391", "7000"), "x" * len(secret)]):
        steps = len(backend.steps)
        count = cached(model, f"guesser {number}", guess, system)
        seen.add((count, sum(len(feed.tokens) for feeds in backend.steps[steps:] for feed in feeds)))
    ((count, _),) = seen
    assert len(RULES) < count < len(RULES) + 20 if system else count == 0
    assert cached(model, "victim", secret, system) > len(secret)


@both_kinds
def test_a_preamble_is_shared_only_as_a_whole(load, recurrent):
    model = load(Scripted(recurrent=recurrent))
    cached(model, "a", "Hello", RULES, tools=TOOLS)
    assert cached(model, "b", "Hello", RULES + " ", tools=TOOLS) == 0
    assert cached(model, "c", "Hello", RULES, tools=[{"name": "look_out"}]) == 0
    assert cached(model, "d", "Hello", RULES) == 0
    assert cached(model, None, "Bye", RULES, tools=TOOLS) > len(RULES) + 100
    prompt = model.template.render([{"role": "system", "content": RULES}, {"role": "user", "content": "Hello"}], TOOLS)
    assert model.complete(prompt, cache_key="e", max_tokens=1).usage.cached_tokens == 0


@both_kinds
def test_callers_who_arrive_together_compute_only_the_preamble_once(load, recurrent):
    backend = Scripted(recurrent=recurrent)
    model, messages = load(backend), [{"role": "system", "content": RULES * 4}, {"role": "user", "content": "x" * 90}]
    backend.hold()
    streams = [model.stream_chat(messages, cache_key=key, max_tokens=1) for key in "abc"]
    backend.resume()
    first, second, third = (stream.reply.usage.cached_tokens for stream in streams)
    assert first == 0 and 4 * len(RULES) < second == third < 4 * len(RULES) + 20


def test_a_draft_model_keeps_callers_apart_too(load, monkeypatch):
    monkeypatch.setattr(Pacing, "record", lambda *_, **__: None)  # so that drafting does not depend on timing
    draft = Scripted()
    model = load(draft=draft)
    for key in "ab":
        model.complete([5] * 40, cache_key=key, max_tokens=20, ignore_eos=True, seed=0)
    assert sum(feed.tokens[:40] == [5] * 40 for feeds in draft.steps for feed in feeds) == 2


def test_a_restored_session_belongs_to_its_own_key(load, tmp_path):
    session = load().session(max_tokens=2)
    session.chat("My PIN is 7391")
    session.save(tmp_path / "chat")
    model = load()
    restored = model.session(cache_key="a", max_tokens=2)
    restored.restore(tmp_path / "chat")
    assert cached(model, None, "My PIN is 7391") == 0 < restored.chat("And?").usage.cached_tokens


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("key", [None, "other"])
def test_a_short_request_runs_at_once_beside_many_choices(load, shared, key):
    backend = Scripted()
    model, options = load(backend, speculate=False, prefix_cache=shared), {"n": 64, "max_tokens": 12, "seed": 1}
    backend.hold()
    wide = model.stream_complete([1], **options)
    backend.allow(3)
    short = model.stream_complete([2] * 10, max_tokens=3, cache_key=key)
    backend.allow(4)
    assert (short.done, wide.done) == (True, False)
    assert max(map(len, backend.steps[-3:])) == FAIR_SHARE + 1
    backend.resume()
    alone = load(speculate=False).complete([1], **options)
    assert [choice.token_ids for choice in wide.reply.choices] == [choice.token_ids for choice in alone.choices]


def test_one_callers_many_requests_do_not_keep_another_waiting(load):
    backend = Scripted()
    model = load(backend, speculate=False)
    backend.hold()
    crowd = [model.stream_complete([n], max_tokens=500, cache_key="busy") for n in range(100)]
    backend.allow(2)
    short = model.stream_complete([2], max_tokens=3, cache_key="other")
    backend.allow(4)
    assert short.done and not any(stream.done for stream in crowd)


class HeldEmbedder(Scripted):
    """Each call of `embed` waits for the test, as a step does."""

    def __init__(self):
        super().__init__()
        self.batches = []

    def embed(self, texts):
        if permits := self.permits:
            self.waiting.release()
            assert permits.acquire(timeout=30)
        self.batches.append(texts)
        return super().embed(texts)


@pytest.fixture
def held(load):
    backend = HeldEmbedder()
    model = load(backend, speculate=False)
    backend.hold()
    return model, backend


def test_a_small_job_and_a_request_go_between_bulk_work(held):
    model, backend = held
    bulk = [model.start_embed([[1] * 20] * 500, cache_key="bulk") for _ in range(40)]
    backend.allow(2)
    small, stream = model.start_embed([[7, 8]]), model.stream_complete([1], max_tokens=1)
    backend.allow(3)
    assert (small.done, stream.done, any(job.done for job in bulk)) == (True, True, False)
    assert np.allclose(small.result(), np.array([[2, 7, 8]]) / np.linalg.norm([2, 7, 8]))


def test_small_jobs_batch_with_each_other(held):
    model, backend = held
    first = model.start_embed([[1]])
    backend.allow()
    embeddings = [model.start_embed([[n, 1]]) for n in range(10)]
    logits = [model.start_logits([n, 1]) for n in range(10)]
    backend.resume()
    assert [round(job.result()[0, 1] / job.result()[0, 2]) for job in embeddings] == list(range(10))
    assert all(np.array_equal(job.result()[1], rambling([n, 1], {})) for n, job in enumerate(logits))
    assert first.done and (len(backend.batches), len(backend.steps)) == (2, 1)


@pytest.mark.parametrize("how", ["cancel", "drop", "timeout", "task", "deactivate"])
def test_a_job_ends_when_its_caller_leaves(held, how):
    model, backend = held
    job = model.start_embed([[1] * 20] * 500, timeout=0.01 if how == "timeout" else None)
    if how == "drop":
        del job
    elif how == "timeout":
        with pytest.raises(ingle.RequestTimeoutError):
            job.result()
    else:
        if how == "task":
            with pytest.raises(TimeoutError):
                asyncio.run(asyncio.wait_for(job, 0.01))
        else:
            threading.Thread(target=job.cancel if how == "cancel" else model.deactivate).start()
        with pytest.raises(ingle.StateError):
            job.result()
    backend.resume()
    model.deactivate()
    assert len(backend.batches) <= 1


def test_long_jobs_take_turns_when_memory_is_short(load):
    backend = Scripted()
    model = load(backend, context_length=100, cache_bytes=120)
    backend.hold()
    jobs, stream = [model.start_logits([n] * 90) for n in range(4)], model.stream_complete([9] * 50, max_tokens=40)
    backend.resume()
    assert all(np.array_equal(job.result()[-1], rambling([n] * 90, {})) for n, job in enumerate(jobs))
    assert len(stream.reply.token_ids) == 40


def test_an_unforeseen_failure_puts_no_prompt_in_the_log_or_in_an_error(load, monkeypatch, caplog):
    backend = Scripted()
    model = load(backend)
    prompt = [77, 78, 79]
    monkeypatch.setattr(backend, "create", lambda _: {}[tuple(prompt)])
    with pytest.raises(ingle.Error, match="KeyError") as raised:
        model.complete(prompt)
    assert "KeyError" in caplog.text and "78, 79" not in caplog.text + str(raised.value)
