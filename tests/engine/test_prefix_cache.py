import random

import pytest

from ingle.engine import prefix_cache
from tests.scripted import Scripted

both_kinds = pytest.mark.parametrize("recurrent", [False, True])


def prompt(seed, length=100):
    return random.Random(seed).choices(range(128), k=length)


def cached(model, tokens, **options):
    return model.complete(tokens, max_tokens=1, **options).usage.cached_tokens


@both_kinds
def test_a_growing_history_pays_only_for_new_tokens(load, recurrent):
    backend = Scripted(recurrent=recurrent)
    model, history = load(backend, speculate=False), prompt(0)
    for turn in range(4):
        reply = model.complete(history, max_tokens=5)
        assert reply.usage.cached_tokens == (len(history) - 21 if turn else 0)
        history += reply.token_ids + prompt(turn + 1, 20)
    assert backend.computed == len(history) - 21


@both_kinds
def test_a_rewritten_generation_prompt_does_not_lose_the_history(load, recurrent):
    model = load(Scripted(recurrent=recurrent))
    model.complete(prompt(0), max_tokens=20)
    assert cached(model, prompt(0)[:96] + prompt(1)) == (92 if recurrent else 96)


def test_recurrent_state_is_remembered_where_prompts_part(load):
    model = load(Scripted(recurrent=True))
    assert [cached(model, [*prompt(0), n, *prompt(n)]) for n in range(1, 5)] == [0, 0, 100, 100]


@both_kinds
@pytest.mark.parametrize("shared", [False, True])
def test_choices_compute_and_count_their_prompt_once(load, recurrent, shared):
    backend = Scripted(recurrent=recurrent)
    reply = load(backend, speculate=False, prefix_cache=shared).complete(
        prompt(0), n=3, max_tokens=10, temperature=2, seed=1
    )
    assert (reply.usage.prompt_tokens, reply.usage.cached_tokens, reply.usage.completion_tokens) == (100, 0, 30)
    assert backend.computed == 99 + 3 * 10
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 3


@both_kinds
def test_simultaneous_requests_compute_a_shared_prefix_once(load, recurrent):
    backend = Scripted(recurrent=recurrent)
    model = load(backend)
    backend.hold()
    streams = [model.stream_complete([*prompt(0, 300), n], max_tokens=1) for n in range(5)]
    backend.resume()
    assert [stream.reply.usage.cached_tokens for stream in streams] == [0, 300, 300, 300, 300]
    assert backend.computed == 305


def test_the_least_recently_used_goes_first(load):
    model = load(context_length=200, cache_bytes=350)
    first, second, third, fourth = ([n, *prompt(n, 99)] for n in range(4))
    assert [cached(model, tokens) for tokens in (first, second, third, first, fourth)] == [0, 0, 0, 99, 0]
    assert [cached(model, tokens) for tokens in (first, third, second)] == [99, 99, 0]


def test_adapters_are_never_mixed(load):
    model = load(adapters={"a": "a.gguf"})
    scales = [{}, {"a": 1}, {"a": 0.5}, {"a": 1.0}, {"a": 0}]
    assert [cached(model, prompt(0), lora=lora) for lora in scales] == [0, 0, 0, 99, 99]


def test_nothing_is_reused_when_it_is_off(load):
    model = load(prefix_cache=False)
    assert [cached(model, prompt(0)) for _ in range(2)] == [0, 0]


def test_repeating_a_prompt_does_not_grow_the_cache(load):
    backend = Scripted()
    model = load(backend)
    for seed in range(30):
        model.complete(prompt(0), max_tokens=5, seed=seed, temperature=2)
    assert len(backend.sequences) == 1


def test_the_right_one_is_found_among_many_and_their_number_is_bounded(load, monkeypatch):
    monkeypatch.setattr(prefix_cache, "MAX_IDLE", 200)
    backend = Scripted()
    model = load(backend)
    for seed in range(300):
        cached(model, prompt(0, 10) + prompt(seed + 1, 10))
    assert all(cached(model, prompt(0, 10) + prompt(seed + 1, 15)) == 20 for seed in range(110, 300, 10))
    assert len(backend.sequences) == 200
