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
_OPEN = ("/", "/api/health", "/api/ready", "/docs", "/openapi.json")
_POLICY = "default-src 'self'; img-src 'self' data:; media-src 'self' blob:; "
_POLICY += "frame-ancestors 'none'; base-uri 'none'; form-action 'self'"
_DOCS_POLICY = f"{_POLICY}; script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline'"
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
}


def cookie_of(token: str) -> tuple[str, str]:
    """Return the name and the value of the cookie that stands for a token. Both are derived from it by HMAC.

    Browsers share cookies between ports, so servers with different tokens need different names.
    """
    name, value = (hmac.new(token.encode(), purpose, hashlib.sha256).hexdigest() for purpose in (b"name", b"value"))
    return f"flobject-{name[:4]}", value


def is_allowed(request: Request, token: str) -> bool:
    """Tell whether a request has the token, in its header or as the cookie. All do if there is no token."""
    if not token:
        return True
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), token.encode()):
        return True
    name, value = cookie_of(token)
    return hmac.compare_digest(request.cookies.get(name, "").encode(), value.encode())


class Guard:
    """Middleware that refuses foreign, unauthorised and oversized requests, and adds security headers to answers."""

    def __init__(self, app: ASGIApp, *, hosts: frozenset[str], token: str, max_bytes: int) -> None:
        """Guard an application. Without a token, a request's Host must be one of `hosts`, against DNS rebinding."""
        self._app = app
        self._hosts = hosts
        self._token = token
        self._max_bytes = max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer a request with its refusal, or pass it on while counting the bytes of its body."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        received = 0
        too_large = HTTPException(413, f"the upload is over the limit of {self._max_bytes:,} bytes")

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self._max_bytes:
                raise too_large
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                policy = _DOCS_POLICY if scope["path"] == "/docs" else _POLICY
                MutableHeaders(scope=message).update(_HEADERS | {"Content-Security-Policy": policy})
            await send(message)

        request = Request(scope)
        refusal = self._refusal(request)
        if refusal is None and int(request.headers.get("content-length", 0)) > self._max_bytes:
            refusal = too_large
        if refusal:
            response = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
            return await response(scope, receive, send_with_headers)
        return await self._app(scope, receive_within_limit, send_with_headers)

    def _refusal(self, request: Request) -> HTTPException | None:
        """Return the error for a request with the wrong host, origin or token, or None if it may pass."""
        host = request.headers.get("host", "")
        origin = request.headers.get("origin")
        path = request.scope["path"]
        if not self._token and _host_name(host) not in self._hosts:
            return HTTPException(
                403, "this server answers only as localhost; set FLOBJECT_TOKEN to give it other names"
            )
        is_api_call_from_other_site = request.headers.get("sec-fetch-site") in (
            "cross-site",
            "same-site",
        ) and path.startswith(("/api/", "/metrics"))
        if is_api_call_from_other_site or origin not in (None, f"http://{host}", f"https://{host}"):
            return HTTPException(403, "requests from other sites' pages are refused")
        needs_no_token = path in _OPEN or path.startswith(("/static/", "/static-offline-docs/"))
        if not (needs_no_token or is_allowed(request, self._token)):
            return HTTPException(
                401, "send the server's token as `Authorization: Bearer TOKEN`", {"WWW-Authenticate": "Bearer"}
            )
        return None


def _host_name(host: str) -> str | None:
    """Return a Host header without its port, or None if it is malformed."""
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None
