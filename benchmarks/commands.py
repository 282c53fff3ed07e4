"""Trials that run a program."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from .turns import Trial

LLAMAPY = [sys.executable, "-m", "llamapy"]
# The least that shows a token: no command line to parse, and the library's own loader.
LLAMA_CPP_FIRST_TOKEN = """
import sys, llama_cpp
threads = int(sys.argv[2])
model = llama_cpp.Llama(sys.argv[1], n_threads=threads, n_threads_batch=threads, verbose=False)
print(model("Once upon a time", max_tokens=1)["choices"][0]["text"], flush=True)
"""


def _run(command: list[object]) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(list(map(str, command)), capture_output=True, check=True)


def reported_rate(command: list[object]) -> Iterator[float]:
    """What llama2.c's `run` and `llamapy run` print at the end."""
    while True:
        yield float(re.findall(rb"achieved tok/s: ([0-9.]+)", _run(command).stderr)[-1])


def milliseconds_to_output(command: list[object]) -> Iterator[float]:
    _run(command)  # warms the caches
    while True:
        start = time.perf_counter()
        with subprocess.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as child:
            if not (child.stdout and child.stdout.read(1)):
                raise RuntimeError(f"{command} printed nothing")
            seconds = time.perf_counter() - start
            child.communicate()
        yield 1000 * seconds


def llama_bench(
    program: Path, path: Path, threads: int, repack: int, prompt: int, new: int
) -> Iterator[float]:
    command = [
        program,
        "-m",
        path,
        "-t",
        threads,
        "-rtr",
        repack,
        "-p",
        prompt,
        "-n",
        new,
        "-r",
        1,
        "-o",
        "json",
    ]
    while True:
        yield float(re.findall(rb'"avg_ts": ([0-9.]+)', _run(command).stdout)[0])


def beside_a_busy_process(trial: Trial) -> Iterator[float]:
    figures = trial()
    while True:
        with subprocess.Popen(
            [sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
        ) as busy:
            try:
                assert busy.stdout and busy.stdout.readline()
                figure = next(figures)
            finally:
                busy.kill()
        yield figure
