"""Each test starts its own cluster on loopback, in a process of its own."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from ingle.cli.main import main
from tests.batch.outputs import answers
from tests.parrot import INGLE

pytestmark = pytest.mark.ray

LOOPBACK = {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def choices(path):
    rows = map(json.loads, path.read_text().splitlines())
    return [(row["custom_id"], row["response"]["body"]["choices"]) for row in rows]


def descendants(job):
    """The job's own processes, with their command lines."""
    for process in psutil.Process(job.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            yield process, " ".join(process.cmdline())


@pytest.mark.parametrize("kill_an_actor", [False, True])
def test_two_actors_give_the_local_results(smollm_path, write_requests, tmp_path, kill_an_actor):
    texts = [f"Tell me about the number {number}." for number in range(32)]
    source, output = write_requests(texts, seed=7, temperature=1, max_tokens=12, logprobs=True)
    assert main(["batch", str(smollm_path), str(source), str(tmp_path / "here.jsonl"), "--threads", "1"]) == 0

    flags = ["--ray", "local", "--actors", "2", "--threads", "1", "--concurrency", "2"]
    with subprocess.Popen([INGLE, "batch", smollm_path, source, output, *flags]) as job:
        try:
            while job.poll() is None and not (output.exists() and output.stat().st_size):
                time.sleep(0.02)
            processes = list(descendants(job))
            actors = [process for process, command in processes if "MapBatches(Worker)" in command]
            assert len(actors) == 2
            if kill_an_actor:
                actors[0].kill()
                assert output.read_bytes().count(b"\n") < len(texts)

            assert not any("dashboard.py" in command for _, command in processes)  # it asks for cloud metadata
            raylet = next(process for process, command in processes if "raylet " in command)
            assert {one.laddr.ip for one in raylet.net_connections()} <= LOOPBACK
            assert job.wait(600) == 0
        finally:
            job.terminate()
    assert choices(output) == choices(tmp_path / "here.jsonl")


def test_a_job_joins_a_running_cluster(parrot_path, write_requests):
    source, output = write_requests("abc")
    code = """
import subprocess, sys
from ingle.batch.local_cluster import local_cluster
with local_cluster(cpus=1):
    import ray
    subprocess.run([*sys.argv[1:], "--ray", ray.get_runtime_context().gcs_address], check=True)
"""
    command = [INGLE, "batch", parrot_path, source, output, "--backend", "parrot"]
    subprocess.run([sys.executable, "-c", code, *command], timeout=600, check=True)
    assert [choice["message"]["content"] for _, (choice,) in choices(output)] == list("abc")


def test_a_job_outlives_a_node(parrot_path, write_requests):
    texts = [f"{number} is a number that takes a while to say. " * 6 for number in range(64)]
    source, output = write_requests(texts)
    command = [
        INGLE,
        "batch",
        parrot_path,
        source,
        output,
        "--backend",
        "parrot",
        "--concurrency",
        "1",
        "--no-speculate",
    ]
    subprocess.run([sys.executable, "-m", "tests.batch.lose_a_node", output, *command], timeout=600, check=True)
    assert answers(output) == texts


def test_a_local_cluster_needs_no_shared_memory(parrot_path, write_requests, without_shared_memory):
    source, output = write_requests("ab")
    command = [INGLE, "batch", parrot_path, source, output, "--backend", "parrot", "--ray", "local"]
    subprocess.run([*without_shared_memory, *command], timeout=600, check=True)
    assert answers(output) == list("ab")


def test_a_node_with_another_model_answers_nothing(parrot_path, write_requests):
    source, _ = write_requests("ab")
    code = """
import sys
from pathlib import Path
from ingle.batch.cluster import answer_on_ray
from ingle.batch.origin import Origin
from ingle.batch.rows import read_rows
origin = Origin("of another model", "parrot.gguf")
next(answer_on_ray("local", 1, sys.argv[1], {"backend": "parrot"}, origin, 1, read_rows(Path(sys.argv[2]), origin)))
"""
    job = subprocess.run([sys.executable, "-c", code, parrot_path, source], timeout=600, capture_output=True, text=True)
    assert "differ from those that began this job" in job.stderr.splitlines()[-1]


def test_the_ray_serve_example(smollm_path, tmp_path):
    command = [sys.executable, "-m", "tests.batch.ask_ray_serve", smollm_path, tmp_path / "seen.json"]
    subprocess.run(command, cwd=Path(__file__).parents[2], timeout=600, check=True)
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert "Paris" in seen["whole"]
    assert seen["streamed"] == seen["whole"]
    assert set() < set(seen["listening"]) <= LOOPBACK
