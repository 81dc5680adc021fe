import socket
import threading
from contextlib import ExitStack, contextmanager

import anthropic
import httpx
import openai
import pytest
import uvicorn

import ingle
from ingle.server import create_app
from tests.parrot import parrot_path  # noqa: F401


@contextmanager
def serving(models, **settings):
    """A real server on loopback, and a plain client for it."""
    app = create_app(models, **settings)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", proxy_headers=False))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def serve():
    with ExitStack() as servers:
        yield lambda models, **settings: servers.enter_context(serving(models, **settings))


@pytest.fixture(scope="module")
def new_parrot(parrot_path):  # noqa: F811
    return lambda **config: ingle.Model(parrot_path, backend="parrot", **config)


@pytest.fixture(scope="module")
def parrot(new_parrot):
    return new_parrot(context_length=2000)


@pytest.fixture(scope="module")
def http(parrot):
    with serving({"parrot": parrot}) as client:
        yield client


@pytest.fixture(scope="module")
def openai_client(http):
    url = http.base_url.join("/v1")
    with openai.OpenAI(base_url=str(url), api_key="none", max_retries=0, _strict_response_validation=True) as client:
        yield client


@pytest.fixture(scope="module")
def anthropic_client(http):
    url = str(http.base_url)
    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, _strict_response_validation=True) as client:
        yield client


@pytest.fixture
def sent(parrot, monkeypatch):
    """The messages and options of each chat that reaches the model."""
    calls, stream_chat = [], parrot.stream_chat

    def spy(messages, **options):
        calls.append((messages, options))
        return stream_chat(messages, **options)

    monkeypatch.setattr(parrot, "stream_chat", spy)
    return calls
