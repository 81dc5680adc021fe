"""Access, limits, disconnects and eviction."""

import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import ingle
from ingle import State
from ingle.server import create_app, exchange
from tests.parrot import INGLE, WEIGHT_BYTES

ENDLESS = {"prompt": "a", "max_tokens": 90_000}
SHORT = {"prompt": "a", "max_tokens": 2}
CACHE_BYTES = 100_000
ACTIVE_BYTES = WEIGHT_BYTES + CACHE_BYTES


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def metric(http, name, **labels):
    samples = (one for family in text_string_to_metric_families(http.get("/metrics").text) for one in family.samples)
    return sum(one.value for one in samples if one.name == name and one.labels.items() >= labels.items())


def post_raw(http, body, length=None):
    connection = socket.create_connection((http.base_url.host, http.base_url.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "site.example"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_a_foreign_host_or_origin_is_refused(http, headers, status):
    assert http.post("/v1/completions", json=SHORT, headers=headers).status_code == status


def test_named_hosts_and_origins_are_allowed(serve, new_parrot):
    origin = "https://app.example"
    http = serve({"a": new_parrot()}, allowed_hosts=["proxy.example"], allowed_origins=[origin])
    response = http.get("/v1/models", headers={"Host": "proxy.example:80", "Origin": origin})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin)
    assert http.get("/v1/models", headers={"Origin": "https://other.example"}).status_code == 403


def test_the_key_from_the_environment_is_required(serve, new_parrot, monkeypatch):
    monkeypatch.setenv("INGLE_API_KEY", "secret")
    http = serve({"a": new_parrot()})
    for headers in ({}, {"Authorization": "Bearer secre"}, {"x-api-key": "é".encode()}, {"Authorization": "secret"}):
        assert http.get("/metrics", headers=headers).json()["error"]["code"] == "invalid_api_key"
    for headers in ({"Authorization": "Bearer secret"}, {"x-api-key": "secret"}):
        assert http.get("/v1/models", headers=headers).status_code == 200
    assert http.get("/health").json() == {"status": "ok"}


def test_unknown_paths_and_methods_give_error_objects(http):
    assert "/v1/images" in http.post("/v1/images").json()["error"]["message"]
    assert http.get("/v1/completions").status_code == 405


def test_the_body_is_bounded_with_or_without_a_length(serve, new_parrot):
    http = serve({"a": new_parrot()}, max_body_bytes=100)
    for content in (b" " * 101, iter([b" " * 60, b" " * 60])):
        response = http.post("/v1/completions", content=content)
        assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")


def test_a_stalled_upload_loses_its_place(http, monkeypatch):
    monkeypatch.setattr(exchange, "STALL_SECONDS", 0.05)
    with post_raw(http, b"{", length=10) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_a_client_that_stops_reading_loses_its_place(serve, new_parrot, monkeypatch):
    monkeypatch.setattr(exchange, "STALL_SECONDS", 0.2)
    model = new_parrot()
    http = serve({"a": model})
    with post_raw(http, b'{"prompt":"a","max_tokens":90000,"stream":true,"logprobs":100,"n":8}'):
        wait_until(lambda: metric(http, "ingle_requests_total", status="499") == 1)
        assert model.active_requests == 0


@pytest.mark.parametrize("stream", [b"false", b"true"])
def test_the_queue_is_bounded_and_a_disconnect_cancels(serve, new_parrot, stream):
    model = new_parrot()
    http = serve({"a": model}, max_requests=1)
    with post_raw(http, b'{"prompt":"a","max_tokens":90000,"stream":%s}' % stream):
        wait_until(lambda: model.active_requests == 1)
        refused = http.post("/v1/completions", json=SHORT)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    wait_until(lambda: model.active_requests == metric(http, "ingle_requests_in_flight") == 0)
    assert http.post("/v1/completions", json=SHORT).status_code == 200
    assert [metric(http, "ingle_requests_total", status=status) for status in ("200", "429", "499")] == [1, 1, 1]
    assert metric(http, "ingle_completion_tokens_total", model="a") == 2


def test_a_refused_prompt_cancels_its_siblings(http, parrot):
    assert http.post("/v1/completions", json={"prompt": ["a", "a" * 3000], "max_tokens": 1999}).status_code == 400
    assert parrot.active_requests == 0


def test_the_least_recently_used_model_is_evicted(serve, new_parrot):
    models = {name: new_parrot(cache_bytes=CACHE_BYTES, keep_warm=name == "b") for name in "abc"}
    http = serve(models, memory_bytes=2 * ACTIVE_BYTES + WEIGHT_BYTES)

    def states_after(names):
        for name in names:
            http.post("/v1/completions", json=SHORT | {"model": name}).raise_for_status()
        return [model.state for model in models.values()]

    http.post("/tokenize", json={"model": "a", "content": "a"}).raise_for_status()
    assert states_after("") == [State.COLD] * 3
    assert states_after("abac") == [State.ACTIVE, State.WARM, State.ACTIVE]
    assert states_after("b") == [State.COLD, State.ACTIVE, State.ACTIVE]
    assert http.post("/v1/completions", json=SHORT).status_code == 400


def test_a_busy_model_finishes_before_it_is_evicted(serve, new_parrot):
    models = {name: new_parrot(cache_bytes=CACHE_BYTES, keep_warm=True) for name in "ab"}
    http = serve(models, memory_bytes=ACTIVE_BYTES)
    with ThreadPoolExecutor() as threads:
        with post_raw(http, b'{"model":"a","prompt":"a","max_tokens":90000}'):
            wait_until(lambda: models["a"].active_requests == 1)
            waiting = threads.submit(http.post, "/v1/completions", json=SHORT | {"model": "b"})
            wait_until(lambda: metric(http, "ingle_requests_in_flight") == 2)
            assert (models["a"].active_requests, models["b"].state) == (1, State.COLD)
        assert waiting.result().status_code == 200
        assert models["a"].state is State.COLD  # even its weights had to go

        mixed = threads.map(lambda name: http.post("/v1/completions", json=SHORT | {"model": name}), "abbab" * 6)
        assert {response.status_code for response in mixed} == {200}


def test_a_model_beyond_the_budget_is_refused_at_the_start(new_parrot):
    with pytest.raises(ingle.OutOfMemoryError, match="100,999"):
        create_app({"a": new_parrot(cache_bytes=CACHE_BYTES)}, memory_bytes=ACTIVE_BYTES - 1)


def test_a_model_unloaded_in_mid_answer_is_an_error_and_comes_back(serve, new_parrot):
    model = new_parrot()
    http = serve({"a": model})
    with ThreadPoolExecutor() as threads:
        running = threads.submit(http.post, "/v1/completions", json=ENDLESS)
        wait_until(lambda: model.active_requests == 1)
        model.unload()
        assert running.result().status_code == 503
    assert http.post("/v1/completions", json=SHORT).status_code == 200


def test_the_command_serves_and_drains_on_sigterm(parrot_path):
    command = [INGLE, "serve", parrot_path, f"second={parrot_path}", "--backend", "parrot", "--port", "0"]
    with subprocess.Popen([*command, "--no-speculate"], stderr=subprocess.PIPE, text=True) as server:
        try:
            with httpx.Client(base_url=server.stderr.readline().split()[-1], trust_env=False, timeout=60) as http:
                assert [card["id"] for card in http.get("/models").json()["data"]] == ["parrot", "second"]
                body = {"model": "parrot.gguf", "prompt": "a", "max_tokens": 400, "stream": True}
                with http.stream("POST", "/completions", json=body) as response:
                    server.send_signal(signal.SIGTERM)
                    text = response.read().decode()
            assert '"finish_reason":"length"' in text
            assert (server.wait(60), server.stderr.read()) == (0, "")
        finally:
            server.kill()
