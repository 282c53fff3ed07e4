"""Time the CPU's kernels on 1, 2, 4 and more threads, on models with random weights."""

import argparse
from collections.abc import Iterator
from contextlib import closing
from functools import cache, partial
from typing import Any

from llamapy.api import Model
from llamapy.backends.cpu.bandwidth import BandwidthMeter
from llamapy.backends.cpu.machine import usable_cores
from llamapy.backends.cpu.target import current_target
from llamapy.loading.devices import open_device
from llamapy.loading.plan import LoadPlan
from llamapy.quant.formats import FORMATS

from . import engines
from .random_models import SHAPES, random_checkpoint
from .report import Result, table
from .turns import Arena, Entrant, Row

ROUNDS = 3
MODELS = "135M q8_0", "1.7B q8_0", "1.7B q4_0"
WORKS: dict[str, Any] = {
    "Prefill, 256 tokens": partial(engines.prefill, length=256),
    "Decode": partial(engines.decode, sequences=1, length=16, steps=8),
    "Decode, 16 sequences": partial(engines.decode, sequences=16, length=16, steps=4),
}


@cache
def random_model(name: str, threads: int) -> Model:
    shape, format = name.split()
    source = random_checkpoint(SHAPES[shape], FORMATS[format])
    return Model(LoadPlan([source], open_device("cpu", None), threads, speculate=False))


class Ours(engines.Llamapy):
    def __init__(self, name: str, threads: int) -> None:
        self._model = random_model(name, threads)


def memory_limit(name: str, threads: int) -> Iterator[float]:
    """The tokens a second that reading each matrix once for each would allow."""
    meter, size = BandwidthMeter(threads), random_model(name, threads).bytes_per_token
    while True:
        yield meter.bytes_per_second() / size


def rows(counts: list[int]) -> Iterator[Row]:
    for name in MODELS:
        for work, trial in WORKS.items():
            entrants = [Entrant(str(n), partial(trial, partial(Ours, name, n))) for n in counts]
            yield Row("threads", work, name, entrants)
        entrants = [Entrant(str(n), partial(memory_limit, name, n)) for n in counts]
        yield Row("threads", "Decode at the memory's limit", name, entrants)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores(), metavar="N", help="the most to try")
    most, target = parser.parse_args().threads, current_target()
    counts = sorted({2**power for power in range(most.bit_length())} | {most})
    with closing(Arena()) as arena:
        results = [Result(*row[:3], arena.measure(row, ROUNDS)) for row in rows(counts)]
    print(f"{target.cpu} ({target.instruction_set} kernels)\n\n{table(results, {})}", end="")


if __name__ == "__main__":
    main()
