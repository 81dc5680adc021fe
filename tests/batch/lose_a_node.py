"""Runs a batch command on two nodes of one CPU each, on loopback, and kills one in the middle of the job."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock


def main(output, *command):
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # as in local_cluster
    from ray.cluster_utils import Cluster

    def rows():
        return Path(output).read_bytes().count(b"\n") if Path(output).exists() else 0

    with ExitStack() as cleanup:
        cleanup.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        node = {"resources": {"TPU": 0}, "temp_dir": cleanup.enter_context(TemporaryDirectory())}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        cleanup.callback(cluster.shutdown)
        second = cluster.add_node(**node)
        job = cleanup.enter_context(subprocess.Popen([*command, "--ray", cluster.address]))
        cleanup.callback(job.kill)
        while job.poll() is None and rows() < 24:
            time.sleep(0.02)
        cluster.remove_node(second, allow_graceful=False)
        assert job.poll() is None
        assert job.wait(300) == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
