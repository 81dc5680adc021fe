import json
import os
import shlex
import subprocess
import sys
import time

import pytest

import ingle
from ingle.backends import machine
from ingle.batch.cluster import Worker
from ingle.batch.ledger import Ledger
from ingle.batch.origin import Origin
from ingle.batch.rows import read_rows
from tests.batch.outputs import answers, results
from tests.parrot import INGLE


def test_requests_run_by_prefix_and_come_out_in_order(batch, write_requests):
    texts = ["pear 2", "apple 1", "pear 1", "apple 2"]
    source, output = write_requests(texts)
    assert [row.custom_id for row in read_rows(source, Origin("digest", "name"))] == ["1", "3", "2", "0"]
    assert batch(source, output) == 0
    assert answers(output) == texts
    assert set(output.parent.iterdir()) == {source, output}


def test_each_bad_line_gives_an_error_row(batch, tmp_path, capsys):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(
        b'{"custom_id":"a","url":"/v1/completions","body":{"prompt":"a","max_tokens":2.0,"seed":1.0}}\n'
        b"\n"
        b"{oops\n"
        b'{"custom_id":"a","url":"/v1/completions","body":{"prompt":"a"}}\n'
        b'{"custom_id":"b","url":"/v1/images","body":{}}\n'
        b'{"custom_id":"c","url":"/v1/completions","body":{"prompt":"a","stream":true}}\n'
        b'{"custom_id":"d","url":"/v1/completions","body":{"prompt":[999]}}\n'
        b'{"custom_id":"e","url":"/v1/completions","body":{"prompt":"\xe9"}}\n'
        b"[]\n"
        b'{"custom_id":"f","url":"/v1/embeddings","body":{"input":"a"}}\n'
        b'{"custom_id":"g","url":"/v1/responses","body":{"input":"a"}}'
    )
    assert batch(source, output) == 3
    rows = results(output)
    assert [row["error"] and row["error"]["line"] for row in rows] == [None, 3, 4, 5, 6, 7, 8, 9, None, None]
    assert [row["custom_id"] for row in rows] == ["a", None, "a", "b", "c", "d", None, None, "f", "g"]
    assert "already used on line 1" in rows[2]["error"]["message"]
    assert "3 answered (0 by an earlier run), 7 failed" in capsys.readouterr().err

    assert batch(source, output) == 3
    assert results(output) == rows


def test_a_json_array_is_refused_as_a_whole(batch, write_requests, capsys):
    source, output = write_requests("ab")
    source.write_text(json.dumps(results(source), indent=2))
    assert (batch(source, output), output.exists()) == (1, False)
    assert "one request on each line" in capsys.readouterr().err


@pytest.mark.parametrize(("failing", "status"), [(0, 0), (1, 3), (99, 3), (100, 3)])
def test_any_failed_row_gives_a_status_of_its_own(batch, write_requests, capsys, failing, status):
    source, output = write_requests("a" * 100, temperature=0)
    source.write_text(source.read_text().replace('"temperature": 0', '"temperature": -1', failing))
    assert batch(source, output) == status
    assert f"{failing} failed" in capsys.readouterr().err


def test_an_empty_input_is_refused(batch, write_requests, capsys):
    assert batch(*write_requests("")) == 1
    assert "holds no requests" in capsys.readouterr().err


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n \r\n"), ("utf-8", "\r")])
def test_files_as_they_are_saved(batch, write_requests, encoding, line_end):
    source, output = write_requests(["a_b", "c"])
    source.write_bytes(source.read_text().replace("a_b", "é\u2028!").replace("\n", line_end).encode(encoding))
    assert batch(source, output) == 0
    assert answers(output) == ["é\u2028!", "c"]


@pytest.mark.parametrize("kept_of_last_line", [0, 3, 100, -1])
def test_a_cut_line_is_answered_again_and_whole_ones_are_kept(batch, write_requests, kept_of_last_line):
    source, output = write_requests("abc")
    batch(source, output)
    first, second, third = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(third + second[:kept_of_last_line])
    write_requests("abcd")
    assert batch(source, output) == 0
    assert answers(output) == list("abcd")
    assert third in output.read_bytes()
    assert first not in output.read_bytes()  # the new answer has a new id


