"""What every request passes first: where it comes from, its token, and its size."""

import hashlib
import hmac
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# These and the pages' files hold nothing of the store, and the token is asked for there.
_OPEN = ("/", "/api/health", "/docs", "/openapi.json")
_POLICY = "default-src 'self'; img-src 'self' data:; media-src 'self' blob:; "
_POLICY += "frame-ancestors 'none'; base-uri 'none'; form-action 'self'"
_DOCS_POLICY = f"{_POLICY}; script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline'"
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
}


def cookie_of(token: str) -> tuple[str, str]:
    """Return a token's cookie as name and value. Each has its own name, as browsers share cookies between ports."""
    name, value = (hmac.new(token.encode(), part, hashlib.sha256).hexdigest() for part in (b"name", b"value"))
    return f"flobject-{name[:4]}", value


def is_allowed(request: Request, token: str) -> bool:
    (scheme, _, given), (name, value) = request.headers.get("authorization", "").partition(" "), cookie_of(token)
    by_header = scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), token.encode())
    return not token or by_header or hmac.compare_digest(request.cookies.get(name, "").encode(), value.encode())


class Guard:
    def __init__(self, app: ASGIApp, *, hosts: frozenset[str], token: str, max_bytes: int) -> None:
        """Without a token, only requests to one of `hosts` pass, so that no site can point its own name at us."""
        self._app, self._hosts, self._token, self._max_bytes = app, hosts, token, max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        received, too_large = 0, HTTPException(413, f"the upload is over the limit of {self._max_bytes:,} bytes")

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self._max_bytes:
                raise too_large
            return message

        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                policy = _DOCS_POLICY if scope["path"] == "/docs" else _POLICY
                MutableHeaders(scope=message).update(_HEADERS | {"Content-Security-Policy": policy})
            await send(message)

        request = Request(scope)
        is_too_large = int(request.headers.get("content-length", 0)) > self._max_bytes
        if refusal := self._refusal(request) or (too_large if is_too_large else None):
            return await JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)(
                scope, receive, marked
            )
        return await self._app(scope, counted, marked)

    def _refusal(self, request: Request) -> HTTPException | None:
        host, origin, path = request.headers.get("host", ""), request.headers.get("origin"), request.scope["path"]
        if not self._token and _name(host) not in self._hosts:
            return HTTPException(
                403, "this server answers only as localhost; set FLOBJECT_TOKEN to give it other names"
            )
        is_foreign = request.headers.get("sec-fetch-site") in ("cross-site", "same-site") and path.startswith("/api/")
        if is_foreign or origin not in (None, f"http://{host}", f"https://{host}"):
            return HTTPException(403, "requests from other sites' pages are refused")
        if not (
            path in _OPEN or path.startswith(("/static/", "/static-offline-docs/")) or is_allowed(request, self._token)
        ):
            return HTTPException(
                401, "send the server's token as `Authorization: Bearer TOKEN`", {"WWW-Authenticate": "Bearer"}
            )
        return None


def _name(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None
