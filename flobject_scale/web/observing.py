"""The server's metrics and its access log. Both name a request by its route, never by its path or its query."""

import time
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

from fastapi import Response
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from flobject_scale import logs
from flobject_scale.web.service import Service

_METHODS = ("GET", "HEAD", "POST", "DELETE")
_POLLED = ("/api/health", "/api/ready", "/metrics")  # logged only when they fail
_CLIENT_HAS_GONE = 499  # as in nginx's log
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class ServerMetrics:
    """One server's metrics."""

    def __init__(self, service: Service) -> None:
        self._service = service
        disable_created_metrics()  # they would double the number of series
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        common: dict[str, Any] = {"namespace": "flobject_server", "registry": self._registry}
        gauge: Callable[..., Gauge] = partial(Gauge, **common)
        self.requests = Counter("requests", "Requests that have ended.", ["method", "route", "status"], **common)
        self.seconds = Histogram(
            "response_seconds", "The wait for an answer's first byte.", ["route"], buckets=_BUCKETS, **common
        )
        self._ready = gauge("ready", "1 while the store can be read.")
        self._frames = gauge("frames", "Frames in the store, when it was last read.")
        self._queued = gauge("queue_requests", "Requests that run or wait in a queue.", ["queue"])
        places = gauge("queue_places", "The most that a queue takes before it answers 429.", ["queue"])
        for name, lane in service.lanes.items():
            places.labels(name).set(lane.places)
        gauge("info", "The version that runs.", ["version"]).labels(metadata.version("flobject-scale")).set(1)

    async def page(self) -> Response:
        """Return the metrics in Prometheus's text format."""
        store = await self._service.readiness.check()
        self._ready.set(not store.problem)
        if not store.problem:
            self._frames.set(store.frames)
        for name, lane in self._service.lanes.items():
            self._queued.labels(name).set(lane.taken)
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class Observer:
    """Middleware that counts and times every request, and logs it if logs are JSON."""

    def __init__(self, app: ASGIApp, *, metrics: ServerMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a request on, and note its status and how long the answer took to start."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.monotonic()
        answered_at = None
        status = _CLIENT_HAS_GONE

        async def send_and_note(message: Message) -> None:
            nonlocal answered_at, status
            if message["type"] == "http.response.start":
                answered_at = time.monotonic()
                status = message["status"]
            await send(message)

        try:
            return await self._app(scope, receive, send_and_note)
        except Exception:
            status = 500
            raise
        finally:
            self._record(scope, status, (answered_at or time.monotonic()) - started)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        """Count and log a request. A client can make up methods and paths, and those are all "other"."""
        method = scope["method"] if scope["method"] in _METHODS else "other"
        route = _route_of(scope)
        self._metrics.requests.labels(method, route, status).inc()
        self._metrics.seconds.labels(route).observe(seconds)
        if logs.is_json() and (status >= 400 or route not in _POLLED):
            client, _port = scope.get("client") or ("", 0)
            fields: dict[str, Any] = {"method": method, "route": route, "status": status, "seconds": round(seconds, 4)}
            logs.write(f"{method} {route} {status}", **fields, client=client)


def _route_of(scope: Scope) -> str:
    """Return the pattern of the route that took a request, such as /api/frames/{frame_id}, or "other"."""
    if "route" not in scope:
        return "other"
    pattern = scope["route"].path
    # FastAPI leaves out the prefix under which a router was included.
    return f"/api{pattern.removeprefix('/api')}" if scope["path"].startswith("/api/") else pattern
