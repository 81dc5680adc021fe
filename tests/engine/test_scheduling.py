import numpy as np
import pytest

import ingle
from ingle.engine.drafting import Lookup
from ingle.engine.pacing import STEP_SECONDS, DraftBudget, Pacing
from tests.scripted import WIDTH, Scripted, rambling, reciting

PASSAGE = "The quick brown fox jumps over the lazy dog, and then it runs far away into the hills."


@pytest.fixture
def steady_costs(monkeypatch):
    """Keeps the first estimates, so that a test's drafts do not depend on timing."""
    monkeypatch.setattr(Pacing, "record", lambda *_, **__: None)


def test_streams_opened_together_share_steps(load):
    backend = Scripted()
    model = load(backend, speculate=False)
    backend.hold()
    streams = [model.stream_complete([n], max_tokens=20) for n in range(8)]
    backend.resume()
    assert [len(stream.reply.token_ids) for stream in streams] == [20] * 8
    assert len(backend.steps) <= 21


def test_a_long_prompt_holds_up_neither_a_running_stream_nor_a_new_one(load):
    backend = Scripted()
    model = load(backend, speculate=False)
    backend.hold()
    running, long = model.stream_complete([1], max_tokens=10), model.stream_complete([2] * 3000)
    backend.allow(2)
    late = model.stream_complete([3] * 10, max_tokens=5)
    backend.allow(9)
    assert (running.done, late.done, long.done) == (True, True, False)


def test_requests_take_turns_when_memory_is_short(load):
    model = load(context_length=100, cache_bytes=120)
    streams = [model.stream_complete([n] * 30, max_tokens=60) for n in range(6)]
    assert [len(stream.reply.token_ids) for stream in streams] == [60] * 6


def test_a_request_that_cannot_fit_alone_fails_and_the_model_goes_on(load):
    backend = Scripted()
    model = load(backend)
    backend.capacity = 20
    with pytest.raises(ingle.OutOfMemoryError) as raised:
        model.complete([1] * 10)
    assert len(raised.value.reply.token_ids) == 11
    assert model.complete([1], max_tokens=3).finish_reason == "length"


def test_nan_fails_only_its_own_request(load):
    backend = Scripted(lambda tokens, lora: rambling(tokens, lora) * (np.nan if tokens[0] and len(tokens) > 3 else 1))
    model = load(backend)
    sound, broken = (model.stream_complete([first], max_tokens=20) for first in (0, 1))
    with pytest.raises(ingle.ModelFileError, match="NaN") as raised:
        list(broken)
    assert len(raised.value.reply.token_ids) == 3
    assert len(sound.reply.token_ids) == 20
    with pytest.raises(ingle.ModelFileError, match="NaN"):
        model.logits([1, 2, 3, 4])


@pytest.mark.parametrize("call", ["step", "create"])
def test_a_failing_backend_gives_a_typed_error_and_the_engine_survives(load, monkeypatch, call):
    backend = Scripted()
    model = load(backend)
    with monkeypatch.context() as patch, pytest.raises(ingle.Error, match="ZeroDivisionError"):
        patch.setattr(backend, call, lambda _: 1 / 0)
        model.complete([1])
    assert model.complete([1], max_tokens=2).finish_reason == "length"


@pytest.mark.parametrize("recurrent", [False, True])
def test_copying_from_the_prompt_takes_few_steps(load, steady_costs, recurrent):
    backend = Scripted(reciting(PASSAGE), recurrent)
    reply = load(backend).complete(f"Repeat: {PASSAGE}\n")
    assert reply.text == PASSAGE
    assert len(backend.steps) < len(PASSAGE) / 3
    assert len(PASSAGE) / 2 < reply.metrics.draft_tokens_accepted <= reply.metrics.draft_tokens_proposed


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_draft_model_that_agrees_saves_steps(load, steady_costs, recurrent):
    backend, draft = Scripted(reciting(PASSAGE)), Scripted(reciting(PASSAGE), recurrent)
    assert load(backend, draft=draft).complete("x" * 200).text == PASSAGE
    assert len(backend.steps) < len(PASSAGE) / 3
    assert draft.computed < 200 + 3 * len(PASSAGE)


def test_drafts_dwindle_when_they_are_always_wrong(load, steady_costs):
    def noise(tokens, _):
        return np.random.default_rng(len(tokens)).standard_normal(WIDTH, np.float32)

    model = load(Scripted(noise), draft=Scripted(lambda *_: np.zeros(WIDTH, np.float32)))
    assert model.complete([1], max_tokens=1000, ignore_eos=True, seed=0).metrics.draft_tokens_proposed < 300


@pytest.mark.parametrize("logprobs", [None, 1])
def test_forced_tokens_cost_no_step_each(load, logprobs):
    backend = Scripted()
    reply = load(backend, speculate=False).complete(
        "x", regex="[ab] the same long text each time [ab]", logprobs=logprobs
    )
    assert reply.text[1:-1] == " the same long text each time "
    assert len(backend.steps) <= 6
    assert logprobs is None or [entry.token_id for entry in reply.logprobs] == reply.token_ids


@pytest.mark.parametrize(("rate", "expected"), [(5, 12), (40, 32), (150, 64), (400, 80), (100_000, 512)])
def test_chunks_follow_the_measured_rate(rate, expected):
    pacing = Pacing(512, 16)
    for _ in range(5):
        pacing.record(1, pacing.step_tokens, pacing.step_tokens / rate, prefill=True)
    assert pacing.chunk(10_000, 0) == expected
    assert expected <= 64 or expected / rate <= STEP_SECONDS


@pytest.mark.parametrize(("marginal", "lengths"), [(0.02, range(12, 25)), (0.3, range(2, 9)), (1.0, range(2))])
def test_draft_length_follows_the_measured_cost(marginal, lengths):
    pacing, noise = Pacing(512), np.random.default_rng(0)
    for step in range(1000):
        size = int(noise.integers(1, 20))
        drift = 1 + step / 200  # the context grows
        pacing.record(1, size, (1 + marginal * (size - 1)) * drift * noise.uniform(0.95, 1.05), prefill=False)
    assert len(Lookup(list(range(50)) + list(range(20))).propose(24, DraftBudget(pacing, 1, 1, 100))) in lengths


def test_lookup_follows_the_longest_match_and_continues_a_cycle():
    def guess(tokens):
        return Lookup(tokens).propose(3, DraftBudget(Pacing(64), 1, 1, 60))

    assert guess([1, 2, 3, 4, 5, 6, 50, 51, 52, 9, 6, 70, 1, 2, 3, 4, 5, 6]) == [50, 51, 52]
    assert guess([7, 8] * 10) == [7, 8, 7]
    assert guess([1, 2, 3]) == []
