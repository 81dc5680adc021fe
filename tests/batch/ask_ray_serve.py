"""Runs the Ray Serve example on a cluster of its own, asks it a question, and writes down what it saw."""

import json
import socket
import sys
from pathlib import Path

import openai
import psutil

from ingle.batch.local_cluster import local_cluster
from ingle.server import create_app


def create_app_on_loopback(models):
    """Runs in the replica, which would next open its internal port on all interfaces. Serve has no setting for that."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")
    return create_app(models)


def main(model, report):
    from ray import serve

    from examples import ray_serve

    ray_serve.create_app = create_app_on_loopback
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    serve.run(ray_serve.build({"model": model}))

    chat = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none").chat.completions
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    request = {"model": "local", "messages": messages, "temperature": 0, "max_tokens": 16}
    workers = [process for process in psutil.Process().children(recursive=True) if "ServeReplica" in process.name()]
    seen = {
        "whole": chat.create(**request).choices[0].message.content,
        "streamed": "".join(chunk.choices[0].delta.content or "" for chunk in chat.create(stream=True, **request)),
        "listening": [connection.laddr.ip for process in workers for connection in process.net_connections()],
    }
    Path(report).write_text(json.dumps(seen))
    serve.shutdown()


if __name__ == "__main__":
    with local_cluster(cpus=2):
        main(*sys.argv[1:])
