"""The engines that are called from Python, behind the same two methods."""

import ctypes
import math
import os
import random
import resource
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, Protocol

MAX_DECODE = 1024  # tokens of a sequence, over all rounds
MAX_TOKENS = 2048  # in a call of llama_decode: its default


class Engine(Protocol):
    def read(self, prompt: list[int]) -> None:
        """Compute a prompt from nothing, up to the logits that follow it."""

    def decoding(self, prompts: list[list[int]], steps: int) -> Iterator[int]:
        """Read the prompts and yield. From then on, decode `steps` further and yield how many tokens came."""


type Open = Callable[[], Engine]


def random_prompt(length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(100, 30_000), k=length)


def prefill(open_engine: Open, length: int) -> Iterator[float]:
    engine = open_engine()
    engine.read(random_prompt(min(length, 64), 0))
    for seed in range(1, sys.maxsize):
        prompt, start = random_prompt(length, seed), time.perf_counter()
        engine.read(prompt)
        yield length / (time.perf_counter() - start)


def decode(open_engine: Open, sequences: int, length: int, steps: int) -> Iterator[float]:
    rounds = open_engine().decoding([random_prompt(length, -1 - i) for i in range(sequences)], steps)
    next(rounds)
    while True:
        start = time.perf_counter()
        yield next(rounds) / (time.perf_counter() - start)


def peak_megabytes(open_engine: Open) -> Iterator[float]:
    next(decode(open_engine, 1, 512, 32))
    unit = 1 if sys.platform == "darwin" else 1024
    while True:
        yield resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


@cache
def llamapy_model(path: Path, threads: int, draft: Path | None = None, cache_type: str = "auto") -> Any:
    import llamapy

    return llamapy.load(path, threads=threads, draft=draft, cache_type=cache_type)


class Llamapy:
    """Through the calls that programs use, text and sampling included, with speculation off."""

    def __init__(self, path: Path, threads: int, cache_type: str = "auto") -> None:
        self._model = llamapy_model(path, threads, None, cache_type)
        self._model.speculate = False

    def read(self, prompt: list[int]) -> None:
        self._model.cache.clear()
        self._model.generate(prompt, 1, temperature=0)

    def decoding(self, prompts: list[list[int]], steps: int) -> Iterator[int]:
        # A stream yields only text, and after a random prompt a model may write nothing but special tokens.
        options = {"temperature": 0, "ignore_eos": True, "skip_special_tokens": False}
        streams = [self._model.stream(one, MAX_DECODE, **options) for one in prompts]
        goal, counted = 1, 0
        while True:
            while len(streams[-1].tokens) < goal:  # a step serves them all
                next(streams[-1])
            total = sum(len(stream.tokens) for stream in streams)
            yield total - counted
            goal, counted = len(streams[-1].tokens) + steps, total


def step_milliseconds(path: Path, threads: int, tokens: int) -> Iterator[float]:
    """A step as speculation takes it: after 200 tokens, and with logits for each new one."""
    from llamapy.kv_cache import Chunk, Sequence

    runner, sequence = llamapy_model(path, threads).engine.runner, Sequence(random_prompt(200, 0))
    runner.prefill(sequence)
    stop = runner.cache.reserve(sequence, 200 + tokens)
    while True:
        start = time.perf_counter()
        for seed in range(4):
            runner.forward([Chunk(sequence, 200, stop, range(200, stop), tuple(random_prompt(tokens, seed)))])
        yield (time.perf_counter() - start) * 1000 / 4


def memory_limit(path: Path, threads: int) -> Iterator[float]:
    """The tokens a second that reading each matrix once for each would allow."""
    from llamapy.backends.cpu.bandwidth import BandwidthMeter

    meter, size = BandwidthMeter(threads), llamapy_model(path, threads, None, "auto").bytes_per_token
    while True:
        yield meter.bytes_per_second() / size


@cache
def llama_cpp() -> Any:
    import llama_cpp as library

    library.llama_backend_init()
    library._logger.set_verbose(False)
    return library


def llama_cpp_build() -> str:
    library = llama_cpp()
    return f"{library.__version__}, {library.llama_print_system_info().decode()}"


