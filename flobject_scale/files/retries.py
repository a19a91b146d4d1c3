"""Why a request to a bucket fails, which failures are retried, and what the user is told of the others."""

import re
import time
from collections.abc import Callable
from enum import Enum, auto
from http import HTTPStatus
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, wait_random_exponential

from flobject_scale.errors import MissingError, StorageError, UnavailableError
from flobject_scale.files.clouds import Cloud, bucket_and_key
from flobject_scale.settings import Access

Result = TypeVar("Result")

_FIRST_CONTACT_SECONDS = 3  # a server that never answered is more likely mistyped than busy
_REASON_LENGTH = 300
_SECRET_PARAMETER = re.compile(r"\b(sig|upload_id)=[^&\s]+")  # a client's message may quote a signed URL


class Cause(Enum):
    """What a failed request means, in terms that all clouds share."""

    TRANSIENT = auto()  # a network or server error, or throttling
    STALLED = auto()
    NO_KEYS = auto()  # none were found, though they may yet appear
    BAD_KEYS = auto()
    MISCONFIGURED = auto()  # the client itself refused the request
    NO_BUCKET = auto()
    REFUSED = auto()
    EXISTS = auto()
    MISSING = auto()
    DENIED = auto()
    ARCHIVED = auto()
    CHANGED = auto()


_CAUSES_BY_STATUS: dict[int, Cause] = {
    HTTPStatus.UNAUTHORIZED: Cause.BAD_KEYS,
    HTTPStatus.NOT_FOUND: Cause.MISSING,
    HTTPStatus.REQUEST_TIMEOUT: Cause.TRANSIENT,
    HTTPStatus.PRECONDITION_FAILED: Cause.EXISTS,
    HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE: Cause.CHANGED,
    HTTPStatus.TOO_MANY_REQUESTS: Cause.TRANSIENT,
    HTTPStatus.NOT_IMPLEMENTED: Cause.REFUSED,
}


class RequestError(Exception):
    """One failed request. Its text is one line, with the server's own status, code and message if it answered."""

    def __init__(self, cause: Cause, message: str, status: int = 0, code: str = "") -> None:
        answer = f"{status} {code}".strip() if status else ""
        reason = ": ".join(filter(None, [answer, " ".join(message.split())]))
        super().__init__(_SECRET_PARAMETER.sub(r"\1=...", reason)[:_REASON_LENGTH])
        self.cause = cause
        self.status = status

    def __reduce__(self) -> tuple[type, tuple[Cause, str]]:
        return RequestError, (self.cause, str(self))

    @property
    def is_transient(self) -> bool:
        """Whether a retry may help."""
        return self.cause in (Cause.TRANSIENT, Cause.STALLED, Cause.NO_KEYS)


class AlreadyThereError(StorageError):
    """A conditional write found that the object exists."""


class Retrier:
    """Makes the requests to one cloud. `diagnose` reads an exception of that cloud's library."""

    def __init__(self, cloud: Cloud, access: Access, diagnose: Callable[[Exception], RequestError]) -> None:
        self._cloud = cloud
        self._access = access
        self._diagnose = diagnose
        self._has_answered = False  # whether the server has ever been reached

    def call(self, uri: str, request: Callable[[float], Result], least_stall_seconds: float = 0) -> Result:
        """Make a request, and retry transient failures for `retry_seconds`. Any other is raised as one of our errors.

        `request(seconds)` is one attempt, which must give up once no bytes have moved for that long. The time is
        `stall_seconds`, or `least_stall_seconds` if that is longer. `uri` is for the error's message.
        """
        failed_at: list[float] = []
        stall_seconds = max(self._access.stall_seconds, least_stall_seconds)

        def attempt() -> Result:
            """Make the request once. After a stall, the next attempt may wait twice as long."""
            nonlocal stall_seconds
            try:
                result = request(stall_seconds)
            except Exception as error:
                failure = self._diagnose(error)
                if failure.cause is Cause.STALLED:
                    stall_seconds *= 2  # the buffers of a tunnel can hide a slow upload's progress
                self._has_answered |= failure.cause is Cause.STALLED or bool(failure.status)
                raise failure from None  # the library's own message may hold a key
            self._has_answered = True
            return result

        def is_out_of_time(_: RetryCallState) -> bool:
            """Note a failure, and tell whether the time for retries has run out."""
            failed_at.append(time.monotonic())
            seconds = self._access.retry_seconds
            if not self._has_answered:
                seconds = min(seconds, _FIRST_CONTACT_SECONDS)
            return failed_at[-1] - failed_at[0] >= seconds

        retrying = Retrying(
            retry=retry_if_exception(lambda error: isinstance(error, RequestError) and error.is_transient),
            stop=is_out_of_time,
            wait=wait_random_exponential(0.1, 5),
            reraise=True,
        )
        try:
            return retrying(attempt)
        except RequestError as failure:
            raise explained(failure, self._cloud, uri) from failure


def cause_of_status(status: int) -> Cause:
    """Return what an HTTP error means, where the server's own code says no more."""
    return _CAUSES_BY_STATUS.get(status, Cause.REFUSED if 300 <= status < 500 else Cause.TRANSIENT)


def unanswered(error: BaseException) -> RequestError:
    """Return the failure of a request that the network lost: a stall if a timeout led to it, and else transient."""
    link: BaseException | None = error
    while link:
        if isinstance(link, TimeoutError):
            return RequestError(Cause.STALLED, "the request stalled")
        link = link.__cause__ or link.__context__
    return RequestError(Cause.TRANSIENT, str(error) or type(error).__name__)


def failure_of(error: StorageError) -> RequestError:
    """Return the failed request behind an error that `Retrier.call` raised, or behind one that was made from that."""
    cause = error.__cause__
    if isinstance(cause, StorageError):
        return failure_of(cause)
    return cause if isinstance(cause, RequestError) else RequestError(Cause.REFUSED, str(error))


def explained(failure: RequestError, cloud: Cloud, uri: str) -> StorageError:
    """Translate a failed request into this package's error, with advice on what to check."""
    match failure.cause:
        case Cause.EXISTS:
            return AlreadyThereError(f"{cloud.name} refused a request for {uri} ({failure})")
        case Cause.MISSING:
            return MissingError(f"{uri} does not exist")
        case Cause.DENIED:
            return UnavailableError(f"access to {uri} is denied ({failure}); check the keys and their permissions")
        case Cause.ARCHIVED:
            return UnavailableError(f"{uri} is archived ({failure}); restore it")
        case Cause.CHANGED:
            return UnavailableError(f"{uri} changed while it was read")
        case Cause.NO_BUCKET:
            return StorageError(f"there is no bucket {bucket_and_key(uri)[0]}; check its name and {cloud.server}")
        case Cause.NO_KEYS | Cause.BAD_KEYS:
            return StorageError(f"{cloud.name} has no valid keys for {uri} ({failure}); check {cloud.keys}")
        case Cause.MISCONFIGURED:
            return StorageError(f"cannot use {cloud.name} for {uri}: {failure}; check the address and {cloud.server}")
        case Cause.REFUSED:
            return StorageError(f"{cloud.name} refused a request for {uri} ({failure})")
    advice = "check the endpoint and the network, then run the command again"
    return StorageError(f"{cloud.name} failed on {uri}: {failure}; {advice}")
