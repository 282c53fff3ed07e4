"""The thread that runs the engine's steps, and hands what they bring to the event loop.

It never waits for a client. What a slow one has not read piles up in its own job's queue, until
that memory is needed.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from threading import Thread
from typing import Any

from ..chat.scanner import joined
from ..engine.loop import Engine
from ..engine.stream import Stream
from ..errors import Error
from .job import Job, Update, next_to_drop
from .metrics import Metrics
from .refusals import Refusal

# Writing and reading an event takes the cores from the model, so tokens that come faster share one.
EVENT_INTERVAL = 0.05  # seconds


@dataclass(eq=False)
class _Choice:
    job: Job
    index: int
    stream: Stream
    begun: bool = False
    sent_text: bool = False
    sent_logprobs: int = 0

    def update(self) -> Update:
        events, logprobs = joined(self.stream.ready()), (self.stream.logprobs or [])[self.sent_logprobs :]
        self.sent_logprobs += len(logprobs)
        self.sent_text |= bool(events)
        return Update(self.index, events, logprobs, self.stream.prompt_logprobs or [], None)


class Pump:
    def __init__(self, engine: Engine, metrics: Metrics, capacity: int) -> None:
        self._engine, self._metrics, self._capacity = engine, metrics, capacity
        self._loop, self._jobs = asyncio.get_running_loop(), set[Job]()
        self.hang_up: Callable[[Any], None] = lambda client: None  # set by whoever has the connections
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()  # None ends the thread
        self._thread = Thread(target=self._run, name="llamapy pump", daemon=True)
        self._thread.start()

    # On the event loop

    def admit(self, job: Job) -> None:
        """The caller must `release` the job."""
        size = job.size
        if size > self._capacity:
            raise Refusal(f"the request has {size} choices, but the queue holds {self._capacity}", "n")
        if size + sum(other.places for other in self._jobs) > self._capacity:
            message = f"the queue is full ({self._capacity} choices); try again soon"
            raise Refusal(message, status=429, code="rate_limit_exceeded")
        self._jobs.add(job)

    def start(self, job: Job) -> None:
        """From any thread. Also if not all streams could be made: it takes a step to let go of the rest."""
        self._inbox.put(job)

    def release(self, job: Job) -> None:
        job.places = 0
        self._jobs.discard(job)
        for stream in job.streams:
            stream.close()

    def fail(self, job: Job, refusal: Refusal) -> None:
        job.news.put_nowait(refusal)
        self.release(job)

    def fail_all(self, refusal: Refusal) -> None:
        for job in list(self._jobs):
            self.fail(job, refusal)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _deliver(self, news: list[tuple[Job, Update | Refusal]]) -> None:
        while dropped := next_to_drop(self._jobs, self._capacity):
            self.fail(*dropped)
            if dropped[0].stalled_since:  # it could not be told, and its connection holds the reply
                self.hang_up(dropped[0].client)
        for job, item in news:
            if isinstance(item, Refusal):
                self.fail(job, item)
            elif job.places:
                job.news.put_nowait(item)
                job.places -= item.done is not None

    # On its own thread

    def _run(self) -> None:
        choices: list[_Choice] = []
        next_event = 0.0
        while True:
            while not (self._inbox.empty() and (choices or self._engine.scheduler.requests)):
                if (job := self._inbox.get()) is None:
                    return
                choices += [_Choice(job, *numbered) for numbered in enumerate(job.streams)]
                del job  # or an idle server would hold on to its last reply
            try:
                self._engine.step_or_wait()
                if due := (now := time.perf_counter()) >= next_event:
                    next_event = now + EVENT_INTERVAL
                choices = self._collect(choices, due, now)
            except Exception as error:  # such as running out of memory. The next requests may fare better
                self._loop.call_soon_threadsafe(self.fail_all, Refusal.of(error))
                while choices:
                    choices.pop().stream.close()

    def _collect(self, choices: list[_Choice], due: bool, now: float) -> list[_Choice]:
        """Send on what is new, and return the choices that go on."""
        news: list[tuple[Job, Update | Refusal]] = []
        going = []
        for choice in choices:
            job, stream = choice.job, choice.stream
            if not choice.begun and stream.tokens:
                choice.begun = True
                self._metrics.first_token_seconds.observe(now - job.arrived)
            if stream.finish_reason:
                update = choice.update()
                try:
                    done = stream.result()
                except Error as error:
                    news.append((job, Refusal.of(error)))
                    continue
                self._metrics.count(done, choice.begun)
                if done.finish_reason != "cancelled":
                    news.append((job, update._replace(done=done)))
                continue
            going.append(choice)
            if job.streaming and choice.begun and (due or not choice.sent_text):
                update = choice.update()
                if update.events or update.logprobs:
                    news.append((job, update))
        if news or (due and any(choice.job.logprobs_per_token for choice in going)):
            self._loop.call_soon_threadsafe(self._deliver, news)
        return going
