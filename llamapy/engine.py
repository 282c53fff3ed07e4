"""The generation loop: schedule a batch, guess ahead, run the forward pass, sample."""

import threading
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from .backends.cpu.abi import Draw
from .backends.cpu.backend import CpuBackend
from .batching import Batcher
from .formats.session import fingerprint
from .graph import Graph
from .guessers import Guesser
from .kv_cache import Batch, Chunk, KVCache
from .model import Config, RunState, TransformerWeights, forward
from .request import Request, Scoring
from .speculation import Speculator

BATCH_CAPACITY = 256  # tokens in a step: enough to keep the matmuls busy, and Ctrl-C waits for one step only


class Engine:
    """Any thread that needs more of a request runs a step, and that step serves all requests."""

    def __init__(
        self,
        config: Config,
        weights: TransformerWeights,
        cache: KVCache,
        threads: int,
        new_guesser: Callable[[], Guesser] | None = None,
    ) -> None:
        self.config, self._weights, self.cache, self._batch = config, weights, cache, Batch(BATCH_CAPACITY)
        graph = Graph()
        logits = forward(graph, config, weights, RunState(self._batch, cache))
        self.backend = CpuBackend(graph, logits, self._batch, cache, threads)
        self.batcher = Batcher(cache, BATCH_CAPACITY)
        self._speculator = new_guesser and Speculator(new_guesser, cache, BATCH_CAPACITY)
        self.lock = threading.Lock()  # held while the cache or the back end is in use
        self._stepper: int | None = None  # the thread that is running a step
        self._step_ended = threading.Condition()

    def submit(self, request: Request) -> None:
        if not request.finish_reason:
            self.batcher.requests.append(request)

    def step(self) -> None:
        cache = self.cache
        with self.lock:
            with cache:
                self.batcher.retire()
                batch = self.batcher.next_batch()
            if not batch:
                return
            if self._speculator:
                self._speculator.add_guesses(batch)
            self._hand_out(self.forward(list(batch.values())), batch)
            with cache:
                for chunk in batch.values():
                    cache.advance(chunk.sequence, chunk.confirmed())
            if self._speculator:
                self._speculator.step_ended()

    def _hand_out(self, logits: np.ndarray, batch: dict[Request, Chunk]) -> None:
        """Each request reads its rows and takes a token. If that was guessed, it goes on to the next row."""
        unread, row = {}, 0
        for request, chunk in batch.items():
            unread[request] = range(row, row := row + len(chunk.wanted))
        while unread:
            draws: dict[Request, Draw] = {}
            for request, rows in unread.items():
                if rows and not request.finish_reason:
                    with request:
                        if draw := request.read(logits, rows):
                            draws[request] = draw
            lucky = {}
            for request, token in zip(draws, self.backend.sample(list(draws.values())), strict=True):
                with request:
                    request.take(token)
                chunk = batch[request]
                if request.sequence is chunk.sequence and request.first_wanted < chunk.confirmed():
                    lucky[request] = unread[request][1:]
            unread = lucky

    def forward(self, chunks: list[Chunk]) -> np.ndarray:
        """(wanted slots, vocab_size), valid until the next call. The chunks' slots must be reserved."""
        self._batch.chunks = chunks
        return self.backend.run()

    def step_or_wait(self) -> None:
        """Another thread's step may bring what we need. Queueing for the lock, we could starve."""
        with self._step_ended:
            if self._stepper not in (None, threading.get_ident()):
                self._step_ended.wait()
                return
            self._stepper = threading.get_ident()
        try:
            self.step()
        finally:
            with self._step_ended:
                self._stepper = None
                self._step_ended.notify_all()

    def score(self, tokens: list[int], count: int, reusable: bool = False) -> np.ndarray:
        """(count, vocab_size): what follows each of the last `count` tokens."""
        logits = np.empty((count, self.config.vocab_size), np.float32)
        request = Scoring(tokens, logits, reusable)
        try:
            self.submit(request)
            while not request.finish_reason:
                self.step_or_wait()
        finally:
            request.cancel()
        if request.error:
            raise request.error
        return logits

    def logit_rows(self, tokens: list[int], first: int) -> Iterator[np.ndarray]:
        """The same for each token from `first` on, in little memory. Each part is the next one's prefix."""
        for start in range(first, len(tokens), BATCH_CAPACITY):
            stop = min(start + BATCH_CAPACITY, len(tokens))
            yield from self.score(tokens[:stop], stop - start, reusable=stop < len(tokens))

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.config, self._weights)

    def close(self) -> None:
        with self.lock:
            self.backend.close()
