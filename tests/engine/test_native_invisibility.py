"""The same-tokens property on real kernels: full, windowed and recurrent layers, adapters and draft models."""

import os
import random
from functools import cache

import pytest

import ingle
from ingle.backends import machine
from tests.engine.test_invisibility import check_against_alone, run_mix
from tests.models.random_files import sketch_of, write_adapter

SEEDS = range(int(os.environ.get("INGLE_TEST_SEEDS", "2")))
FAMILIES = ["llama", "qwen35", "gemma3", "lfm2"]
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}{{ 'a:' if add_generation_prompt }}"
FEW_LETTERS = dict.fromkeys(range(100, 104), 6)  # random weights repeat themselves, and so get drafts, only with help


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    @cache
    def write(family):
        folder, sketch = tmp_path_factory.mktemp(family), sketch_of(family)
        sketch.keys["tokenizer.chat_template"] = TEMPLATE
        adapters = {name: write_adapter(folder / f"{name}.gguf", family, rank) for name, rank in (("a", 5), ("b", 2))}
        return sketch.write(folder / "model.gguf"), adapters

    return write


@pytest.fixture
def load_family(files, family, request):
    def load(**config):
        path, adapters = files(family)
        model = ingle.load(path, backend="native", threads=1, adapters=adapters, **config)
        request.addfinalizer(model.unload)
        model.options = model.options.replace(logit_bias=FEW_LETTERS)
        return model

    return load


def converse(model, dice, path):
    """Yields after each turn has started, and returns (messages, options, reply) for those that stood."""
    session, turns = model.session("Be brief."), []
    for _ in range(6):
        said = {"role": "user", "content": "".join(dice.choices("abcd", k=dice.choice([2, 20])))}
        options = {"max_tokens": dice.randint(1, 12), "seed": 1, "lora": dice.choice([{}, {}, {"a": 1}])}
        before, stream, action = session.messages, session.stream_chat(said, **options), dice.random()
        yield
        if action < 0.3:
            stream.cancel()
            assert session.messages == before
            continue
        turns.append(([*before, said], options, stream.reply))
        if action < 0.7:
            session.save(path)
            session = model.session()
            session.restore(path)
    return turns


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_request_and_turn_gives_the_tokens_it_gives_alone(load_family, files, family, seed, tmp_path, caplog):
    dice = random.Random(f"{family}{seed}")
    plain = load_family(prefix_cache=False, speculate=False, context_length=320)
    one_context = 320 * plain.info.cache_bytes_per_token
    draft = files(dice.choice(FAMILIES))[0] if seed % 3 == 1 else None
    model = load_family(
        draft=draft,
        context_length=320,
        cache_bytes=one_context * (dice.choice([1, 2, 6]) if seed % 2 == 0 else 500) * (16 if draft else 1),
        batch_size=dice.choice([7, 64, 256]),
        prefix_cache=dice.random() < 0.8,
    )
    requests, conversation = [], converse(model, dice, tmp_path / "session")
    try:
        while True:
            next(conversation)
            requests += run_mix(model, dice, rounds=4, vocabulary=range(100, 104))
    except StopIteration as end:
        turns = end.value
    check_against_alone(requests, plain)
    for messages, options, reply in turns:
        assert reply.token_ids == plain.chat(messages, **options).token_ids
    assert not caplog.records


@pytest.mark.parametrize("family", FAMILIES[1:])
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_cancels_and_a_restore_never_cost_the_whole_prompt(load_family, prefix_cache, tmp_path):
    model = load_family(prefix_cache=prefix_cache)
    options = {"max_tokens": 90, "seed": 0}
    with model.session(**options) as session, model.session(**options) as restored:
        first = session.chat("abc abd " * 12)
        session.save(tmp_path / "session")
        for _ in range(3):
            with session.stream_chat("Never mind, " * 3) as stream:
                next(stream)
        assert session.chat("And then?").usage.cached_tokens >= first.usage.prompt_tokens - 8
        model.deactivate()
        model.activate()
        restored.restore(tmp_path / "session")
        assert restored.chat("And then?").usage.cached_tokens >= first.usage.prompt_tokens - 8


@pytest.mark.parametrize("family", ["llama"])
def test_a_draft_model_shares_the_default_budget(load_family, files, monkeypatch):
    monkeypatch.setattr(machine, "physical_bytes", lambda *_: 1 << 30)
    assert 0.99 * (1 << 29) < load_family(draft=files("gemma3")[0]).info.cache_bytes <= 1 << 29
