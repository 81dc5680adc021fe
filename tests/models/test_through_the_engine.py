"""Layers that cannot return to just any length, under the prefix cache, sessions and cancels."""

import pytest

import ingle
from tests.models.random_files import sketch_of, write_adapter

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}{{ 'a:' if add_generation_prompt }}"
OPTIONS = {"temperature": 0, "max_tokens": 24}
QUESTION = "abc abd " * 12


@pytest.fixture(scope="module", params=["qwen35moe", "lfm2-windowed", "gemma4-small"])
def models(request, tmp_path_factory):
    """One as users get it, and one that computes everything afresh."""
    sketch = sketch_of(request.param)
    sketch.keys["tokenizer.chat_template"] = TEMPLATE
    path, settings = sketch.write(tmp_path_factory.mktemp("engine") / "model.gguf"), {"backend": "native", "threads": 1}
    with (
        ingle.load(path, **settings) as usual,
        ingle.load(path, prefix_cache=False, speculate=False, **settings) as plain,
    ):
        yield usual, plain


def test_a_next_turn_and_a_cancel_keep_the_prompt(models):
    usual, plain = models
    with usual.session(**OPTIONS) as session:
        first = session.chat(QUESTION)
        with session.stream_chat("Never mind") as stream:
            next(iter(stream))
            stream.cancel()
        second = session.chat("And then?")
        assert second.usage.cached_tokens >= first.usage.prompt_tokens - 4
        assert second.text == plain.chat(session.messages[:-1], **OPTIONS).text


def test_an_adapter_is_not_taken_for_a_model(tmp_path):
    with pytest.raises(ingle.ModelFileError, match="is a LoRA adapter"):
        ingle.load(write_adapter(tmp_path / "adapter.gguf", "llama"))
