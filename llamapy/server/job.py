"""One HTTP request's work, and the limits on the memory that replies take until they are read."""

import asyncio
import time
from collections.abc import Collection
from operator import attrgetter
from typing import Any, NamedTuple

from ..chat.scanner import Event
from ..engine.completion import Completion
from ..engine.stream import Stream
from ..sampling.logprobs import Logprob
from .refusals import Refusal

# Each alternative counts too. One takes about 100 bytes, which is far more than a token's text.
MAX_LOGPROBS = 1_000_000  # in a reply
MAX_HELD_LOGPROBS = 2_000_000  # in all replies that are running or unread


class Update(NamedTuple):
    """What is new in one choice."""

    choice: int
    events: list[Event]
    logprobs: list[Logprob]
    prompt_logprobs: list[Logprob]  # whole, from the first update on
    done: Completion | None


class Job:
    def __init__(self, size: int, streaming: bool, logprobs_per_token: int, client: Any) -> None:
        self.size, self.streaming, self.logprobs_per_token = size, streaming, logprobs_per_token
        self.client = client  # the address of its connection
        self.places = size  # in the queue, for unfinished choices
        self.arrived = time.perf_counter()
        self.stalled_since = 0.0  # when it began to wait for its client to read, or 0
        self.streams: list[Stream] = []
        self.news: asyncio.Queue[Update | Refusal] = asyncio.Queue()

    def logprobs(self) -> int:
        """How many it holds by now."""
        streams = self.streams if self.logprobs_per_token else ()
        tokens = sum(len(one.logprobs or ()) + len(one.prompt_logprobs or ()) for one in streams)
        return tokens * self.logprobs_per_token


def too_many_logprobs() -> Refusal:
    limit = f"a reply may have at most {MAX_LOGPROBS:,} log-probabilities, alternatives included"
    return Refusal(f"{limit}; ask for fewer choices, tokens or alternatives", "logprobs")


def next_to_drop(jobs: Collection[Job], max_unread: int) -> tuple[Job, Refusal] | None:
    """If the jobs hold too much. `max_unread` limits the choices that have ended and wait for a client."""
    held = {job: count for job in jobs if (count := job.logprobs())}
    for job, count in held.items():
        if count > MAX_LOGPROBS:
            return job, too_many_logprobs()
    stalled = sorted((job for job in jobs if job.stalled_since), key=attrgetter("stalled_since"))
    unread = [job for job in stalled if not job.places]
    if sum(job.size for job in unread) > max_unread:
        return unread[0], Refusal.client_left()
    if sum(held.values()) > MAX_HELD_LOGPROBS:
        job = next((job for job in stalled if job in held), None) or max(held, key=held.__getitem__)
        message = "the server holds too many log-probabilities; try again soon"
        return job, Refusal(message, status=429, code="rate_limit_exceeded")
    return None
