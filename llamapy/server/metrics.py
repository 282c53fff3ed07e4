"""What `/metrics` reports. Reading it takes no lock, so it never waits for a step."""

import time
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..engine.loop import Engine
from ..engine.stream import Completion

SECONDS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="llamapy", registry=registry)
        histogram = partial(Histogram, namespace="llamapy", registry=registry, buckets=SECONDS)
        self.responses = counter("responses", "HTTP responses", ["route", "status"])
        self.response_seconds = histogram("response_seconds", "From a request to its last byte", ["route"])
        self.first_token_seconds = histogram("first_token_seconds", "From a request to a first token")
        self._choices = counter("choices", "Choices that have ended", ["reason"])
        self._prompt = counter("prompt_tokens", "Prompt tokens, once for each choice")
        self._cached = counter("cached_tokens", "Prompt tokens that needed no computing")
        self._generated = counter("generated_tokens", "Tokens of the choices that have ended")

        cache, pages, requests = engine.cache, engine.cache.groups[0], engine.scheduler.requests
        for name, meaning, read in [
            ("running_choices", "In the batch", lambda: len(cache.sequences)),
            ("waiting_choices", "Not yet in the batch", lambda: max(len(requests) - len(cache.sequences), 0)),
            ("kv_pages_used", "Pages of 32 tokens that choices hold", lambda: pages.limit - pages.available),
            ("kv_pages_limit", "Pages that the cache memory allows", lambda: pages.limit),
        ]:
            Gauge(name, meaning, namespace="llamapy", registry=registry).set_function(read)

    def count(self, done: Completion, begun: bool) -> None:
        self._choices.labels(done.finish_reason).inc()
        self._generated.inc(len(done.tokens))
        if begun or done.finish_reason != "cancelled":
            self._prompt.inc(done.prompt_tokens)
            self._cached.inc(done.cached_tokens)


class Counting:
    """Labels are routes and never paths, which a client could make up without end."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), 500

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.responses.labels(route, status).inc()
            self._metrics.response_seconds.labels(route).observe(time.perf_counter() - start)
