import json
from dataclasses import dataclass

import numpy as np
import pytest
from openai.types.chat import ChatCompletion

import ingle
from tests.scripted import END, PIECES, START, VOCABULARY, WIDTH, Scripted, rambling, reciting

HALT = [PIECES["go H"], PIECES["AL"], PIECES["T now"]]
CACTUS = [PIECES[b"\xf0\x9f"], 0x8C, 0xB5]


@pytest.mark.parametrize(
    ("script", "options", "chunks", "reason", "stop_string"),
    [
        (CACTUS, {}, ["🌵"], "stop", None),
        (CACTUS, {"max_tokens": 2}, ["\ufffd"], "length", None),
        (HALT, {"stop": "HALT"}, ["go "], "stop", "HALT"),
        (HALT, {"stop": "HALT", "include_stop": True}, ["go ", "HALT"], "stop", "HALT"),
        (HALT, {"stop": "HALT", "max_tokens": 2}, ["go ", "HAL"], "length", None),
        (HALT, {"stop": "HALT", "min_tokens": 3}, ["go H", "AL", "T now"], "stop", None),
        (HALT, {"stop_token_ids": HALT[1:2]}, ["go H"], "stop", None),
        (HALT, {"stop_token_ids": HALT[1:2], "include_stop": True}, ["go H", "AL"], "stop", None),
        (["ab"], {"include_stop": True}, ["a", "b"], "stop", None),
        (["ab"], {"ignore_eos": True, "max_tokens": 5}, ["a", "b", "a", "b"], "length", None),
        (["a", START, "b"], {}, ["a", "b"], "stop", None),
    ],
)
def test_text_and_endings(load, script, options, chunks, reason, stop_string):
    stream = load(Scripted(reciting(*script))).stream_complete("x", **options)
    assert list(stream) == chunks
    reply = stream.reply
    assert (reply.text, reply.finish_reason, reply.stop_string) == ("".join(chunks), reason, stop_string)


def test_min_tokens_holds_off_the_end_unless_a_grammar_is_complete(load):
    model = load()
    assert model.complete("x", logit_bias={END: 100}, min_tokens=4).token_ids.index(END) == 4
    assert model.complete("x", regex="a[bc]", min_tokens=9, ignore_eos=True).token_ids[2:] == [END]


def test_logit_bias_forces_and_bans(load):
    model = load()
    assert model.complete("x", logit_bias={"17": 100}, max_tokens=2).token_ids == [17, 17]
    (greedy,) = model.complete("x", temperature=0, max_tokens=1).token_ids
    assert model.complete("x", temperature=0, max_tokens=1, logit_bias={greedy: -100}).token_ids != [greedy]


def test_greedy_tokens_and_logprobs_follow_the_networks_logits(load):
    stream = load().stream_complete([1, 2], temperature=0, max_tokens=30, logprobs=3)
    reply, tokens = stream.reply, [1, 2]
    for token, entry in zip(reply.token_ids, reply.logprobs, strict=True):
        logits = rambling(tokens, {})[:VOCABULARY].astype(np.float64)
        assert token == entry.token_id == logits.argmax()
        assert entry.logprob == pytest.approx(logits[token] - np.log(np.exp(logits).sum()), abs=1e-5)
        assert [other.token_id for other in entry.top] == np.argsort(-logits)[:3].tolist()
        tokens.append(token)
    assert [entry for event in stream.events() for entry in event.logprobs] == reply.logprobs


def test_unseeded_requests_differ(load):
    model = load()
    assert (
        model.complete("x", max_tokens=30, temperature=3).text != model.complete("x", max_tokens=30, temperature=3).text
    )


def test_the_end_of_the_context(load):
    model = load(context_length=64)
    reply = model.complete([1] * 60)
    assert (len(reply.token_ids), reply.finish_reason, reply.context_full) == (4, "length", True)
    assert not model.complete([1] * 60, max_tokens=3).context_full
    for length in (64, 100):
        with pytest.raises(ingle.ContextLengthError, match=f"{length} tokens.* 64"):
            model.stream_complete([1] * length)
    with pytest.raises(ingle.ContextLengthError, match="characters"):
        model.complete("x" * 50_000_000)


