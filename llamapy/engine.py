"""The generation loop: schedule a batch, run the forward pass, sample."""

import threading
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass, field

import numpy as np

from .backends.cpu.backend import CpuBackend
from .errors import Error
from .graph import Graph
from .kv_cache import Entry
from .model import Config, RunState, TransformerWeights, forward
from .sampler import Sampler, Workspace
from .tokenizer import TextStream

BATCH_CAPACITY = 256  # tokens in a step: enough to keep the matmuls busy, and Ctrl-C waits for one step only
MOST_RUNNING = 32  # sequences at a time, which bounds the KV cache; further requests wait


@dataclass(eq=False)
class Request:
    """One sequence being continued."""

    tokens: list[int]  # the prompt, then what has been generated
    length_limit: int  # for those two together
    sampler: Sampler
    stop_ids: frozenset[int]
    text: TextStream
    pieces: deque[str] = field(default_factory=deque)  # text that the caller has yet to take
    computed: int = 0  # positions whose keys and values are in the cache
    finish_reason: str | None = None
    error: Error | None = None

    def choose(self, logits: np.ndarray, workspace: Workspace) -> None:
        """Sample the next token, and see whether it ends the text."""
        try:
            token = self.sampler.sample(logits, workspace)
        except Error as error:  # for this request's caller, who may not be the one running the step
            self.error, self.finish_reason = error, "error"
            return
        if token in self.stop_ids:
            self.finish("stop")
            return
        self.tokens.append(token)
        self.pieces.append(self.text.add(token))
        if self.text.stopped:
            self.finish("stop")
        elif len(self.tokens) >= self.length_limit:
            self.finish("length")

    def finish(self, reason: str) -> None:
        self.pieces.append(self.text.flush())
        self.finish_reason = reason

    def cancel(self) -> None:
        """Only a mark, which the next step acts on: the garbage collector may call this during a step."""
        self.finish_reason = self.finish_reason or "cancelled"


class Engine:
    """Any thread that needs a request's next piece runs a step, and that step serves all requests."""

    def __init__(self, config: Config, weights: TransformerWeights, token_count: int, threads: int) -> None:
        self.state = RunState.create(config, weights.layers[0].wq.format.name, BATCH_CAPACITY)
        graph = Graph()
        logits = forward(graph, config, weights, self.state)
        self._backend = CpuBackend(graph, logits, self.state.batch, self.state.kv_cache, threads)
        self._token_count = token_count  # the classifier's rows past this are padding, and never sampled
        self._workspace = Workspace(token_count)
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._lock = threading.Lock()  # held while the state is in use
        self._stepper: int | None = None  # the thread that is running a step
        self._step_ended = threading.Condition()

    def submit(self, request: Request) -> None:
        if len(request.tokens) >= request.length_limit:
            request.finish("length")
        else:
            self._waiting.append(request)

    def next_piece(self, request: Request) -> str:
        """More of a submitted request's text, or nothing when it is all out."""
        while not request.finish_reason or request.pieces:
            if not request.pieces:
                self._step_or_wait()
            elif piece := request.pieces.popleft():
                return piece
        if request.error:
            raise request.error
        return ""

    def step(self) -> None:
        with self._lock:
            entries, scheduled = self._schedule()
            if not entries:
                return
            logits = iter(self._forward(entries))
            for request, last in scheduled:
                if last.wants_logits:
                    request.choose(next(logits)[: self._token_count], self._workspace)
                request.computed = last.position + 1

    def logit_rows(self, tokens: list[int], first: int = 0) -> Generator[np.ndarray, None, None]:
        """(vocab_size,) for each token from `first` on: what follows it. Finish or close the generator."""
        sequence = object()
        entries = [Entry(token, p, id(sequence), p >= first) for p, token in enumerate(tokens)]
        try:
            for start in range(0, len(entries), BATCH_CAPACITY):
                with self._lock:
                    rows = self._forward(entries[start : start + BATCH_CAPACITY]).copy()
                yield from rows
        finally:
            with self._lock:
                self.state.kv_cache.release(id(sequence))

    def close(self) -> None:
        with self._lock:
            self._backend.close()

    def _step_or_wait(self) -> None:
        """Another thread's step may bring our piece. In the queue for the lock, we could starve beside it."""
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

    def _schedule(self) -> tuple[list[Entry], list[tuple[Request, Entry]]]:
        """Fill a batch with tokens that are not yet computed. Also gives each request's last entry."""
        for request in [request for request in self._running if request.finish_reason]:
            self.state.kv_cache.release(id(request))
            self._running.remove(request)
        while self._waiting and len(self._running) < MOST_RUNNING:
            if not (request := self._waiting.popleft()).finish_reason:
                self._running.append(request)

        entries: list[Entry] = []
        scheduled = []
        for request in self._running:  # oldest first, so a long prompt cannot crowd out a running decode
            tokens = request.tokens
            if positions := range(request.computed, len(tokens))[: BATCH_CAPACITY - len(entries)]:
                entries += [Entry(tokens[p], p, id(request), p == len(tokens) - 1) for p in positions]
                scheduled.append((request, entries[-1]))
        return entries, scheduled

    def _forward(self, entries: list[Entry]) -> np.ndarray:
        """(entries that want logits, vocab_size), valid until the next call."""
        for entry in entries:
            self.state.kv_cache.reserve(entry.sequence, entry.position + 1)
        self.state.batch.entries = entries
        return self._backend.run()
