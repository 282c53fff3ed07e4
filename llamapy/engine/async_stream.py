"""Generating under asyncio. A thread runs the engine's steps while any coroutine waits for one."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from weakref import WeakKeyDictionary

from ..chat.scanner import Event
from ..system.forking import reset_in_children
from .completion import Completion
from .loop import Engine
from .stream import Stream


class AsyncStream(AsyncIterator[str]):
    """A `Stream` for `async for`. Cancelling the task that waits for it closes it."""

    def __init__(self, start: Callable[[], Stream]) -> None:
        self._start = start
        self._stream: Stream | None = None

    async def __anext__(self) -> str:
        while event := await self._next_event():
            if event.kind == "text":
                return event.text
        raise StopAsyncIteration

    async def events(self) -> AsyncIterator[Event]:
        while event := await self._next_event():
            yield event

    async def result(self) -> Completion:
        return await completed(await self._started())

    async def aclose(self) -> None:
        (await self._started()).close()

    async def _started(self) -> Stream:
        if self._stream is None:  # tokenising and compiling a grammar would hold up the event loop
            self._stream = await asyncio.to_thread(self._start)
        return self._stream

    async def _next_event(self) -> Event | None:
        stream = await self._started()
        request = stream.request
        await _until(stream, lambda: bool(request.finish_reason or request.events))
        return next(stream.events(), None)


async def completed(stream: Stream) -> Completion:
    request = stream.request
    await _until(stream, lambda: bool(request.finish_reason))
    return stream.result()


async def _until(stream: Stream, condition: Callable[[], bool]) -> None:
    if condition():
        return
    driver = _drivers.get(stream.engine) or _drivers.setdefault(stream.engine, _Driver())
    try:
        await asyncio.wrap_future(driver.wait(stream.engine, condition))
    except BaseException:
        stream.close()
        raise


class _Driver:
    """One for an engine, so that a step costs one thread however many coroutines wait."""

    def __init__(self) -> None:
        self._reset()
        reset_in_children(self, _Driver._reset)

    def _reset(self) -> None:
        self._lock, self._running = threading.Lock(), False
        self._waiting: dict[Future[None], Callable[[], bool]] = {}

    def wait(self, engine: Engine, condition: Callable[[], bool]) -> Future[None]:
        with self._lock:
            self._waiting[future := Future[None]()] = condition
            if not self._running:
                threading.Thread(target=self._run, args=[engine], name="llamapy steps").start()
                self._running = True
        return future

    def _run(self, engine: Engine) -> None:
        """It runs one step more than was asked for. By then, whoever wants more is waiting again."""
        while True:
            failure = None
            try:
                engine.step_or_wait()
            except Exception as error:
                failure = error
            with self._lock:
                if not self._waiting:
                    self._running = False
                    return
                for future, condition in list(self._waiting.items()):
                    if failure or future.cancelled() or condition():
                        del self._waiting[future]
                        if future.set_running_or_notify_cancel():
                            future.set_exception(failure) if failure else future.set_result(None)


_drivers: WeakKeyDictionary[Engine, _Driver] = WeakKeyDictionary()
