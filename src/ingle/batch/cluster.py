"""The same job on Ray Data, with one model in each actor."""

import json
import logging
import math
import shlex
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import requires
from importlib.util import find_spec
from typing import Any

import ingle
from ingle.backends import machine
from ingle.batch.job import answer_all
from ingle.batch.local_cluster import QUIET, local_cluster
from ingle.batch.origin import Origin
from ingle.batch.rows import Row
from ingle.wire.base import Json

_BLOCK_WAVES = 4  # a block holds this many times the concurrency; it is what a lost actor or a kill costs


@contextmanager
def _joined_cluster(address: str) -> Iterator[None]:
    import ray

    with ray.init(address, **QUIET):
        yield


def answer_on_ray(
    address: str,
    actors: int | None,
    source: str,
    config: Mapping[str, Any],
    origin: Origin,
    concurrency: int,
    rows: Sequence[Row],
) -> Generator[Json]:
    """`source` and any paths in `config` must mean the same on every node. By default each node has one actor."""
    if not find_spec("ray"):
        # Naming the extra instead would fetch whatever the index calls ingle.
        needs = [need.partition(";")[0].strip() for need in requires("ingle") or () if need.startswith("ray[")]
        raise ingle.InvalidRequestError(f"--ray needs Ray: pip install {shlex.join(needs)}")
    enough_cpus = max(machine.default_threads(), (actors or 1) * config.get("threads", 1))
    with local_cluster(enough_cpus) if address == "local" else _joined_cluster(address):
        import ray.data

        node_cpus = [int(cpus) for node in ray.nodes() if node["Alive"] and (cpus := node["Resources"].get("CPU"))]
        actors = actors or len(node_cpus) or 1
        neighbours = math.ceil(actors / (len(node_cpus) or 1))
        threads = config.get("threads") or max(min(node_cpus, default=1) // neighbours, 1)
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
            fn_constructor_args=(source, config, origin, concurrency, threads, neighbours),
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

    def __init__(
        self, source: str, config: Mapping[str, Any], origin: Origin, concurrency: int, cpus: int, actors_per_node: int
    ) -> None:
        # A node may declare more CPUs than its quota or affinity mask lets it use.
        threads = max(min(cpus, machine.default_threads() // actors_per_node), 1)
        self._model = ingle.Model(source, **{"threads": threads, **config})
        origin.load(self._model)
        self._concurrency = concurrency

    def __call__(self, block: Mapping[str, Any]) -> dict[str, list[str]]:
        rows = [Row(*json.loads(text)) for text in block["row"]]
        return {"result": [json.dumps(result) for result in answer_all(self._model, self._concurrency, rows)]}
