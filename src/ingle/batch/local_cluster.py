"""A Ray cluster on loopback that contacts no other machine."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

from ingle import StateError

QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # without it, Ray looks for an outward address and listens on that
}


@contextmanager
def local_cluster(cpus: int) -> Iterator[None]:
    """Enter it before anything imports Ray."""
    with mock.patch.dict(os.environ, _ENVIRONMENT), ExitStack() as cleanup:
        ray = _import_ray()
        node = {"num_cpus": cpus, "num_gpus": 0, "resources": {"TPU": 0}, "include_dashboard": False}
        # Ray's API server asks the cloud metadata addresses where it runs, even with the dashboard and usage
        # statistics off, and no setting stops it. So does TPU detection. Ray Data and Serve need neither.
        # The extra's bound on Ray's version is for this patch, which raises if the name is gone.
        with mock.patch("ray._private.node.Node.start_api_server"):
            if sys.platform != "linux" or os.access("/dev/shm", os.W_OK):
                ray.init("local", **node, **QUIET)
            else:  # ray.init would put the object store there all the same, and has no public setting for its place
                folder = cleanup.enter_context(TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True))
                node |= {"plasma_directory": folder, "temp_dir": folder}
                cluster = import_module("ray.cluster_utils").Cluster(initialize_head=True, head_node_args=node)
                cleanup.callback(cluster.shutdown)
                ray.init(cluster.address, **QUIET)
        cleanup.callback(ray.shutdown)
        yield


@cache
def _import_ray() -> Any:
    if "ray" in sys.modules:  # it reads its environment on import
        raise StateError("Ray was imported before local_cluster(), so it would not keep to loopback")
    return import_module("ray")