def test_a_file_that_is_not_this_jobs_output_is_left_alone(batch, write_requests, tmp_path, capsys):
    source, output = write_requests("ab")
    batch(source, output)
    write_requests("xy")
    (tmp_path / "notes").write_text("no line end")
    for other in (output, source, tmp_path / "notes"):
        before = other.read_bytes()
        assert batch(source, other) == 1
        assert "does not answer this input" in capsys.readouterr().err
        assert other.read_bytes() == before


def test_two_jobs_cannot_share_an_output(batch, write_requests, capsys):
    source, output = write_requests("a")
    with Ledger(output, []):
        assert batch(source, output) == 1
    assert "another process" in capsys.readouterr().err


def test_a_killed_job_resumes(batch, parrot_path, write_requests):
    texts = [f"{number} is a number that takes a while to say" for number in range(100)]
    source, output = write_requests(texts)
    command = [INGLE, "batch", parrot_path, source, output, "--backend", "parrot", "--concurrency", "1"]
    with subprocess.Popen([*command, "--no-speculate"]) as job:
        while job.poll() is None and not (output.exists() and output.read_bytes().count(b"\n") >= 3):
            time.sleep(0.01)
        job.kill()
    before = output.read_bytes().split(b"\n")[:-1]
    assert 3 <= len(before) < 100
    assert batch(source, output) == 0
    assert answers(output) == texts
    assert set(before) < set(output.read_bytes().splitlines())


@pytest.mark.parametrize("field", ["user", "cache_salt", "cache_key"])
def test_rows_of_different_callers_share_no_cached_prompt(batch, write_requests, field):
    source, output = write_requests(["a secret " * 10] * 3, **{field: "ann"})
    source.write_text(source.read_text().replace('"ann"', '"bob"', 1))
    assert batch(source, output, "--concurrency", "1") == 0
    usages = [row["response"]["body"]["usage"] for row in results(output)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages] == [False, False, True]


@pytest.mark.parametrize("resuming", [False, True])
def test_a_failed_write_names_the_output_and_loses_nothing(batch, parrot_path, write_requests, resuming):
    source, output = write_requests("abcdefgh")
    if resuming:  # it is then the draft of the output that does not fit
        batch(source, output)
    before = output.read_bytes() if resuming else b""
    limited = (
        "import os, resource as r, sys; r.setrlimit(r.RLIMIT_FSIZE, (2000, 2000)); os.execv(sys.argv[1], sys.argv[1:])"
    )
    command = [sys.executable, "-B", "-c", limited, INGLE, "batch", parrot_path, source, output, "--backend", "parrot"]
    job = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"})
    assert (job.returncode, job.stderr) == (1, f"ingle: error: {output}: File too large\n")
    assert output.read_bytes().startswith(before)

    whole = output.read_bytes().split(b"\n")[:-1]
    assert batch(source, output) == 0
    assert answers(output) == list("abcdefgh")
    assert set() < set(whole) <= set(output.read_bytes().splitlines())


def test_a_job_needs_no_shared_memory(parrot_path, write_requests, without_shared_memory):
    source, output = write_requests("ab")
    command = [INGLE, "batch", parrot_path, source, output, "--backend", "parrot"]
    subprocess.run([*without_shared_memory, *command], check=True)
    assert answers(output) == list("ab")


def test_the_advice_for_a_missing_ray_installs_only_ray(batch, write_requests, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert batch(*write_requests("a"), "--ray", "local") == 1
    (advised,) = shlex.split(capsys.readouterr().err.partition("pip install")[2])
    assert advised.startswith("ray[data")


@pytest.mark.parametrize(("config", "actors_per_node", "threads"), [({}, 1, 2), ({}, 2, 1), ({"threads": 3}, 1, 3)])
def test_an_actor_keeps_to_the_quota_of_its_node(parrot_path, monkeypatch, config, actors_per_node, threads):
    monkeypatch.setattr(machine, "default_threads", lambda: 2)
    config = config | {"backend": "parrot"}
    origin = Origin.of(ingle.Model(parrot_path, **config))
    with Worker(str(parrot_path), config, origin, 1, 32, actors_per_node)._model as model:
        assert model.info.threads == threads
