"""Trials of a server on loopback, and of the same work through the Python API."""

import asyncio
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from statistics import median
from typing import NamedTuple

from .engines import llamapy_model, random_prompt

LOOPBACK = "127.0.0.1"


class Load(NamedTuple):
    """Requests that are all sent at once. The clock runs from then to the last token."""

    streams: int
    prompt_tokens: int
    new_tokens: int

    def rounds(self) -> Iterator[list[list[int]]]:
        """New prompts each time, so that none is cached."""
        for first in count(0, self.streams):
            yield [random_prompt(self.prompt_tokens, first + index) for index in range(self.streams)]


def python_rate(path: Path, threads: int, load: Load) -> Iterator[float]:
    model = llamapy_model(path, threads)
    model.speculate = False
    for number, prompts in enumerate(load.rounds()):
        start = time.perf_counter()
        results = model.generate(prompts, load.new_tokens, temperature=0, ignore_eos=True)
        if number:  # the first warms up
            yield sum(len(done.tokens) for done in results) / (time.perf_counter() - start)


def served_rate(command: list[object], load: Load) -> Iterator[float]:
    return (rate for rate, _ in _served(command, load))


def milliseconds_to_first_token(command: list[object], load: Load) -> Iterator[float]:
    return (1000 * wait for _, wait in _served(command, load))


def _served(command: list[object], load: Load) -> Iterator[tuple[float, float]]:
    """Tokens a second, and the median wait for a first one, as OpenAI's client sees them."""
    from openai import AsyncOpenAI

    async def stream(prompt: list[int]) -> tuple[int, float]:
        first, tokens = 0.0, 0
        async for chunk in await client.completions.create(
            model="",
            prompt=prompt,
            max_tokens=load.new_tokens,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        ):
            first = first or time.perf_counter()
            tokens = chunk.usage.completion_tokens if chunk.usage else tokens
        return tokens, first

    async def send(prompts: list[list[int]]) -> tuple[float, float]:
        start = time.perf_counter()
        tokens, firsts = zip(*await asyncio.gather(*map(stream, prompts)), strict=True)
        return sum(tokens) / (time.perf_counter() - start), median(firsts) - start

    with _running(command) as url, asyncio.Runner() as runner:
        # The retries wait out a server that listens before it has loaded its model.
        client = AsyncOpenAI(base_url=url, api_key="none", max_retries=8)
        rounds = (runner.run(send(prompts)) for prompts in load.rounds())
        next(rounds)  # warms up
        yield from rounds


@contextmanager
def _running(command: list[object]) -> Iterator[str]:
    with socket.create_server((LOOPBACK, 0)) as spare:
        port = spare.getsockname()[1]
    arguments = list(map(str, [*command, "--host", LOOPBACK, "--port", port]))
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionError), socket.create_connection((LOOPBACK, port)):
                    break
                time.sleep(0.1)
            yield f"http://{LOOPBACK}:{port}/v1"
        finally:
            server.kill()