def quantize(output: Path, source: Path, kind: str) -> None:
    library = llama_cpp()
    settings = library.llama_model_quantize_default_params()
    settings.allow_requantize = True  # the random models are made in Q8_0
    settings.ftype = getattr(library, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if library.llama_model_quantize(os.fsencode(source), os.fsencode(output), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp cannot quantise {source}")


@cache
def _llama_cpp_model(path: Path) -> Any:
    library = llama_cpp()
    return library.llama_model_load_from_file(os.fsencode(path), library.llama_model_default_params())


class LlamaCpp:
    """Bare `llama_decode`: it neither samples nor makes text."""

    def __init__(self, path: Path, threads: int, flash_attention: bool) -> None:
        self._library, self._model = llama_cpp(), _llama_cpp_model(path)
        self._threads, self._flash_attention = threads, flash_attention
        self._batch = self._library.llama_batch_init(MAX_TOKENS, 0, 1)
        self._context, self._shape = None, (0, 0)

    def read(self, prompt: list[int]) -> None:
        self._empty_context(1, len(prompt))
        self._read(prompt, 0)

    def decoding(self, prompts: list[list[int]], steps: int) -> Iterator[int]:
        length = len(prompts[0])
        self._empty_context(len(prompts), length + MAX_DECODE)
        for sequence, prompt in enumerate(prompts):
            self._read(prompt, sequence)
        yield 0
        for first in range(length, length + MAX_DECODE, steps):
            for position in range(first, first + steps):
                tokens = random_prompt(len(prompts), position)  # equal ones would all choose the same experts
                self._decode([(token, position, sequence, True) for sequence, token in enumerate(tokens)])
            yield steps * len(prompts)

    def _empty_context(self, sequences: int, length: int) -> None:
        library = self._library
        if self._shape != (sequences, length):
            self._free()
            settings = library.llama_context_default_params()
            settings.n_ctx, settings.n_seq_max = sequences * math.ceil(length / 256) * 256, sequences
            settings.n_threads = settings.n_threads_batch = self._threads
            settings.flash_attn_type = int(self._flash_attention)
            self._context = library.llama_init_from_model(self._model, settings)
            self._shape = sequences, length
        library.llama_memory_clear(library.llama_get_memory(self._context), False)

    def _read(self, prompt: list[int], sequence: int) -> None:
        entries = [(token, i, sequence, i == len(prompt) - 1) for i, token in enumerate(prompt)]
        for start in range(0, len(entries), MAX_TOKENS):
            self._decode(entries[start : start + MAX_TOKENS])

    def _decode(self, entries: list[tuple[int, int, int, bool]]) -> None:
        batch = self._batch
        batch.n_tokens = len(entries)
        for i, entry in enumerate(entries):
            batch.token[i], batch.pos[i], batch.seq_id[i][0], batch.logits[i] = entry
            batch.n_seq_id[i] = 1
        if status := self._library.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}")

    def _free(self) -> None:
        if self._context:
            self._library.llama_free(self._context)

    __del__ = _free


@cache
def _pipeline(path: Path, threads: int) -> Any:
    import openvino_genai

    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size = 1  # GB, so that it never stops to grow
    return openvino_genai.ContinuousBatchingPipeline(
        path, scheduler, "CPU", {"INFERENCE_NUM_THREADS": threads}
    )


class OpenVino:
    """Its continuous batching pipeline, greedy, on token ids."""

    def __init__(self, path: Path, threads: int) -> None:
        self._pipeline = _pipeline(path, threads)

    def read(self, prompt: list[int]) -> None:
        handle = self._add(0, prompt, 1)
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        if len(handle.read_all()[0].generated_ids) != 1:
            raise RuntimeError("OpenVINO gave no token")

    def decoding(self, prompts: list[list[int]], steps: int) -> Iterator[int]:
        handles = [self._add(index, prompt, MAX_DECODE) for index, prompt in enumerate(prompts)]
        try:
            while not all(handle.can_read() for handle in handles):
                self._pipeline.step()
            while True:
                count = 0
                for handle in handles:
                    while handle.can_read():
                        count += sum(len(output.generated_ids) for output in handle.read().values())
                yield count
                for _ in range(steps):
                    self._pipeline.step()
        finally:
            for handle in handles:
                handle.cancel()
            self._pipeline.step()

    def _add(self, index: int, prompt: list[int], new_tokens: int) -> Any:
        import numpy as np
        import openvino
        import openvino_genai

        settings = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
        return self._pipeline.add_request(index, openvino.Tensor(np.array([prompt], np.int64)), settings)
