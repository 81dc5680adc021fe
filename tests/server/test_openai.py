import json
import math
import time

import numpy as np
import openai
import pydantic
import pytest

from tests.parrot import Runner, call_text

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TWO_CALLS = call_text("weather", '{"city": "Zürich"}') + "\n" + call_text("weather", '{"city": "Oslo"}')


class City(pydantic.BaseModel):
    name: str


def saying(text):
    return {"model": "parrot", "messages": [{"role": "user", "content": text}]}


def chat(client, streamed, **request):
    if not streamed:
        return client.chat.completions.create(**request)
    with client.chat.completions.stream(stream_options={"include_usage": True}, **request) as stream:
        stream.until_done()
        return stream.current_completion_snapshot


def respond(client, streamed, **request):
    if not streamed:
        return client.responses.create(model="parrot", **request)
    with client.responses.stream(model="parrot", **request) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == events[-1].response.output_text
    return events[-1].response


both_ways = pytest.mark.parametrize("streamed", [False, True])


@both_ways
def test_chat_gives_reasoning_text_and_usage(openai_client, parrot, streamed):
    request = saying("<think>Hm.</think>A 🌵\u2028here")
    reply = chat(openai_client, streamed, **request)
    choice = reply.choices[0]
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", "A 🌵\u2028here")
    assert (reply.model, choice.finish_reason) == ("parrot", "stop")
    assert reply.usage.prompt_tokens == parrot.count_chat_tokens(request["messages"])


@both_ways
def test_chat_gives_parallel_calls(openai_client, streamed):
    tools = [{"type": "function", "function": WEATHER | {"strict": True}}]
    choice = chat(openai_client, streamed, tools=tools, **saying(TWO_CALLS)).choices[0]
    calls = choice.message.tool_calls
    assert [json.loads(call.function.arguments)["city"] for call in calls] == ["Zürich", "Oslo"]
    assert choice.finish_reason == "tool_calls"
    assert calls[0].id != calls[1].id


@both_ways
def test_choices_and_logprobs(openai_client, streamed):
    reply = chat(openai_client, streamed, n=3, logprobs=True, top_logprobs=2, max_tokens=3, **saying("abcdef"))
    assert [(one.index, one.message.content, one.finish_reason) for one in reply.choices] == [
        (index, "abc", "length") for index in range(3)
    ]
    assert reply.usage.completion_tokens == 9
    for choice in reply.choices:
        assert [entry.bytes for entry in choice.logprobs.content] == [[97], [98], [99]]
        assert [top.logprob for top in choice.logprobs.content[0].top_logprobs] == pytest.approx([0, -30], abs=1e-4)


def test_a_repeated_prompt_reports_cached_tokens(openai_client):
    first, second = (chat(openai_client, False, max_tokens=1, **saying("cache " * 50)).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens < 50 < 250 < second.prompt_tokens_details.cached_tokens


def test_usage_is_the_last_chunk_before_done(http):
    body = saying("hi") | {"stream": True, "stream_options": {"include_usage": True}}
    *_, last, done = http.post("/v1/chat/completions", json=body).text.strip().split("\n\n")
    whole = http.post("/v1/chat/completions", json=saying("hi")).json()["usage"]
    last = json.loads(last.removeprefix("data: "))
    assert (last["choices"], last["usage"]["total_tokens"], done) == ([], whole["total_tokens"], "data: [DONE]")


def test_response_format_is_enforced(openai_client):
    reply = openai_client.chat.completions.parse(response_format=City, **saying('{"name": "Oslo"}'))
    assert reply.choices[0].message.parsed == City(name="Oslo")
    free = chat(openai_client, False, response_format={"type": "json_object"}, **saying("{} or not"))
    assert free.choices[0].message.content == "{}"


def test_options_reach_the_model(openai_client, sent):
    extra = {"top_k": 5, "repetition_penalty": 1.1, "chat_template_kwargs": {"tone": "dry"}}
    reply = chat(openai_client, False, stop="c", seed=3, reasoning_effort="high", extra_body=extra, **saying("abcd"))
    assert reply.choices[0].message.content == "ab"
    expected = {"top_k": 5, "repeat_penalty": 1.1, "seed": 3, "thinking": True}
    assert sent[0][1].items() >= (expected | {"template_args": {"reasoning_effort": "high", "tone": "dry"}}).items()


def test_fields_that_change_nothing_are_accepted(http):
    inert = {"user": "u", "store": True, "metadata": {"a": "b"}, "modalities": ["text"], "audio": None, "tools": []}
    assert (
        http.post("/v1/chat/completions", json=saying("hi") | inert).json()["choices"][0]["message"]["content"] == "hi"
    )


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("chat/completions", saying("hi") | {"modalities": ["audio"]}, "modalities"),
        ("chat/completions", saying("hi") | {"mirostat": 2}, "mirostat"),
        ("chat/completions", saying("hi") | {"sampling": {}}, "sampling"),
        ("chat/completions", saying("hi") | {"temperature": -1}, "temperature"),
        ("chat/completions", saying("hi") | {"n": "2"}, "n"),
        ("chat/completions", saying("hi") | {"top_logprobs": 2}, "top_logprobs"),
        ("chat/completions", saying("hi") | {"logit_bias": {"99999": 1}}, "logit_bias"),
        ("chat/completions", saying("hi") | {"response_format": {"type": "json_schema"}}, "schema"),
        ("chat/completions", saying([{"type": "image_url", "image_url": {"url": "data:,"}}]), "image"),
        ("chat/completions", {"messages": []}, "messages"),
        ("completions", {"prompt": "a", "echo": True}, "echo"),
        ("completions", {"prompt": [1, "a"]}, "prompt"),
        ("completions", {"prompt": ["a"] * 100, "n": 100}, "prompts times n"),
        ("responses", {"input": "a", "previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"input": "a", "tools": [{"type": "web_search"}]}, "tools.0.type"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ("responses", {"input": [{"role": "user", "content": "a"}] * 20_001}, "at most 20000"),
        ("embeddings", {"input": "a", "dimensions": 7}, "dimensions"),
        ("embeddings", {"input": "a", "timeout": 0}, "timeout"),
    ],
)
def test_an_unsupported_field_is_named(http, path, body, named):
    response = http.post(f"/v1/{path}", json=body)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"prompt":"\\ud800"}', b'{"seed":NaN}', b"[" * 100_000])
