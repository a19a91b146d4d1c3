"""The application, and its server."""

import ipaddress
import socket
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

from flobject_scale import errors, logs
from flobject_scale.api.store import Store
from flobject_scale.cluster.pool import one_thread
from flobject_scale.web import answers, copies, corpus, downloads, playback, questions, searching
from flobject_scale.web.guard import Guard, cookie_of, is_allowed
from flobject_scale.web.lanes import CancelOnDisconnect
from flobject_scale.web.observing import Observer, ServerMetrics
from flobject_scale.web.service import Served, Service

_STATIC = Path(__file__).with_name("static")
_LOOPBACK = frozenset({"localhost", "127.0.0.1", "::1"})
_STATUSES = {
    errors.NotFoundError: 404,
    errors.UsageError: 400,
    errors.BadInputError: 422,
    errors.StorageError: 503,
    errors.DamagedStoreError: 503,
    errors.FlobjectError: 409,
}
_PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {"model": answers.Problem, "description": description}
    for status, description in {
        400: "The request is wrong.",
        401: "The token is missing or wrong.",
        404: "There is no such frame, source or upload.",
        409: "The store cannot answer this yet. The message names the command that enables it.",
        413: "The upload has too many bytes or pixels.",
        422: "A parameter is out of range, or the picture is unusable.",
        416: "The range is outside the video.",
        429: "The queue is full.",
        503: "The store cannot be read.",
    }.items()
}

_access = APIRouter(tags=["access"])


@_access.get("/health")
async def health(service: Served, request: Request) -> answers.Health:
    """Whether the server is up, whatever the state of its store. It needs no token."""
    return answers.Health(needs_token=not is_allowed(request, service.token))


@_access.get("/ready")
async def ready(service: Served, request: Request) -> answers.Ready:
    """Whether the server can read its store. It needs no token, but only a caller who has that is told why not."""
    store = await service.readiness.check()
    if store.problem:
        raise errors.StorageError(store.problem if is_allowed(request, service.token) else "the store cannot be read")
    return answers.Ready()


@_access.post("/session", status_code=204)
async def session(service: Served, request: Request, response: Response) -> None:
    """Trade the token for a cookie, which a browser also sends with pictures and video."""
    secure = request.headers.get("origin", "").startswith("https:")
    name, value = cookie_of(service.token)
    response.set_cookie(name, value, httponly=True, samesite="strict", secure=secure)


@_access.delete("/session", status_code=204)
async def sign_out(service: Served, response: Response) -> None:
    """Have the browser forget that cookie."""
    name, _ = cookie_of(service.token)
    response.delete_cookie(name, httponly=True, samesite="strict")


def create_app(store: Store, *, token: str = "", host: str = "127.0.0.1") -> FastAPI:
    """Return the page and the API for a store. Without a `token`, it answers only as `host` or as localhost."""
    app = FastAPIOffline(
        title="Flobject Scale",
        version=metadata.version("flobject-scale"),
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
    )
    service = Service(store, token)
    app.state.service = service
    dependencies = [Depends(_no_unknown_parameters)]
    if token:
        dependencies.append(Depends(HTTPBearer(auto_error=False)))  # for the OpenAPI page; the guard does the checking
    routers = (
        searching.router,
        questions.routes("POST", questions.uploaded),
        questions.routes("GET", questions.stored),
        copies.router,
        corpus.router,
        playback.router,
        downloads.router,
        _access,
    )
    for router in routers:
        app.include_router(router, prefix="/api", responses=_PROBLEMS, dependencies=dependencies)
    app.mount("/static", StaticFiles(directory=_STATIC))
    app.add_api_route("/", lambda: FileResponse(_STATIC / "index.html"), include_in_schema=False)
    metrics = ServerMetrics(service)
    app.add_api_route("/metrics", metrics.page, include_in_schema=False)
    app.add_exception_handler(errors.FlobjectError, _error_response)
    app.add_exception_handler(RequestValidationError, _error_response)
    app.add_middleware(Guard, hosts=_LOOPBACK | {host}, token=token, max_bytes=service.limits.upload_mb * 10**6)
    app.add_middleware(CancelOnDisconnect)
    app.add_middleware(Observer, metrics=metrics)
    return app


def serve(store: Store, host: str, port: int, token: str, announce: Callable[[str], None]) -> None:
    """Serve a store until interrupted. `announce` gets the address once the server is warm."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        raise errors.UsageError(f"--host {host!r} is no address of this machine; 0.0.0.0 means all of them") from None
    if not token.isascii():
        raise errors.UsageError("FLOBJECT_TOKEN must be ASCII, as it travels in a header")
    if not (token or ipaddress.ip_address(address[0]).is_loopback):
        raise errors.UsageError(f"other machines could reach {host}, so it needs a token; put one in FLOBJECT_TOKEN")
    store.reader.state()  # fail now if there is no store

    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise errors.FlobjectError(
            f"cannot listen on {host}:{port} ({error.strerror}); choose another --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a kept connection waits 40 ms for each answer
    with listener, one_thread():  # requests are the parallelism
        app = create_app(store, token=token, host=host)
        _warm_up(app.state.service.store)
        url_host = f"[{host}]" if ":" in host else host
        announce(f"http://{url_host}:{listener.getsockname()[1]}")
        config = uvicorn.Config(
            app,
            log_config=None if logs.is_json() else uvicorn.config.LOGGING_CONFIG,
            log_level="warning",
            server_header=False,
            ws="none",
            timeout_graceful_shutdown=3,
        )
        uvicorn.Server(config).run([listener])


def _warm_up(store: Store) -> None:
    """Ask one question of each kind, so that no request has to wait for models and kernels to load."""
    picture = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    for ask in (
        lambda: store.search(picture, 1, rerank=True, shortlist=1),
        lambda: store.search(text="a picture", k=1, min_score=1),  # nothing fits, so the search does not widen
        lambda: store.analyze(picture),
        lambda: store.detect(picture),
    ):
        with suppress(errors.FlobjectError):  # whoever asks for real is told why
            ask()


async def _no_unknown_parameters(request: Request) -> None:
    """Refuse unknown query parameters, or a mistyped filter would give unfiltered hits."""
    known = _query_names(request.scope["route"].dependant)
    for name in request.query_params:
        if name not in known:
            raise errors.UsageError(f"there is no parameter {name!r} here; /docs lists them")


def _query_names(dependant: Any) -> set[str]:
    """Return the query parameters that a route takes, with those of its dependencies."""
    names = {field.alias for field in dependant.query_params}
    for dependency in dependant.dependencies:
        names |= _query_names(dependency)
    return names


async def _error_response(request: Request, error: Exception) -> JSONResponse:
    """Turn an expected failure into its status and one line of `detail`."""
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return JSONResponse({"detail": f"{first['loc'][-1]}: {first['msg']}"}, 422)
    # `_STATUSES` lists subclasses before their base, so the first match is the most specific.
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    return JSONResponse({"detail": str(error)}, status)
