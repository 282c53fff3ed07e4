"""The kernel cache, and the choice of threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import llamapy_command

from llamapy.backends.cpu.machine import usable_cores, usable_memory


def run(model, cache, **variables):
    result = llamapy_command(
        model, "-t", 0, "-n", 9, env=os.environ | {"LLAMAPY_CACHE": str(cache)} | variables
    )
    assert result.returncode == 0, result.stderr
    return result.stdout, result.stderr.decode()


def test_only_the_first_run_compiles(tmp_path, tiny_llama2c):
    with ThreadPoolExecutor() as pool:  # two first runs at once
        first, rival = pool.map(lambda _: run(tiny_llama2c, tmp_path, NUMBA_DISABLE_JIT="1"), range(2))
    assert "compiling" in first[1] + rival[1]

    text, messages = run(tiny_llama2c, tmp_path, PYTHONPROFILEIMPORTTIME="1")
    assert text == first[0] == rival[0]
    assert "compiling" not in messages
    assert "| numba\n" not in messages.replace("  ", "")

    (damaged,) = tmp_path.glob("threads-*")
    damaged.write_bytes(damaged.read_bytes()[:-10])
    text, messages = run(tiny_llama2c, tmp_path)
    assert text == first[0]
    assert "only: threads\n" in messages


def test_a_cache_that_cannot_be_written(tmp_path, tiny_llama2c):
    (tmp_path / "file").touch()
    assert "set LLAMAPY_CACHE" in run(tiny_llama2c, tmp_path / "file" / "cache")[1]


def test_a_kernel_that_can_raise_is_refused():
    source = """
from llamapy.backends.cpu.build import compile_module
def count(step: int) -> int:
    return len(range(0, 9, step))
compile_module([count])
"""
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert "a kernel must not raise an exception" in result.stderr


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        (
            {
                f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}"
                for i in range(8)
            },
            4,
        ),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"proc/self/cgroup": "0::/pod/box", "sys/fs/cgroup/pod/cpu.max": "350000 100000"}, 3),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/docker/abc",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            2,
        ),
    ],
)
def test_usable_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize("limit", ["max", "1000000", str(2**62)])
def test_usable_memory(tmp_path, limit):
    for name, content in {"proc/self/cgroup": "0::/pod/box", "sys/fs/cgroup/pod/memory.max": limit}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(content + "\n")
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert usable_memory(tmp_path) == (1000000 if limit == "1000000" else machine)
