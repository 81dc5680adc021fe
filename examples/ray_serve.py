"""The server's ASGI app under Ray Serve, with one copy of the model in each replica. On a running Ray cluster:

    serve run examples.ray_serve:build model=HuggingFaceTB/SmolLM2-135M-Instruct replicas=2

Clients use the base URL http://127.0.0.1:8000/v1 and the model name "local".
"""

from ray import serve

import ingle
from ingle.server import create_app


def build(args):
    threads = int(args.get("threads", 1))

    def make_app():  # runs in each replica
        return create_app({"local": ingle.load(args["model"], threads=threads)})

    deployment = serve.deployment(
        serve.ingress(make_app)(),
        name="ingle",
        num_replicas=int(args.get("replicas", 1)),
        max_ongoing_requests=64,  # Serve's default of 5 would keep the engine's batches small
        ray_actor_options={"num_cpus": threads},
    )
    return deployment.bind()
