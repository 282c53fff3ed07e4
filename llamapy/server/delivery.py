"""From a request to its last byte. However that ends, the engine is rid of the request."""

import asyncio
import time
from concurrent.futures import Executor

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .answer import Answer, Json
from .job import Job, Update
from .pump import Pump
from .refusals import Refusal

EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would collect the events
]


class Delivery(Response):
    def __init__(self, answer: Answer, pump: Pump, workers: Executor) -> None:
        super().__init__()
        self._answer, self._pump, self._workers = answer, pump, workers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._answer
        job = Job(answer.size, answer.streaming, answer.logprobs_per_token, scope["client"])
        self._pump.admit(job)
        listener = asyncio.create_task(self._await_disconnect(job, receive))
        try:
            await asyncio.get_running_loop().run_in_executor(self._workers, self._start, job)
            if job.streaming:
                await self._send_events(job, send)
            else:
                await self._send_whole(job, send)
        finally:
            listener.cancel()
            self._pump.release(job)

    async def _await_disconnect(self, job: Job, receive: Receive) -> None:
        await receive()  # the body has been read, so nothing else can come
        self._pump.fail(job, Refusal.client_left())

    def _start(self, job: Job) -> None:
        try:
            streams = self._answer.streams()
            while job.places and (stream := next(streams, None)):
                stream.postpone(len(job.streams))
                job.streams.append(stream)
        finally:
            self._pump.start(job)

    async def _send_whole(self, job: Job, send: Send) -> None:
        answer, choices = self._answer, [b""] * job.size
        while not answer.finished:  # each becomes JSON at once, which takes far less memory than objects
            update = await _next_update(job)
            choices[update.choice] = to_json(answer.choice(update))
        body = to_json(answer.envelope([], last=True))
        body = body.replace(b'"choices":[]', b'"choices":[%b]' % b",".join(choices))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _send_body(job, send, body, last=True)

    async def _send_events(self, job: Job, send: Send) -> None:
        answer = self._answer
        events = b"".join(_event(answer.envelope([opening])) for opening in answer.openings())
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        try:
            while not answer.finished:
                events += _event(answer.envelope([answer.choice(await _next_update(job))]))
                if not answer.finished and (job.news.empty() or len(events) > 1 << 16):
                    await _send_body(job, send, events)
                    events = b""
            events += _event(answer.envelope([], last=True)) if answer.wants_usage else b""
            events += b"data: [DONE]\n\n"
        except Exception as error:  # too late for a status
            events += _event(Refusal.of(error).body())
        await _send_body(job, send, events, last=True)


async def _send_body(job: Job, send: Send, data: bytes, last: bool = False) -> None:
    """A send first waits until the earlier ones have been read. So an empty one at the end waits for all."""
    job.stalled_since = time.perf_counter()
    await send({"type": "http.response.body", "body": data, "more_body": True})
    if last:
        await send({"type": "http.response.body"})
    job.stalled_since = 0


async def _next_update(job: Job) -> Update:
    news = await job.news.get()
    if isinstance(news, Refusal):
        raise news
    return news


def json_response(content: Json) -> Response:
    return Response(to_json(content), media_type="application/json")


def _event(content: Json) -> bytes:
    # All in ASCII: some clients end a line at any of Unicode's line breaks.
    return b"data: " + to_json(content, ensure_ascii=True) + b"\n\n"
