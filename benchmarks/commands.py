"""Trials that run a program."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import cycle
from tempfile import TemporaryDirectory
from unittest import mock

from .turns import Trial

LLAMAPY = [sys.executable, "-m", "llamapy"]
# The least that shows a token: no command line to parse, and the library's own loader.
LLAMA_CPP_FIRST_TOKEN = """
import sys, llama_cpp
threads = int(sys.argv[2])
model = llama_cpp.Llama(sys.argv[1], n_threads=threads, n_threads_batch=threads, verbose=False)
print(model("Once upon a time", max_tokens=1)["choices"][0]["text"], flush=True)
"""
SMOLLM2_CHAT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)


def _run(command: list[object]) -> subprocess.CompletedProcess[bytes]:
    with TemporaryDirectory() as folder:  # ik_llama.cpp leaves logs where it runs
        return subprocess.run(
            list(map(str, command)), cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=True
        )


def reported_rate(command: list[object]) -> Iterator[float]:
    """What llama2.c's `run` and `llamapy run` print at the end."""
    while True:
        yield float(re.findall(rb"achieved tok/s: ([0-9.]+)", _run(command).stderr)[-1])


def milliseconds_to_output(command: list[object]) -> Iterator[float]:
    _run(command)  # warms the caches
    while True:
        yield _milliseconds(command)


def _milliseconds(command: list[object]) -> float:
    start = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as child:
        if not (child.stdout and child.stdout.read(1)):
            raise RuntimeError(f"{command} printed nothing")
        seconds = time.perf_counter() - start
        child.communicate()
    return 1000 * seconds


def milliseconds_to_first_output(command: list[object]) -> Iterator[float]:
    """With no kernels in the cache."""
    while True:
        with TemporaryDirectory() as empty, mock.patch.dict(os.environ, LLAMAPY_CACHE=empty):
            figure = _milliseconds(command)
        yield figure


def llama_bench(command: list[object], prompt: int, new: int) -> Iterator[float]:
    """ik_llama.cpp's. Given both counts, it times the new tokens after the prompt."""
    work = ["-p", 0, "-n", 0, "-gp", f"{prompt},{new}"] if prompt and new else ["-p", prompt, "-n", new]
    while True:
        yield float(
            re.findall(rb'"avg_ts": ([0-9.]+)', _run([*command, *work, "-r", 1, "-o", "json"]).stdout)[0]
        )


def llama_batched_bench(command: list[object], sequences: int, prompt: int, new: int) -> Iterator[float]:
    work = ["-c", 2 * sequences * (prompt + new), "-npl", sequences, "-npp", prompt, "-ntg", new]
    while True:
        done = _run([*command, *work])
        yield float(re.findall(rb"(?m)^\| +\d.*", done.stdout + done.stderr)[-1].split(b"|")[8])


def drafted_rate(command: list[object], questions: list[str]) -> Iterator[float]:
    """From the report of llama.cpp's `llama-speculative-simple`, or of ik_llama.cpp's `llama-cli`."""
    for seed, question in enumerate(cycle(questions)):
        done = _run([*command, "-s", seed, "-p", SMOLLM2_CHAT.format(question)])
        reported = rb"decoded .* speed: +([0-9.]+)|main: +eval time .* ([0-9.]+) tokens per second"
        yield float(b"".join(re.findall(reported, done.stdout + done.stderr)[-1]))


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
