"""`llamapy batch`."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from support import llamapy_command, needs, prose

import llamapy
from llamapy.cli import main
from llamapy.jobs import rows, worker

SETTINGS = ["-s", "1", "--max-tokens", "8"]


def write_rows(path, count):
    path.write_text("".join(json.dumps({"prompt": prose(5, i), "seed": i}) + "\n" for i in range(count)))
    return path


def batch(model, source, output, *arguments):
    return main(["batch", str(model), "-f", str(source), "-o", str(output), *SETTINGS, *map(str, arguments)])


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_rows_get_what_the_python_api_gives(tmp_path, tiny_chat):
    model, messages = llamapy.load(tiny_chat), [{"role": "user", "content": "é\u2028"}]
    given = [
        {"prompt": "the dog", "id": "a", "max_tokens": 30.0, "top_k": 3, "logit_bias": {"40": 2}},
        {"messages": messages, "prompt": None},
        {"prompt": [5, 6], "id": {"n": 0}, "temperature": 0, "logprobs": 1},
    ]
    expected = [
        model.generate("the dog", 30, seed=1, top_k=3, logit_bias={40: 2}),
        model.chat(messages, 8, seed=1),
        model.generate([5, 6], 8, 0),
    ]
    text = "\ufeff" + "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in given)
    llamapy_command(
        "batch", tiny_chat, "-f", "-", "-o", tmp_path / "out", *SETTINGS, input=text.encode(), check=True
    )
    found = records(tmp_path / "out")
    assert [(record["id"], record["line"]) for record in found] == [("a", 1), (3, 3), ({"n": 0}, 5)]
    assert [(r["text"], r["finish_reason"], r["prompt_tokens"], r["completion_tokens"]) for r in found] == [
        (done.text, done.finish_reason, done.prompt_tokens, len(done.tokens)) for done in expected
    ]
    assert [entry["token"] for entry in found[2]["logprobs"]] == expected[2].tokens


def test_bad_lines_get_records_and_the_rest_go_on(tmp_path, tiny, capsys, monkeypatch):
    monkeypatch.setattr(rows, "MAX_LINE_LENGTH", 9000)
    bad = {
        b'{"prompt": "a"': "not valid JSON",
        b'["a"]': "one JSON object",
        b'{"prompt": "\xff"}': "UTF-8",
        b'{"prompt": "\\ud800"}': "UTF-8",
        b'{"prompt": "a", "max_token": 1}': "'max_token' is unknown",
        b'{"id": 1}': "either 'prompt' or 'messages'",
        b'{"prompt": "a", "id": NaN}': "the id",
        b'{"prompt": ["a"]}': "whole numbers",
        b'{"prompt": "a", "temperature": "hot"}': "temperature",
        b'{"messages": [{"role": "user", "content": "a"}]}': "no chat template",
        b'{"prompt": "%b"}' % (b"#" * 701): "701 tokens",
        b'{"prompt": "%b"}' % (b"#" * 20000): "at most 9,000 characters",
        b'{"prompt": "a", "id": %b}' % (b"[" * 4000 + b"]" * 4000): "nested too deeply",
    }
    (tmp_path / "in").write_bytes(b"".join(line + b'\n{"prompt": "a"}\n' for line in bad))
    for _ in range(2):  # the second time, nothing is left to do
        assert batch(tiny, tmp_path / "in", tmp_path / "out") == 1
        assert "13 of 26 rows failed, the first at line 1" in capsys.readouterr().err
        found = records(tmp_path / "out")
        assert all("text" in record for record in found[1::2])
        for index, (record, message) in enumerate(zip(found[::2], bad.values(), strict=True)):
            assert record["error"].startswith(f"line {2 * index + 1}: ")
            assert message in record["error"]


def test_no_value_in_any_field_stops_the_job(tmp_path, tiny_chat):
    values = [True, -1, 0, 1.5, 1e300, 10**400, "", "a", [], [[]], ["a"], [1], {}, {"a": 1}, {"1": []}, [{}]]
    starts = [{"prompt": "a"}, {"messages": [{"role": "user", "content": "a"}]}]
    given = [start | {field: value} for start in starts for field in sorted(rows.FIELDS) for value in values]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, given)))
    assert batch(tiny_chat, tmp_path / "in", tmp_path / "out", "--context", 50) == 1
    assert len(records(tmp_path / "out")) == len(given)


def test_input_is_read_only_a_little_ahead(tiny):
    endless = (rows.Row(line, '{"prompt": "a"}') for line in range(10**9))
    next(worker.Worker(llamapy.load(tiny), {"max_tokens": 2}).records(endless))
    assert next(endless).line == worker.LOOKAHEAD


def test_a_resume_from_any_byte(tmp_path, tiny):
    source, output = write_rows(tmp_path / "in", 20), tmp_path / "new" / "out"
    assert batch(tiny, source, output) == 0
    whole = output.read_bytes()
    for size in 0, whole.index(b"\n"), whole.index(b"\n") + 1, *random.Random(0).sample(range(len(whole)), 9):
        output.write_bytes(whole[:size])
        assert (batch(tiny, source, output, "--threads", 2), output.read_bytes()) == (0, whole)


def test_a_resume_after_a_kill(tmp_path, tiny, capsys):
    source, output = write_rows(tmp_path / "in", 6000), tmp_path / "out"
    command = [sys.executable, "-m", "llamapy", "batch", tiny, "-f", source, "-o", output, *SETTINGS]
    with subprocess.Popen(command) as child:
        while not (output.exists() and output.stat().st_size):
            assert child.poll() is None
            time.sleep(0.01)
        child.send_signal(signal.SIGSTOP)  # it holds the output, and cannot finish meanwhile
        status = batch(tiny, source, output, "--force")
        child.kill()
    assert (status, "another job" in capsys.readouterr().err) == (1, True)
    assert batch(tiny, source, output) == batch(tiny, source, tmp_path / "whole") == 0
    assert "resuming" in capsys.readouterr().err
    assert output.read_bytes() == (tmp_path / "whole").read_bytes()


def test_another_job_s_output_needs_force(tmp_path, tiny, llama_2, capsys):
    source, output = write_rows(tmp_path / "in", 3), tmp_path / "out"
    batch(tiny, source, output)
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "utf16").write_text('{"prompt": "a"}', encoding="utf-16")
    for arguments, message in [
        ((tiny, write_rows(tmp_path / "longer", 4), output), "different input"),
        ((llama_2, source, output), "different model"),
        ((tiny, source, output, "--quantize", "q8_0"), "different model"),
        ((tiny, source, output, "--cache-type", "q8_0"), "different model"),
        ((tiny, source, output, "-t", 0.5), "different setting"),
        ((tiny, source, tmp_path / "notes"), "--force"),
        ((tiny, source, source, "--force"), "reads this file"),
        ((tiny, tmp_path / "utf16", output, "--force"), "UTF-8"),
        ((tiny, tmp_path / "missing", output, "--force"), "No such file"),
        ((tiny, source, output, "--force", "--logit-bias", "999=1"), "out of range"),
        ((tiny, source, output, "--ray", "local"), "running cluster"),
    ]:
        before = arguments[2].read_bytes()
        assert (batch(*arguments), arguments[2].read_bytes()) == (1, before)
        assert message in capsys.readouterr().err

    output.write_bytes(output.read_bytes().partition(b"\n")[2])
    assert (batch(tiny, source, output), "has changed" in capsys.readouterr().err) == (1, True)
    assert (batch(tiny, source, output, "--force"), len(records(output))) == (0, 3)


@pytest.fixture(scope="module")
def cluster():
    """The address of a Ray cluster with two CPUs, and the environment that keeps Ray on loopback."""
    import psutil

    with tempfile.TemporaryDirectory() as home, socket.socket() as probe:  # a short path, for Unix sockets
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray asks which cloud this is
        environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
        environment |= {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(32).hex()}
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        command = [
            sys.executable,
            "-m",
            "ray.scripts.scripts",
            "start",
            "--head",
            "--block",
            f"--port={port}",
        ]
        command += [
            "--node-ip-address=127.0.0.1",
            "--num-cpus=2",
            "--num-gpus=0",
            "--include-dashboard=false",
        ]
        command += ["--object-store-memory=100000000"]
        with subprocess.Popen(
            command, env=environment | {"PYTHONUNBUFFERED": "1"}, stdout=subprocess.PIPE
        ) as head:
            try:
                assert any(b"--block" in line for line in head.stdout)
                yield f"127.0.0.1:{port}", environment, psutil.Process(head.pid)
            finally:
                for process in *psutil.Process(head.pid).children(recursive=True), head:
                    process.kill()


@needs("ray")
def test_a_cluster_gives_the_same_file_even_if_a_worker_dies(tmp_path, tiny, cluster):
    address, environment, head = cluster
    source, output = write_rows(tmp_path / "in", 6000), tmp_path / "out"
    source.write_text(source.read_text() + "bad\n")
    batch(tiny, source, tmp_path / "here")
    command = [sys.executable, "-m", "llamapy", "batch", tiny.name, "-f", source, "-o", output, *SETTINGS]
    command += ["--ray", address, "--threads", "1"]
    with subprocess.Popen(
        command, env=environment, cwd=tiny.parent, stderr=subprocess.PIPE, text=True
    ) as child:
        while not (output.exists() and output.stat().st_size):
            assert child.poll() is None, child.stderr.read()
            time.sleep(0.01)
        processes = head.children(recursive=True)
        listening = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"}
        workers = [process for process in processes if "RemoteWorker" in "".join(process.cmdline())]
        workers[0].kill()
        assert "1 of 6,001 rows failed" in child.stderr.read()
    assert (len(workers), child.returncode) == (2, 1)
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert output.read_bytes() == (tmp_path / "here").read_bytes()
    assert batch(tiny, source, output) == 1  # either can resume the other's
    assert output.read_bytes() == (tmp_path / "here").read_bytes()


@needs("ray")
def test_a_worker_s_mistake_is_one_line(tmp_path, cluster):
    address, environment, _ = cluster
    arguments = ["-f", write_rows(tmp_path / "in", 1), "-o", tmp_path / "out", "--ray", address]
    result = llamapy_command("batch", tmp_path / "missing.bin", *arguments, env=environment)
    assert result.stderr.decode().splitlines()[-1].startswith("llamapy: on a Ray worker: ")
    assert (result.returncode, b"Traceback" in result.stderr, (tmp_path / "out").exists()) == (
        1,
        False,
        False,
    )


@needs("ray")
def test_an_address_without_a_cluster_is_refused_at_once(tmp_path, tiny, capsys):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert batch(tiny, write_rows(tmp_path / "in", 1), tmp_path / "out", "--ray", address) == 1
    assert "cannot reach a Ray cluster" in capsys.readouterr().err
