"""One step of generation: schedule a batch, add drafts, run the forward pass, and sample."""

import threading

import numpy as np

from ..kv_cache import Chunk
from ..sampling.draw import Draw
from ..system.forking import hold_while_forking
from .drafting.drafter import Drafter
from .request import Request
from .runner import ModelRunner
from .scheduler import Scheduler
from .speculation import Speculator, was_drafted
from .turns import Turns


class Engine:
    """It has no thread. A thread that needs more of its request runs a step, which serves all requests."""

    def __init__(self, runner: ModelRunner, drafter: Drafter | None = None) -> None:
        self.runner, self.cache = runner, runner.cache
        self.scheduler = Scheduler(self.cache, runner.capacity)
        self._speculator = drafter and Speculator(drafter, self.cache, runner.capacity)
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

            logits = self.runner.forward(list(batch.values()))
            self._sample(batch, logits)

            # What was computed is now in the cache, except for the draft tokens that were rejected.
            with self.cache:
                for chunk in batch.values():
                    self.cache.advance(chunk.sequence, chunk.accepted())
            if self._speculator:
                self._speculator.step_ended()

    def _sample(self, batch: dict[Request, Chunk], logits: np.ndarray) -> None:
        """Each request takes a token. If its draft had that token, the next row's logits give it another."""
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
            tokens = self.runner.executor.sample(list(draws.values()))
            accepted = {}
            for request, token in zip(draws, tokens, strict=True):
                with request:
                    request.take(token)
                if was_drafted(request, batch[request]):
                    accepted[request] = unread[request][1:]
            unread = accepted

    def close(self) -> None:
        with self.lock:
            self.runner.executor.close()
