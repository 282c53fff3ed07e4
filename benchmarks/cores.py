"""Predict how well a step would use more cores than this machine has. It is a model, not a measurement.

Each instruction is timed on one thread. On more, those between two barriers share out their jobs, a single
job stays with the leader, and Python's time is serial. Memory is taken to keep up, which flatters decoding.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import llamapy
from llamapy.backends.cpu.lowering import Program
from llamapy.backends.cpu.step import StepMemory
from llamapy.backends.cpu.team import ThreadTeam
from llamapy.kv_cache import Batch, Chunk, Sequence

from .engines import random_prompt

BARRIER = 1e-6  # seconds: several trips of a cache line between cores
CONTEXT = 200
WORKS = {"Decode": (1, 1), "Decode, a draft of 3": (1, 4), "16 sequences": (16, 1), "Prefill": (1, 256)}

_in_kernels: list[float] = []  # the seconds of each native call


class Timed(NamedTuple):
    seconds: float
    jobs: int
    waits: bool


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def timed_run(team: ThreadTeam, program: int, run: Any = ThreadTeam.run) -> None:
    _in_kernels.append(seconds(run, team, program))


def time_instructions(model: llamapy.Model, sequences: int, tokens: int, threads: int) -> list[Timed]:
    runner, chunks = model.engine.runner, []
    for seed in range(sequences):
        sequence, stop = Sequence(random_prompt(CONTEXT, 0) + random_prompt(tokens, seed)), CONTEXT + tokens
        runner.cache.reserve(sequence, stop)
        chunks.append(Chunk(sequence, CONTEXT, stop, range(stop - (tokens if tokens < 16 else 1), stop)))
    [(_, nodes)] = runner.executor.splits
    step = StepMemory(Batch(runner.capacity, chunks), runner.cache, nodes)
    program = Program(nodes, step, threads)
    step.fill()
    team = ThreadTeam([*([call] for call in program.calls), []], 1, program.scratch_floats)
    rounds = [[seconds(team.run, index) for index in range(len(program.calls) + 1)] for _ in range(3)]
    *times, idle = map(min, zip(*rounds, strict=True))
    return [
        Timed(max(own - idle, 0), -(-call.rows.item() // call.rows_per_job) * call.parts.item(), call.waits)
        for own, call in zip(times, program.calls, strict=True)
    ]


def serial_seconds(model: llamapy.Model, sequences: int) -> float:
    """What a step of decoding takes outside the kernels."""
    streams = [model.stream(random_prompt(4, seed), 16, ignore_eos=True) for seed in range(sequences)]
    outside = []
    for _ in range(8):
        _in_kernels.clear()
        outside.append(seconds(model.engine.step) - sum(_in_kernels))
    for stream in streams:
        stream.close()
    return statistics.median(outside)


def predicted(instructions: list[Timed], threads: int) -> tuple[float, int]:
    """The seconds that they would take, and the barriers among them."""
    stages: list[list[Timed]] = []
    for one in instructions:
        # The leader needs no barrier between jobs of its own.
        if not stages or (one.waits and any(other.jobs > 1 for other in (*stages[-1], one))):
            stages.append([])
        stages[-1].append(one)
    total = 0.0
    for stage in stages:
        shared = [one for one in stage if one.jobs > 1]
        total += BARRIER + sum(one.seconds for one in stage if one.jobs == 1)
        if jobs := sum(one.jobs for one in shared):  # whoever is done takes another's
            total += sum(one.seconds for one in shared) / jobs * -(-jobs // threads)
    return total, len(stages)


@mock.patch.object(ThreadTeam, "run", timed_run)
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cores", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=16, metavar="N", help="default: 16")
    options = parser.parse_args()
    print(
        "| Work | Instructions | Jobs | Barriers | Serial kernels | Python | Efficiency |\n|---|" + "--:|" * 6
    )
    with llamapy.load(options.model, threads=1, speculate=False) as model:
        for work, (sequences, tokens) in WORKS.items():
            python = serial_seconds(model, sequences)
            timed = time_instructions(model, sequences, tokens, options.threads)
            alone = sum(one.seconds for one in timed) + python
            shared, barriers = predicted(timed, options.threads)
            serial = sum(one.seconds for one in timed if one.jobs == 1)
            jobs, efficiency = sum(one.jobs for one in timed), alone / options.threads / (shared + python)
            shares = f"{serial / alone:.1%} | {python / alone:.1%} | {efficiency:.0%}"
            print(f"| {work} | {len(timed)} | {jobs:,} | {barriers} | {shares} |")


if __name__ == "__main__":
    main()