def test_a_malformed_body_is_a_400(http, body):
    assert http.post("/v1/completions", content=body).json()["error"]["code"] == "invalid_request"


@both_ways
def test_too_long_a_prompt_is_a_400_with_both_numbers(openai_client, streamed):
    with pytest.raises(openai.BadRequestError, match=r"2,?100.*2,?000") as caught:
        openai_client.completions.create(model="parrot", prompt="a" * 2100, stream=streamed)
    assert caught.value.code == "context_length_exceeded"


def test_an_error_in_mid_stream_reaches_the_client(openai_client, monkeypatch):
    step = Runner.step
    monkeypatch.setattr(Runner, "step", lambda *args: time.sleep(0.05) or step(*args))
    stream = openai_client.chat.completions.create(stream=True, extra_body={"timeout": 0.5}, **saying("a" * 900))
    with pytest.raises(openai.APIError, match="timeout"):
        list(stream)


def test_completions_take_several_prompts(openai_client):
    reply = openai_client.completions.create(model="parrot", prompt=["ab", "c"], n=2, max_tokens=3, logprobs=1)
    assert [(choice.index, choice.text) for choice in reply.choices] == [(index, "xxx") for index in range(4)]
    assert reply.choices[3].logprobs.text_offset == [0, 1, 2]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 12)


def test_completions_list_the_chosen_token_among_the_top(openai_client):
    reply = openai_client.completions.create(model="parrot", prompt="a", max_tokens=1, logprobs=0)
    columns = reply.choices[0].logprobs
    assert columns.top_logprobs == [{"x": columns.token_logprobs[0]}]


def test_completions_stream(http):
    with openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="none") as client:
        chunks = client.completions.create(model="parrot", prompt=[[97], [98]], logprobs=0, stream=True)
        second = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == 1]
    assert "".join(choice.text for choice in second) == "x" * 16
    assert [at for choice in second if choice.logprobs for at in choice.logprobs.text_offset] == list(range(16))
    assert second[-1].finish_reason == "length"


@both_ways
def test_responses_run_a_tool_loop(openai_client, sent, streamed):
    tools = [{"type": "function", "strict": False} | WEATHER]
    history = [{"role": "user", "content": "<think>Hm.</think>Wait.\n" + TWO_CALLS}]
    first = respond(openai_client, streamed, input=history, tools=tools)
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (first.output[0].content[0].text, first.usage.output_tokens_details.reasoning_tokens) == ("Hm.", 3)

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Sun"} for call in first.output[2:]]
    second = respond(openai_client, streamed, input=history + first.output + results, tools=tools, instructions="Go.")
    assert (second.output_text, second.status) == ("Sun", "completed")
    messages = sent[1][0]
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "tool", "tool"]
    assert (messages[2]["reasoning_content"], len(messages[2]["tool_calls"])) == ("Hm.", 2)


@both_ways
def test_a_response_that_is_cut_short_says_so(openai_client, streamed):
    response = respond(openai_client, streamed, input="abcdef", max_output_tokens=2, top_logprobs=1)
    assert (response.output_text, response.status) == ("ab", "incomplete")
    assert [entry.token for entry in response.output[0].content[0].logprobs] == ["a", "b"]


def test_responses_parse_a_schema(openai_client):
    response = openai_client.responses.parse(model="parrot", input='{"name": "Oslo"}', text_format=City)
    assert response.output_parsed == City(name="Oslo")


@pytest.mark.parametrize("thought", ["a", "Zürich 🙂", "🙂 at the start"])
def test_reasoning_tokens_are_those_generated(openai_client, thought):
    reply = openai_client.responses.create(model="parrot", input=f"<think>{thought}</think>{thought}")
    assert reply.usage.output_tokens_details.reasoning_tokens == len(thought.encode())


def test_embeddings_in_both_encodings(http):
    expected = [[2 / math.hypot(2, 97), 97 / math.hypot(2, 97)], [1 / math.hypot(1, 99), 99 / math.hypot(1, 99)]]
    with openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="none") as client:
        for encoding in (openai.omit, "float"):  # the client asks for base64 by default
            reply = client.embeddings.create(model="parrot", input=["ab", "c"], encoding_format=encoding)
            np.testing.assert_allclose([row.embedding for row in reply.data], expected, rtol=1e-6)
            assert reply.usage.prompt_tokens == 3


def test_only_served_models_can_be_named(openai_client, parrot_path):
    assert [model.id for model in openai_client.models.list()] == [openai_client.models.retrieve("parrot").id]
    with pytest.raises(openai.NotFoundError, match="this server has: parrot"):
        openai_client.completions.create(model=str(parrot_path), prompt="a")
    with pytest.raises(openai.NotFoundError):
        openai_client.models.retrieve("other")


def test_tokenize_and_detokenize(http):
    assert http.post("/tokenize", json={"content": "é<|im_end|>"}).json() == {"tokens": [195, 169, 257], "count": 3}
    assert http.post("/detokenize", json={"tokens": [195, 169]}).json()["content"] == "é"
    assert http.post("/detokenize", json={"tokens": [-1]}).status_code == 400
