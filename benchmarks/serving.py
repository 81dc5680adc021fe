"""What the server's benchmarks share: a server process on loopback, and a streaming client."""

import json
import socket
import subprocess
import sysconfig
import time
from contextlib import contextmanager
from pathlib import Path

import httpx


@contextmanager
def started(command):
    """Runs a server that takes --port and has /health, and yields its process and its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    process = subprocess.Popen([*map(str, command), "--host", "127.0.0.1", "--port", str(port)])
    try:
        while not _is_ready(url):
            if process.poll() is not None:
                raise SystemExit(f"{command[0]} ended with status {process.returncode}")
            time.sleep(0.2)
        yield process, url
    finally:
        process.terminate()
        process.wait()


def _is_ready(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False, timeout=60).is_success
    except httpx.ConnectError:
        return False


def ingle_serve(model, *flags):
    return started([Path(sysconfig.get_path("scripts")) / "ingle", "serve", model, *flags])


def client(url, timeout):
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.AsyncClient(base_url=url, timeout=timeout, limits=limits, trust_env=False)


async def chunks(http, path, body):
    async with http.stream("POST", path, json=body | {"stream": True}) as response:
        response.raise_for_status()
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                yield json.loads(line.removeprefix("data: "))
