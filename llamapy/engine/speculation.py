"""Speculative decoding: a step reads all the weights anyway, so let it compute a draft of the next tokens.

A draft token is accepted if the sampler, with the coin that it would have used anyway, draws that very
token. The logits after it are then already there. Logits do not depend on the batch, so the text is exactly
that of plain decoding, and drafts decide only how many steps it takes.
"""

import time
from collections import deque

from ..kv_cache import Chunk, KVCache
from .drafting.draft import Draft
from .drafting.drafter import Drafter
from .request import Request

MAX_DRAFT_TOKENS = 15  # for a sequence, in one step
EXTRA_TOKEN = 0.06  # what one more token typically adds to the time of a one-token step


class Speculator:
    def __init__(self, drafter: Drafter, cache: KVCache, capacity: int) -> None:
        self._drafter, self._cache, self._capacity = drafter, cache, capacity
        self._costs: dict[int, DraftCost] = {}  # by the number of sequences in a step
        self._timed: tuple[DraftCost, int, float] | None = None  # (cost, draft tokens, start) of this step

    def add_drafts(self, batch: dict[Request, Chunk]) -> None:
        """Lengthen each chunk by a draft, as far as the batch has room and the cache has pages."""
        cache, began, self._timed = self._cache, time.perf_counter(), None
        self._drafter.keep_only(cache.sequences)  # the others are finished, or preempted
        if any(chunk.stop - chunk.start > 1 for chunk in batch.values()):
            return  # a prompt keeps the cores busy as it is
        cost = self._costs.get(len(batch)) or self._costs.setdefault(len(batch), DraftCost(len(batch)))

        longest = min(MAX_DRAFT_TOKENS, self._capacity // len(batch) - 1)
        drafts = [
            Draft(request, limit, request.forced_tokens()[:limit])
            for request, chunk in batch.items()
            if chunk.wanted and (limit := min(longest, request.max_draft_tokens())) > 0
        ]
        self._drafter.grow(drafts, cost.min_chance)
        drafted = 0
        for draft in drafts:
            sequence, start, stop, _, _ = batch[draft.request]
            if draft.tokens:
                with cache:
                    end = cache.reserve(sequence, stop + len(draft.tokens))
                fitting = tuple(draft.tokens[: end - stop])
                batch[draft.request] = Chunk(sequence, start, end, range(start, end), fitting)
                drafted += end - stop
        self._timed = cost, drafted, began

    def step_ended(self) -> None:
        if self._timed:
            cost, drafted, began = self._timed
            cost.add(drafted, time.perf_counter() - began)


def was_drafted(request: Request, chunk: Chunk) -> bool:
    """Whether the step has already computed what follows the token that the request has just taken."""
    return request.sequence is chunk.sequence and request.first_wanted < chunk.accepted()


class DraftCost:
    """The time that one draft token adds to a step, as a share of the time for a token of plain decoding.
    It is measured, because it runs from 0.05 where memory is the limit to nearly 1 in a large batch."""

    def __init__(self, sequences: int) -> None:
        self._sequences, self._last = sequences, (0, 0.0)
        expected = EXTRA_TOKEN * sequences / (1 + EXTRA_TOKEN * (sequences - 1))
        self._recent = deque([expected] * 5, maxlen=61)
        self._update()

    def add(self, drafted: int, seconds: float) -> None:
        """Compare a step with the one before, since a machine's speed drifts."""
        (fewer, shorter), (more, longer) = sorted([self._last, (drafted, seconds)])
        self._last = drafted, seconds
        if fewer < more and shorter and longer:
            each = (longer - shorter) / (more - fewer)
            self._recent.append(each * self._sequences / max(shorter - fewer * each, 1e-9))
            self._update()

    def _update(self) -> None:
        cost = max(sorted(self._recent)[len(self._recent) // 2], EXTRA_TOKEN * 2 / 3)  # the median
        # A token's chance must beat its cost by a margin. Near-certain ones always run, so measuring goes on.
        self.min_chance = min(3 * cost / (2 + cost), 0.9)
