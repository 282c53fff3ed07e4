"""From a request to its last byte. However that ends, the engine is rid of the request."""

import asyncio
from concurrent.futures import Executor
from operator import itemgetter

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .answer import Answer, Json
from .pump import Job, Pump, Update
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
        job = self._pump.admit(self._answer.size, self._answer.streaming)
        listener = asyncio.create_task(self._await_disconnect(job, receive))
        try:
            await asyncio.get_running_loop().run_in_executor(self._workers, self._start, job)
            if job.streaming:
                await self._send_events(job, send)
            else:
                await self._send_whole(job, scope, receive, send)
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
                job.streams.append(stream)
        finally:
            self._pump.start(job)

    async def _send_whole(self, job: Job, scope: Scope, receive: Receive, send: Send) -> None:
        choices = []
        while not self._answer.finished:
            choices.append(self._answer.choice(await _next_update(job)))
        choices.sort(key=itemgetter("index"))
        await json_response(self._answer.envelope(choices, last=True))(scope, receive, send)

    async def _send_events(self, job: Job, send: Send) -> None:
        answer = self._answer
        events = b"".join(_event(answer.envelope([opening])) for opening in answer.openings())
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        try:
            while not answer.finished:
                events += _event(answer.envelope([answer.choice(await _next_update(job))]))
                if not answer.finished and (job.news.empty() or len(events) > 1 << 16):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                    events = b""
            events += _event(answer.envelope([], last=True)) if answer.wants_usage else b""
            events += b"data: [DONE]\n\n"
        except Exception as error:  # too late for a status
            events += _event(Refusal.of(error).body())
        await send({"type": "http.response.body", "body": events})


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
