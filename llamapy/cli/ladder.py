"""`llamapy ladder`: check and time one matrix product, from the naive loop to the production kernel."""

import json
import math
from argparse import Namespace
from collections.abc import Iterator
from statistics import median

import numpy as np

from ..backends.cpu.ladder import RUNGS, Ladder, Rung, random_problem
from ..backends.cpu.target import current_target
from ..errors import Error
from ..loading.resources import choose_threads
from ..quant.formats import Q4_0
from .common import progress_bars

ROWS, COLUMNS = 32000, 4096  # Llama 2 7B's classifier
CASES = {1: "", 64: "_64_tokens"}  # tokens, and how their JSON keys end
ROUNDS, TURN_SECONDS = 5, 0.1
RUNG_SECONDS = 1.0  # a rung that has run for so long takes no more turns
TOLERANCE = 1e-5  # of the largest output. Rungs differ only in how they round floats
BAR = 40  # characters


def main(options: Namespace) -> None:
    threads = choose_threads(options.threads, Q4_0.nbytes((ROWS, COLUMNS)))
    facts: dict[Rung, dict[str, str | float]] = {rung: {"name": rung.name} for rung in RUNGS}
    if not options.json:
        print(f"int4 weights by int8 activations; threads: {threads}; {current_target().instruction_set}")
    for tokens, ending in CASES.items():
        gops = _measure(Ladder(*random_problem(tokens, ROWS, COLUMNS), threads))
        for rung, rate in gops.items():
            facts[rung] |= {f"gops{ending}": rate, f"speedup{ending}": rate / gops[RUNGS[0]]}
        if not options.json:
            print("", *_table(f"{tokens} x {COLUMNS} by {ROWS} x {COLUMNS}", gops), sep="\n", flush=True)
    if options.json:
        print(json.dumps(list(facts.values()), indent=2))
    else:
        print("\nEvery rung's result matches the naive one's. The bars are logarithmic.")


def _measure(ladder: Ladder) -> dict[Rung, float]:
    """Billions of operations a second. The rungs take turns, since a machine's speed drifts."""
    times: dict[Rung, list[float]] = {rung: [] for rung in RUNGS}
    reference = None
    with progress_bars() as progress:
        for turn, rung in enumerate(RUNGS * ROUNDS):
            progress("timing", turn, len(RUNGS) * ROUNDS)
            if sum(times[rung]) < RUNG_SECONDS:
                result, seconds = ladder.run(rung, TURN_SECONDS)
                reference = result if reference is None else reference
                if not np.abs(result - reference).max() <= TOLERANCE * np.abs(reference).max():
                    raise Error(f"the rung {rung.name!r} does not give the naive loop's result")
                times[rung].append(seconds)
        progress("timing", len(RUNGS) * ROUNDS, len(RUNGS) * ROUNDS)
    return {rung: ladder.operations / median(seconds) / 1e9 for rung, seconds in times.items()}


def _table(title: str, gops: dict[Rung, float]) -> Iterator[str]:
    yield f"{title:27}{'GOPs':>8}{'speed-up':>10}"
    least = min(gops.values()) / 2
    for rung, rate in gops.items():
        bar = "█" * round(BAR * math.log(rate / least, max(gops.values()) / least))
        yield f"{rung.name:27}{rate:8.1f}{rate / gops[RUNGS[0]]:9.1f}x  {bar}"
