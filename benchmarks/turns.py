"""Let engines take turns at one piece of work, each in a process of its own."""

import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

type Trial = Callable[[], Iterator[float]]  # sets up, then does the work once for each figure it gives
type Figures = dict[str, list[float]]  # by engine, one for each round

REST = 0.05  # seconds between turns, for spinning threads to fall asleep
HOPELESS = 0.85  # a setting this far behind the engine's best after two rounds is timed no more


class Entrant(NamedTuple):
    engine: str
    trial: Trial
    environment: tuple[tuple[str, str], ...] = ()
    process: str = ""  # entrants that name one share it. Otherwise each engine has its own


class Row(NamedTuple):
    table: str
    work: str
    model: str  # neighbouring rows with the same model keep their processes, and so load it once
    entrants: list[Entrant]  # an engine may enter with several settings, and its best one counts
    rounds: int | None = None  # where each is another task


class Arena:
    def __init__(self) -> None:
        self._processes: dict[Any, ProcessPoolExecutor] = {}
        self._model: Any = None

    def measure(self, row: Row, rounds: int) -> Figures:
        if self._model != (row.table, row.model):
            self.close()
            self._model = row.table, row.model
        figures: dict[int, list[float]] = {index: [] for index in range(len(row.entrants))}
        for turn in range(row.rounds or rounds):
            for index in sorted(figures, reverse=turn % 2 == 1):
                time.sleep(REST)
                entrant = row.entrants[index]
                figures[index].append(self._process(entrant).submit(_next, index, entrant.trial).result())
            if turn == 1:
                best = _best_settings(row, figures)
                figures = {
                    index: values
                    for index, values in figures.items()
                    if max(values) >= HOPELESS * max(best[row.entrants[index].engine])
                }
        for process in self._processes.values():
            process.submit(_end_trials).result()
        return _best_settings(row, figures)

    def _process(self, entrant: Entrant) -> ProcessPoolExecutor:
        key = entrant.process or entrant.engine, entrant.environment
        if key not in self._processes:
            self._processes[key] = new_process(entrant.environment)
        return self._processes[key]

    def close(self) -> None:
        while self._processes:
            self._processes.popitem()[1].shutdown()


def new_process(environment: tuple[tuple[str, str], ...] = ()) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (environment,))


def _best_settings(row: Row, figures: dict[int, list[float]]) -> Figures:
    best: Figures = {}
    for index, values in figures.items():
        engine = row.entrants[index].engine
        best[engine] = max(best.get(engine, values), values, key=statistics.median)
    return best


# In an engine's process

_trials: dict[int, Iterator[float]] = {}


def _start(environment: tuple[tuple[str, str], ...]) -> None:
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # OpenVINO prints as it loads


def _next(index: int, trial: Trial) -> float:
    if index not in _trials:
        _trials[index] = trial()
    return next(_trials[index])


def _end_trials() -> None:
    _trials.clear()
