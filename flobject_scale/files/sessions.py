"""HTTP sessions for the clouds' libraries that are built on `requests`."""

import io
from typing import Any

from requests import PreparedRequest, Response, Session
from requests.adapters import HTTPAdapter

from flobject_scale.files.overlap import SMALL_READS_AT_ONCE


class _StreamingAdapter(HTTPAdapter):
    """Sends a body in small blocks. A socket's timeout then means a stall, and not a limit for the whole upload."""

    def send(self, request: PreparedRequest, *arguments: Any, **options: Any) -> Response:
        if isinstance(request.body, bytes):
            body = io.BytesIO(request.body)
            request = request.copy()
            request.body = body
        return super().send(request, *arguments, **options)


def for_many_requests(session: Session) -> Session:
    """Give a session enough connections for overlapped requests, and make its timeouts mean stalls. Returns it."""
    adapter = _StreamingAdapter(pool_maxsize=SMALL_READS_AT_ONCE)
    session.mount("http://", adapter)
    session.mount("https://", adapter)
    return session
