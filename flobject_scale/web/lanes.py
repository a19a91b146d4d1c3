"""Bounded queues of work, so that slow questions neither pile up nor hold up quick ones."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from threadpoolctl import threadpool_limits

Result = TypeVar("Result")


class Lane:
    """A thread pool with a bounded queue. Only the event loop enters it, so its count needs no lock."""

    def __init__(self, threads: int, waiting: int) -> None:
        self.places = threads + waiting
        self.taken = 0
        # OpenMP's limit is per thread, so each of these sets its own to one.
        self._threads = ThreadPoolExecutor(threads, initializer=threadpool_limits, initargs=(1, "openmp"))

    async def run(self, work: Callable[[], Result]) -> Result:
        """Run `work` on one of the threads, or refuse with status 429 if the queue is full."""
        if self.taken == self.places:
            raise HTTPException(429, "the server is busy; try again in a moment", {"Retry-After": "1"})
        self.taken += 1
        try:
            return await asyncio.wrap_future(self._threads.submit(work))
        finally:
            self.taken -= 1


class CancelOnDisconnect:
    """Cancels a request whose client has gone, which frees its place in a queue."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the application while watching the connection, and cancel it if the client goes first."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        messages = asyncio.Queue[Message](1)

        async def relay() -> None:
            """Pass the request's messages on to the application, and return when the client goes."""
            while (message := await receive())["type"] != "http.disconnect":
                await messages.put(message)

        answering = asyncio.ensure_future(self._app(scope, messages.get, send))
        relaying = asyncio.ensure_future(relay())
        try:
            await asyncio.wait((answering, relaying), return_when=asyncio.FIRST_COMPLETED)
            return answering.result() if answering.done() else None
        finally:
            answering.cancel()
            relaying.cancel()
