"""No caller stalls another. Work is held at gates, so that nothing here depends on speed."""

import json
import socket
import threading
from contextlib import ExitStack

import openai
import pytest

from ingle import State
from ingle.api import prompts
from ingle.server.running import PROMPTS_AT_ONCE
from tests import parrot as backend
from tests.server.test_operation import ACTIVE_BYTES, CACHE_BYTES, ENDLESS, SHORT, metric, wait_until

BULK = {"model": "a", "input": ["bulk text"] * 2000}


def send(http, path, body):
    """The connection of a client that reads nothing."""
    content, connection = json.dumps(body).encode(), socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect((http.base_url.host, http.base_url.port))
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def wait_for_requests(http, count):
    wait_until(lambda: metric(http, "ingle_requests_in_flight") == count)


def ask_small(http, name):
    http.post("/v1/completions", json=SHORT | {"model": name}).raise_for_status()
    http.post("/v1/embeddings", json={"model": name, "input": "a"}).raise_for_status()
    http.post("/tokenize", json={"model": name, "content": "a"}).raise_for_status()


@pytest.fixture
def gate(serve):
    """Opens before the servers stop."""
    gate = threading.Event()
    yield gate
    gate.set()


@pytest.fixture
def slow_embedding(monkeypatch, gate):
    """The sizes of the backend's calls, each of which takes a while for each text until the gate opens."""
    sizes, embed = [], backend.Runner.embed

    def slowly(self, texts):
        sizes.append(len(texts))
        gate.wait(0.002 * len(texts))
        return embed(self, texts)

    monkeypatch.setattr(backend.Runner, "embed", slowly)
    return sizes


def test_small_requests_go_between_bulk_embeddings_which_end_with_their_clients(serve, new_parrot, slow_embedding):
    http = serve({"a": new_parrot(), "b": new_parrot()})
    with ExitStack() as clients:
        for _ in range(41):
            clients.enter_context(send(http, "/v1/embeddings", BULK))
        wait_for_requests(http, 41)
        wait_until(lambda: slow_embedding)
        ask_small(http, "a")
        ask_small(http, "b")
    wait_for_requests(http, 0)
    assert metric(http, "ingle_requests_total", status="499") == 41
    ask_small(http, "a")
    slow_embedding.clear()
    http.post("/v1/completions", json={"model": "a", "prompt": "a", "max_tokens": 50}).raise_for_status()
    assert not slow_embedding


@pytest.mark.parametrize(("path", "field"), [("/v1/embeddings", "input"), ("/v1/completions", "prompt")])
def test_tokenizing_in_bulk_starves_nobody_and_ends_with_its_client(serve, new_parrot, monkeypatch, gate, path, field):
    tokenized, token_ids = [], prompts.token_ids

    def held(name, text, *args, **keywords):
        if text == "bulk text":
            tokenized.append(name)
            gate.wait()
        return token_ids(name, text, *args, **keywords)

    monkeypatch.setattr(prompts, "token_ids", held)
    http = serve({"a": new_parrot()})
    ask_small(http, "a")
    with ExitStack() as clients:
        for _ in range(41):
            clients.enter_context(send(http, path, {field: BULK["input"]}))
        wait_for_requests(http, 41)
        wait_until(lambda: tokenized)
        ask_small(http, "a")
    wait_for_requests(http, 0)
    gate.set()
    ask_small(http, "a")
    assert len(tokenized) < 2000


@pytest.mark.parametrize("bulk", [{"n": 64}, {"prompt": ["a"] * 2000}])
def test_a_short_request_is_answered_beside_an_endless_wide_one(serve, new_parrot, bulk):
    model = new_parrot()
    http = serve({"a": model})
    with send(http, "/v1/completions", ENDLESS | bulk):
        wait_until(lambda: model.active_requests == (1 if "n" in bulk else PROMPTS_AT_ONCE))
        ask_small(http, "a")
        assert metric(http, "ingle_requests_in_flight") == 1
    wait_until(lambda: model.active_requests == 0)