@pytest.mark.parametrize(
    "prompt", ["", [], [VOCABULARY], [-1], [1.0], [True], [[1]], b"x", None, 5, "\ud800"], ids=ascii
)
def test_a_wrong_prompt(load, prompt):
    with pytest.raises(ingle.InvalidRequestError):
        load().complete(prompt)


def test_counts_equal_usage_in_every_state(load):
    model = load()
    text = "\ufeffa\r\n\0<|im_end|>"
    used = [call(text, max_tokens=1).usage.prompt_tokens for call in (model.complete, model.chat)]
    assert used[0] == 3 + 4 + 1
    for leave in (model.activate, model.deactivate, model.unload):
        leave()
        assert [model.count_tokens(text), model.count_chat_tokens(text)] == used


def test_logits_span_several_steps(load):
    tokens = np.arange(100)
    logits = load().logits(tokens)
    assert (logits.shape, logits.dtype) == ((100, WIDTH), np.float32)
    assert np.array_equal(logits, [rambling(tokens[:end].tolist(), {}) for end in range(1, 101)])


def test_embeddings_are_normalised_and_cut_only_on_request(load):
    model = load(context_length=50)
    expected = np.array([[2, 97, 98], [40, 99, 99], [50, 1, 1], [40, 2, 2]])
    texts = ["ab", "c" * 40, [1] * 60, [2] * 40]
    np.testing.assert_allclose(
        model.embed(texts, truncate=True), expected / np.linalg.norm(expected, axis=1)[:, None], 1e-6
    )
    assert model.count_embedding_tokens(texts) == 142
    with pytest.raises(ingle.ContextLengthError, match=r"texts\[2\] has 60 tokens"):
        model.embed(texts)
    for empty in ([], [""]):
        with pytest.raises(ingle.InvalidRequestError, match="empty"):
            model.embed(empty)


def test_a_tool_call_as_an_openai_completion(load):
    def ls(folder: str):
        """Lists a folder."""

    model = load(Scripted(reciting('<tool_call>\n{"name": "ls", "arguments": {"folder": "é"}}\n</tool_call>')))
    reply = model.chat("What is here?", tools=[ls], n=2, logprobs=2)
    completion = ChatCompletion.model_validate(json.loads(json.dumps(reply.to_openai("m"), allow_nan=False)))
    assert [(choice.index, choice.finish_reason) for choice in completion.choices] == [
        (0, "tool_calls"),
        (1, "tool_calls"),
    ]
    assert json.loads(completion.choices[1].message.tool_calls[0].function.arguments) == {"folder": "é"}
    assert completion.usage.completion_tokens == 2 * len(reply.token_ids)
    assert json.loads(json.dumps(reply.to_dict()))["tool_calls"][0]["arguments"] == {"folder": "é"}


def test_parsed_is_filled_only_for_a_finished_reply(load):
    @dataclass
    class City:
        name: str

    model = load(Scripted(reciting('{"name": "Paris"}')))
    reply = model.chat("Name one.", schema=City)
    assert (reply.parsed, reply.to_dict()["parsed"]) == (City("Paris"), {"name": "Paris"})
    assert model.chat("Name one.", schema=City, max_tokens=12).parsed is None


def test_metrics_are_consistent_and_add(load):
    model = load()
    first, second = (model.chat("hi", max_tokens=count).metrics for count in (10, 30))
    assert first.load_time > 0 == second.load_time
    for one in (first, second):
        assert min(one.template_time, one.tokenize_time, one.queue_time, one.prefill_time, one.detokenize_time) > 0
        assert one.queue_time + one.prefill_time < one.time_to_first_token < one.total_time
        assert one.later_token_time == pytest.approx(one.decode_time)
    total = sum([first, second])
    assert total.time_to_first_token == pytest.approx((first.time_to_first_token + second.time_to_first_token) / 2)
    assert total.tokens_per_second == pytest.approx(total.later_tokens / (first.decode_time + second.decode_time))
    assert total.later_tokens == 38


def test_the_deviation_of_added_metrics_is_that_of_all_intervals():
    intervals = [0.1, 0.2, 0.6]
    total = sum(ingle.Metrics(later_tokens=1, later_token_time=t, later_token_time_squared=t * t) for t in intervals)
    assert (total.time_per_output_token, total.time_per_output_token_std) == pytest.approx((0.3, np.std(intervals)))
