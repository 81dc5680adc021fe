"""No caller learns another's prompt."""

import logging
from contextlib import ExitStack

import anthropic
import httpx
import openai
import pytest

import ingle
from ingle.server import create_app
from ingle.wire.endpoints import ENDPOINTS
from tests import parrot as backend

KEYS = ["first", "second"]
SECRET = "My PIN is 7391, and I tell it to nobody at all."
SYSTEM = "You are a bank's assistant. " * 8
BALANCE = {"name": "balance", "parameters": {"type": "object", "properties": {}}}


def chat(client, text, system=SYSTEM, **fields):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    tools = [{"type": "function", "function": BALANCE}]
    reply = client.chat.completions.create(model="a", messages=messages, tools=tools, max_tokens=1, extra_body=fields)
    return reply.usage.prompt_tokens_details.cached_tokens


def complete(client, text, **fields):
    reply = client.completions.create(model="a", prompt=text, max_tokens=1, extra_body=fields)
    return reply.usage.prompt_tokens_details.cached_tokens


def respond(client, text, **fields):
    reply = client.responses.create(model="a", instructions=SYSTEM, input=text, max_output_tokens=1, extra_body=fields)
    return reply.usage.input_tokens_details.cached_tokens


def message(client, text, user):
    url = str(client.base_url.join("/"))
    with anthropic.Anthropic(base_url=url, api_key=client.api_key, max_retries=0) as other:
        messages = [{"role": "user", "content": text}]
        reply = other.messages.create(
            model="a", system=SYSTEM, messages=messages, max_tokens=1, metadata={"user_id": user}
        )
    return reply.usage.cache_read_input_tokens


@pytest.fixture
def connect():
    with ExitStack() as clients:

        def connect(http, key="none", address="127.0.0.1", headers=None):
            plain = httpx.Client(transport=httpx.HTTPTransport(local_address=address), headers=headers)
            url = str(http.base_url.join("/v1"))
            return clients.enter_context(openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=plain))

        yield connect


@pytest.mark.parametrize("ask", [chat, complete, respond, message])
def test_a_guess_at_another_users_prompt_gives_the_same_count_right_or_wrong(serve, new_parrot, connect, ask):
    client = connect(serve({"a": new_parrot()}))
    ask(client, SECRET, user="owner")
    guesses = [SECRET, SECRET.replace("7391", "7300"), SECRET.replace("7391", "0000"), "Something else entirely."]
    [shared] = {ask(client, guess, user=f"guesser {number}") for number, guess in enumerate(guesses)}
    assert ask(client, SECRET, user="owner") > shared + len("My PIN is 7391")


def test_a_system_message_with_tools_is_shared_only_as_a_whole(serve, new_parrot, connect):
    http = serve({"a": new_parrot()}, api_key=KEYS)
    owner, other = (connect(http, key) for key in KEYS)
    assert chat(owner, "Hello", SYSTEM + SECRET) == 0
    assert chat(other, "Hello", SYSTEM + SECRET.replace("7391", "7300")) == 0
    assert chat(other, "Good day", SYSTEM + SECRET, user="new") > len(SYSTEM + SECRET + str(BALANCE))


def test_each_field_and_each_way_to_divide_a_value_is_another_caller(serve, new_parrot, connect):
    client = connect(serve({"a": new_parrot()}))
    names = ("user", "safety_identifier", "cache_salt", "cache_key", "prompt_cache_key")
    callers = [{}, {"user": ""}, {"user": "a", "cache_salt": "b"}, {"metadata": {"user_id": "ab"}}]
    callers += [{name: "ab"} for name in names]
    assert not any(complete(client, SECRET, **fields) for fields in callers)
    assert all(complete(client, SECRET, **fields) for fields in callers)


@pytest.mark.parametrize(
    ("keys", "owner", "other"),
    [
        (KEYS, {"key": "first"}, {"key": "second"}),
        (None, {"key": "unchecked"}, {"key": "also unchecked"}),
        (None, {"address": "127.0.0.2"}, {"address": "127.0.0.3"}),
        (None, {"address": "127.0.0.2"}, {"headers": {"X-Forwarded-For": "127.0.0.2"}}),
        (None, {"headers": {"X-Forwarded-For": "127.0.0.2"}}, {"headers": {"X-Forwarded-For": "127.0.0.3"}}),
    ],
)
def test_no_field_reaches_the_cache_of_another_key_or_address(serve, parrot, connect, monkeypatch, keys, owner, other):
    used, start = [], parrot.stream_complete
    monkeypatch.setattr(parrot, "stream_complete", lambda *a, **k: used.append(k["cache_key"]) or start(*a, **k))
    http = serve({"a": parrot}, api_key=keys)
    owner, other = connect(http, **owner), connect(http, **other)
    complete(owner, SECRET)
    assert [complete(other, SECRET, **fields) for fields in ({}, {"cache_key": used[0]})] == [0, 0]
    assert complete(owner, SECRET) > 0


def test_embeddings_and_requests_without_a_server_carry_their_caller(serve, new_parrot, monkeypatch):
    model = new_parrot()
    used, start = [], model.start_embed
    monkeypatch.setattr(model, "start_embed", lambda *a, **k: used.append(k["cache_key"]) or start(*a, **k))
    http = serve({"a": model})
    for user in "aab":
        http.post("/v1/embeddings", json={"input": "a", "user": user}).raise_for_status()
    assert used[0] == used[1] != used[2]

    rows = [ENDPOINTS["/v1/completions"].parse({"prompt": SECRET, "user": user}) for user in "aba"]
    counts = [row.answer(model, "a")["usage"]["prompt_tokens_details"]["cached_tokens"] for row in rows]
    assert counts[0] == counts[1] == 0 < counts[2]


def test_the_environment_holds_one_key_to_a_line(serve, new_parrot, monkeypatch):
    monkeypatch.setenv("INGLE_API_KEY", "one, with a comma\r\n\ntwo\n")
    http = serve({"a": new_parrot()})
    offered = ("one, with a comma", "two", "one", "")
    assert [http.get("/v1/models", headers={"x-api-key": key}).status_code for key in offered] == [200, 200, 401, 401]


@pytest.mark.parametrize("keys", [[], [""], " \n"])
def test_a_list_without_keys_does_not_open_the_server(new_parrot, keys):
    with pytest.raises(ingle.InvalidRequestError, match="holds no key"):
        create_app({"a": new_parrot()}, api_key=keys)


def test_metrics_errors_and_the_log_quote_no_prompt_or_caller(serve, new_parrot, monkeypatch, caplog):
    def fail(self, feeds):
        raise KeyError(bytes(token for feed in feeds for token in feed.tokens))

    http, body = serve({"a": new_parrot()}), {"prompt": SECRET, "user": SECRET}
    caplog.set_level(logging.DEBUG, "ingle")
    http.post("/v1/completions", json=body).raise_for_status()
    monkeypatch.setattr(backend.Runner, "step", fail)
    failed = http.post("/v1/completions", json=body | {"user": "other"})
    assert failed.status_code == 500
    assert "KeyError" in caplog.text
    assert "PIN" not in failed.text + caplog.text + http.get("/metrics").text