def test_a_long_list_of_prompts_is_answered_in_order_or_refused_before_it_streams(http):
    texts = ["a" * length for length in range(1960, 2000)]
    reply = http.post("/v1/completions", json={"prompt": texts, "max_tokens": 50}).json()
    assert [len(choice["text"]) for choice in reply["choices"]] == [2000 - len(text) for text in texts]
    refused = http.post("/v1/completions", json={"prompt": [*texts, "a" * 2000], "stream": True})
    assert (refused.status_code, "prompt[40]" in refused.text) == (400, True)


@pytest.mark.parametrize(("path", "body"), [("/v1/completions", SHORT), ("/v1/embeddings", {"input": "a"})])
def test_the_timeout_covers_the_wait_for_memory(serve, new_parrot, path, body):
    models = {name: new_parrot(cache_bytes=CACHE_BYTES) for name in "ab"}
    http = serve(models, memory_bytes=ACTIVE_BYTES)
    with send(http, "/v1/completions", ENDLESS | {"model": "a", "stream": True}):
        wait_until(lambda: models["a"].active_requests == 1)
        late = http.post(path, json=body | {"model": "b", "timeout": 0.2})
        assert (late.status_code, late.json()["error"]["code"]) == (408, "timeout")
        ask_small(http, "a")  # no longer marked for eviction
        assert models["a"].active_requests == 1


def test_the_timeout_covers_loading_and_waiting_requests_hold_no_thread(serve, new_parrot, monkeypatch, gate):
    http = serve({"a": new_parrot(), "b": new_parrot()})
    ask_small(http, "a")
    monkeypatch.setattr(backend, "load", lambda file, settings: gate.wait() and backend.Backend(settings))
    assert http.post("/v1/completions", json=SHORT | {"model": "b", "timeout": 0.2}).status_code == 408
    threads = threading.active_count()
    with ExitStack() as clients:
        for _ in range(60):
            clients.enter_context(send(http, "/tokenize", {"model": "b", "content": "a"}))
            ask_small(http, "a")
        assert threading.active_count() < threads + 20
    gate.set()
    ask_small(http, "b")


def test_embeddings_time_out(serve, new_parrot, slow_embedding):
    assert serve({"a": new_parrot()}).post("/v1/embeddings", json=BULK | {"timeout": 0.2}).status_code == 408


def test_a_client_that_stops_reading_holds_no_model_and_can_still_read_it_all(serve, new_parrot):
    models = {name: new_parrot(cache_bytes=CACHE_BYTES) for name in "ab"}
    http = serve(models, memory_bytes=ACTIVE_BYTES)
    body = {"model": "a", "prompt": "a", "max_tokens": 400, "n": 8, "logprobs": 100, "stream": True}
    with send(http, "/v1/completions", body) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        ask_small(http, "b")
        assert (models["a"].state, metric(http, "ingle_requests_in_flight")) == (State.COLD, 1)
        with connection.makefile("rb") as lines:
            events = list(iter(lines.readline, b"data: [DONE]\n"))
    assert sum(b'"finish_reason":"length"' in event for event in events) == 8


def test_one_caller_cannot_fill_the_queue_for_another(serve, new_parrot):
    http = serve({"a": new_parrot()}, max_requests=2)
    with send(http, "/v1/completions", ENDLESS), send(http, "/v1/completions", ENDLESS):
        wait_for_requests(http, 2)
        assert http.post("/v1/completions", json=SHORT).status_code == 429
        assert http.post("/v1/completions", json=SHORT, headers={"x-api-key": "other"}).status_code == 200


def test_ids_to_embed_must_be_declared_the_models_own(openai_client):
    for ids in ([97, 98], [[97, 98]], ["a", [97]]):  # LangChain sends the second form
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            openai_client.embeddings.create(model="parrot", input=ids)
    embed = openai_client.embeddings.create
    own = embed(model="parrot", input=[[97, 98]], encoding_format="float", extra_body={"own_token_ids": True})
    assert own.data == embed(model="parrot", input="ab", encoding_format="float").data
