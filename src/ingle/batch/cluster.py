"""The same job on Ray Data, with one model in each actor."""

import json
import logging
import math
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from unittest import mock

import ingle
from ingle.batch.job import answer_here
from ingle.batch.rows import Row
from ingle.wire.base import Json

_BLOCK_WAVES = 4  # a block holds this many times the concurrency; it is what a lost actor or a kill costs

# Ray reads the second when it is imported: without it, it looks for an outward address and listens on that.
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextmanager
def local_cluster(cpus: int | None = None) -> Iterator[None]:
    """A Ray cluster on loopback that contacts no other machine. Enter it before anything imports Ray."""
    with mock.patch.dict(os.environ, _PRIVATE):
        import ray
        from ray._private import node, ray_constants

        if ray_constants.ENABLE_RAY_CLUSTER:
            raise ingle.StateError("Ray was imported before local_cluster(), so it would not keep to loopback")
        # Ray's API server asks the cloud metadata addresses where it runs, even with the dashboard and usage
        # statistics off, and no setting stops it. So does TPU detection. Ray Data and Serve need neither.
        with mock.patch.object(node.Node, "start_api_server"):
            ray.init("local", num_cpus=cpus, num_gpus=0, resources={"TPU": 0}, include_dashboard=False, **_QUIET)
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def _joined_cluster(address: str) -> Iterator[None]:
    import ray

    with ray.init(address, **_QUIET):
        yield


def answer_on_ray(
    address: str, actors: int | None, source: str, config: Mapping[str, Any], concurrency: int, rows: Sequence[Row]
) -> Generator[Json]:
    """`source` and any paths in `config` must mean the same on every node. By default each node has one actor."""
    if not find_spec("ray"):
        raise ingle.InvalidRequestError("--ray needs the extra: pip install 'ingle[ray]'")
    enough_cpus = max(os.cpu_count() or 1, actors * config.get("threads", 1)) if actors else None
    with local_cluster(enough_cpus) if address == "local" else _joined_cluster(address):
        import ray.data

        node_cpus = [int(cpus) for node in ray.nodes() if node["Alive"] and (cpus := node["Resources"].get("CPU"))]
        actors = actors or len(node_cpus) or 1
        threads = config.get("threads") or max(
            min(node_cpus, default=1) // math.ceil(actors / (len(node_cpus) or 1)), 1
        )
        if sum(cpus // threads for cpus in node_cpus) < actors:
            raise ingle.InvalidRequestError(f"the cluster has no room for {actors} actors of {threads} CPUs each")

        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        items = [{"row": json.dumps(row)} for row in rows]
        blocks = max(math.ceil(len(rows) / (_BLOCK_WAVES * concurrency)), min(len(rows), _BLOCK_WAVES * actors))
        results = ray.data.from_items(items, override_num_blocks=blocks).map_batches(
            Worker,
            fn_constructor_args=(source, {**config, "threads": threads}, concurrency),
            compute=ray.data.ActorPoolStrategy(size=actors),
            batch_size=None,
            num_cpus=threads,
        )
        try:
            for block in results.iter_batches(batch_size=None, prefetch_batches=0):
                yield from map(json.loads, block["result"])
        except ray.exceptions.RayError as error:
            raise ingle.Error(f"the Ray job failed: {str(error).strip().splitlines()[-1]}") from error


class Worker:
    """Rows and results travel as JSON text, so that Arrow infers no schema for them."""

    def __init__(self, source: str, config: Mapping[str, Any], concurrency: int) -> None:
        self._model = ingle.load(source, **config)
        self._concurrency = concurrency

    def __call__(self, block: Mapping[str, Any]) -> dict[str, list[str]]:
        rows = [Row(*json.loads(text)) for text in block["row"]]
        return {"result": [json.dumps(result) for result in answer_here(self._model, self._concurrency, rows)]}
