"""Continuous batching: whose tokens go into the next step, and who gets the KV cache's pages.

The order of the queue decides both. The first request can take pages from any other, so it always makes
progress. Requests queue in the order of their arrival, but a caller who sends many at once lets other
callers' requests go in between.
"""

from operator import attrgetter

from ..errors import CacheFull
from ..kv_cache import PAGE, Chunk, KVCache, Sequence
from .request import Request

MAX_RUNNING = 32  # requests at a time; more would not make a step's matmuls faster


class Scheduler:
    """A request runs while its sequence holds pages. Otherwise it waits."""

    def __init__(self, cache: KVCache, capacity: int) -> None:
        self._cache, self._capacity = cache, capacity
        self.requests: list[Request] = []  # the queue, sorted by `round`. Any thread may append
        self._any_cancelled = self._unsorted = False

    def add(self, request: Request) -> None:
        """A new request joins the round after the one being served, so it cannot delay that one."""
        request.round = sum(first.round + 1 for first in self.requests[:1])
        overtakes = any(last.round > request.round for last in self.requests[-1:])
        self.requests.append(request)
        if overtakes:
            self._unsorted = True

    def postpone(self, request: Request, rounds: int) -> None:
        """A caller's n-th request waits n rounds, so that a later caller is not behind all of them."""
        if rounds:
            request.round += rounds
            self._unsorted = True

    def cancel(self, request: Request) -> None:
        """Any thread may call this, at any time."""
        if not request.finish_reason:
            request.cancel()
            self._any_cancelled = True

    def retire(self) -> None:
        """Remove the finished requests. Unless one was cancelled, they are all among the running ones."""
        anywhere, self._any_cancelled = self._any_cancelled, False
        while True:
            seen, kept = self.requests[: None if anywhere else MAX_RUNNING], []
            for request in seen:
                if request.abandoned:
                    self._cache.release(request.abandoned)
                    request.abandoned = None
                if request.finish_reason:
                    self._cache.release(request.sequence, request.reusable)
                else:
                    kept.append(request)
            if len(kept) == len(seen):
                return
            self.requests[: len(seen)] = kept

    def next_batch(self) -> dict[Request, Chunk]:
        if self._unsorted:
            self._sort()
        cache, requests = self._cache, self.requests[:MAX_RUNNING]
        batch: dict[Request, Chunk] = {}
        spare = self._capacity - len(requests)  # one token is kept for each, so prefill never stalls decode
        admitting = True
        for request in requests:
            sequence = request.sequence
            if not sequence.pages:
                if not (admitting and spare):
                    continue
                length, *pages = cache.match(sequence, request.first_wanted)
                if self._is_being_computed(sequence, length, batch):
                    continue
                if batch and not self._has_room(len(sequence.tokens), pages, len(batch)):
                    admitting = False  # or smaller requests could overtake this one for ever
                    continue
                cache.adopt(sequence, length, *pages)
                if request.cached_tokens is None:
                    request.cached_tokens = length

            if chunk := self._next_chunk(request, 1 + spare, requests):
                batch[request] = chunk
                spare -= chunk.stop - chunk.start - 1
            else:
                cache.release(sequence)
                admitting = False
                if not batch:
                    request.fail(CacheFull("the KV cache is full of sequences that `model.cache` holds"))
        return batch

    def _sort(self) -> None:
        """A running request that loses its place gives up its pages, and finds most of them again later."""
        self._unsorted, queue = False, self.requests[:]
        self.requests[: len(queue)] = queue = sorted(queue, key=attrgetter("round"))
        for request in queue[MAX_RUNNING:]:
            if request.sequence.pages:
                self._cache.release(request.sequence)

    def _next_chunk(self, request: Request, budget: int, requests: list[Request]) -> Chunk | None:
        """If not even one token fits, preempt later requests: they lose their pages, and recompute later."""
        while not (chunk := self._cache.next_chunk(request.sequence, budget, request.first_wanted)):
            later = [other for other in requests[requests.index(request) + 1 :] if other.sequence.pages]
            if not later:
                break
            self._cache.release(later[-1].sequence)
        return chunk

    def _has_room(self, length: int, matched: list[list[int]], running: int) -> bool:
        """For a whole prompt, and for one more page of each running request."""
        return all(
            group.pages_for_prompt(length, pages, self._capacity) + running <= group.available
            for group, pages in zip(self._cache.groups, matched, strict=True)
        )

    @staticmethod
    def _is_being_computed(sequence: Sequence, start: int, batch: dict[Request, Chunk]) -> bool:
        """Whether this step computes the prompt's next page for another request. Then it pays to wait."""
        tokens, stop = sequence.tokens, start + PAGE
        return stop < len(tokens) and any(
            chunk.start <= start < chunk.stop
            and chunk.sequence.salt == sequence.salt
            and chunk.sequence.tokens[:stop] == tokens[:stop]
            for chunk in batch.values()
        )
