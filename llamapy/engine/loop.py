"""The generation loop: schedule a batch, guess ahead, run the forward pass, sample."""

import threading
from functools import cached_property

import numpy as np

from ..backends.cpu.abi import Draw
from ..backends.executor import Executor
from ..formats.session import fingerprint
from ..graph.recording import Graph
from ..kv_cache.pages import Batch, Chunk, KVCache
from ..model import Config, RunState, TransformerWeights, forward
from ..system.forking import hold_while_forking
from ..system.mapping import MappedFile
from .drafters import NewDrafter
from .offload import Offload, placed
from .request import Request
from .scheduler import Scheduler
from .speculation import Speculator, was_guessed
from .turns import Turns

BATCH_CAPACITY = 256  # tokens in a step: enough to keep the matmuls busy, and Ctrl-C waits for one step only


class Engine:
    """Any thread that needs more of a request runs a step, and that step serves all requests."""

    def __init__(
        self,
        config: Config,
        weights: TransformerWeights,
        cache: KVCache,
        threads: int,
        new_drafter: NewDrafter | None = None,
        offload: Offload | None = None,
        weight_file: MappedFile | None = None,
    ) -> None:
        self._weight_file = weight_file
        self.config, self._weights, self.cache, self._batch = config, weights, cache, Batch(BATCH_CAPACITY)
        weights, self.placement = placed(weights, cache, threads, offload)
        self.graph = Graph()
        logits = forward(self.graph, config, weights, RunState(self._batch, cache))
        self.backend = Executor(self.graph, logits, self._batch, cache, self.placement)
        self.scheduler = Scheduler(cache, BATCH_CAPACITY)
        self._speculator = new_drafter and Speculator(new_drafter, cache, BATCH_CAPACITY)
        self.lock = threading.RLock()  # held while the cache or the back end is in use
        self._turns = Turns()
        hold_while_forking(self.lock)

    def submit(self, request: Request) -> None:
        if not request.finish_reason:
            self.scheduler.add(request)

    def step_or_wait(self) -> None:
        self._turns.run_or_wait(self.step)

    def step(self) -> None:
        with self.lock:
            # Schedule: whose tokens go in, and which pages get their keys and values.
            with self.cache:
                self.scheduler.retire()
                batch = self.scheduler.next_batch()
            if not batch:
                return
            if self._speculator:
                self._speculator.add_drafts(batch)

            logits = self.forward(list(batch.values()))
            self._sample(batch, logits)

            # What was computed now counts as cached, wrong guesses apart.
            with self.cache:
                for chunk in batch.values():
                    self.cache.advance(chunk.sequence, chunk.confirmed())
            if self._speculator:
                self._speculator.step_ended()

    def forward(self, chunks: list[Chunk]) -> np.ndarray:
        """(wanted slots, vocab_size), valid until the next call. The chunks' slots must be reserved."""
        self._batch.chunks = chunks
        logits = self.backend.run()
        self.check_weights()
        return logits

    def check_weights(self) -> None:
        """Raises `FileChanged` if they are no longer those that were loaded."""
        if self._weight_file:
            self._weight_file.check()

    def _sample(self, batch: dict[Request, Chunk], logits: np.ndarray) -> None:
        """Each request reads its rows and takes a token. If that was guessed, it goes on to the next row."""
        unread, start = {}, 0
        for request, chunk in batch.items():
            unread[request] = range(start, start + len(chunk.wanted))
            start += len(chunk.wanted)
        while unread:
            draws: dict[Request, Draw] = {}
            for request, rows in unread.items():
                if rows and not request.finish_reason:
                    with request:  # an error in here ends this request alone
                        if draw := request.read(logits, rows):
                            draws[request] = draw
            tokens = self.backend.sample(list(draws.values()))
            guessed = {}
            for request, token in zip(draws, tokens, strict=True):
                with request:
                    request.take(token)
                if was_guessed(request, batch[request]):
                    guessed[request] = unread[request][1:]
            unread = guessed

    @cached_property
    def fingerprint(self) -> str:
        hashed = fingerprint(self.config, self._weights)
        self.check_weights()
        return hashed

    def close(self) -> None:
        with self.lock:
            self.backend.close()
