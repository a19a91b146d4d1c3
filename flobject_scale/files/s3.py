"""Storage in S3, through s3fs. Calls name bucket and key themselves, so that no key is ever read as a pattern."""

import asyncio
import base64
import hashlib
import io
import math
import os
import secrets
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import IO, Any, TypeVar

import s3fs
from botocore import exceptions as aws
from botocore.retries.standard import ThrottledRetryableChecker
from fsspec.asyn import sync
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_random_exponential

from flobject_scale.errors import MissingError, StorageError, UnavailableError
from flobject_scale.files.globs import Glob
from flobject_scale.files.overlap import REQUESTS_AT_ONCE, overlapped
from flobject_scale.files.storage import S3_SCHEME, Info, Storage, is_hidden
from flobject_scale.settings import Access

Result = TypeVar("Result")
OnProgress = Callable[[], None]  # a request calls it whenever bytes have moved

_BAD_CREDENTIALS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken", "InvalidTokenId"}
_NO_CREDENTIALS = aws.NoCredentialsError | aws.CredentialRetrievalError
_TRANSIENT = {
    "RequestTimeout",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "BadDigest",
    "XAmzContentSHA256Mismatch",
}
_THROTTLED = ThrottledRetryableChecker._THROTTLED_ERROR_CODES
_FIRST_CONTACT_SECONDS = 3  # a server that never answered is more likely mistyped than busy
_PROBES = 4  # two would do, but a writer that probes at the same moment may delete the file in between
_PART_BYTES = 64 * 2**20  # anything larger goes in parts, as one request takes 5 GiB at most
_MAX_PARTS = 10_000
_JOINING_SECONDS = 900  # that a server may take over joining the parts, with nothing to show for it
_UPLOAD_MARK = "flobject-upload"  # in an object's metadata: which multipart upload made it
_REASON_LENGTH = 300
_CHUNK = 2**20  # bytes of a download, after each of which it counts as moving
_MOST_SINGLE_REQUESTS = 8  # up to this many files of a folder are asked for one by one
_MOST_DELETIONS = 1000  # in one request
_ASK_FIRST_BYTES = 8 * 2**20  # a smaller body is sent at once, without `Expect: 100-continue`


class _AlreadyThereError(Exception):
    """A conditional write found that the object exists."""


class _Upload(io.BytesIO):
    """A request's body, which reports progress as it is read for sending."""

    def __init__(self, data: bytes, progress: OnProgress) -> None:
        super().__init__(data)
        self.size = len(data)
        self._progress = progress

    def read(self, size: int | None = -1) -> bytes:
        self._progress()
        return super().read(size)


class S3(Storage):
    def __init__(self, access: Access) -> None:
        self._access = access
        self._has_answered = False  # whether the server has ever been reached
        self._lacks_credentials = False  # whether the last request failed for want of credentials
        # A client does not survive a fork. A child keeps its parent's unused, as closing it would harm the parent.
        self._clients: dict[int, s3fs.S3FileSystem] = {}  # by process id

    @property
    def _fs(self) -> s3fs.S3FileSystem:
        """This process's client, which is made on first use."""
        process = os.getpid()
        return self._clients.get(process) or self._clients.setdefault(process, self._new_client())

    def _new_client(self) -> s3fs.S3FileSystem:
        """Make a client with no caching, retries or timeouts of its own."""
        access = self._access
        client = s3fs.S3FileSystem(
            profile=access.profile,
            endpoint_url=access.endpoint_url,
            anon=access.anonymous,
            requester_pays=access.requester_pays,
            use_listings_cache=False,
            skip_instance_cache=True,
            config_kwargs={
                "max_pool_connections": REQUESTS_AT_ONCE,
                "retries": {"total_max_attempts": 1},
                "read_timeout": None,  # it does not run during an upload, so `_attempt` watches for stalls
                # Other servers than AWS refuse the checksums that botocore adds. The signature covers the body.
                "request_checksum_calculation": "when_required",
                "response_checksum_validation": "when_required",
            },
        )
        client.retries = 1  # all retrying happens in `_with_retries`
        return client

    def stat(self, uri: str) -> Info:
        """Return an object's size and version. If HEAD is refused, a GET is made to learn the reason."""
        if not _address(uri)["Key"]:
            raise MissingError(f"{uri} is a bucket, not a file")

        async def headers_of_get(_: OnProgress) -> Any:
            """Start a GET of the object, and return its response without reading the body."""
            response = await self._fs._call_s3("get_object", **_address(uri))
            async with response["Body"]:
                return response

        try:
            head = self._call(uri, "head_object", **_address(uri))
        except StorageError as error:
            if _status_and_code(error)[0] not in (400, 403):
                raise
            head = self._with_retries(uri, headers_of_get)  # the reason is in a body, and a HEAD's answer has none
        return _info(uri, head["ContentLength"], head["ETag"])

    def find(self, uris: Iterable[str]) -> dict[str, Info]:
        """Return the `stat` of many objects, by URI. A folder that has many of them is listed instead."""
        files: dict[str, Info] = {}
        for folder, wanted in _by_folder(uris).items():
            if len(wanted) > _MOST_SINGLE_REQUESTS:
                try:
                    files |= {info.uri: info for info in self._list(folder, Delimiter="/") if info.uri in wanted}
                    continue
                except UnavailableError:
                    pass  # the credentials may allow reading but not listing
            files |= super().find(wanted)
        return files

    def absent(self, uris: Iterable[str]) -> set[str]:
        """Return the objects that are known not to exist.

        Without permission to list a folder, S3 answers alike for a missing object and a forbidden one. So none of the
        objects in such a folder is returned.
        """
        absent: set[str] = set()
        for folder, wanted in _by_folder(uris).items():
            with suppress(UnavailableError):
                if len(wanted) > _MOST_SINGLE_REQUESTS:
                    absent |= wanted - {info.uri for info in self._list(folder, Delimiter="/")}
                else:
                    next(self._list(folder, MaxKeys=2), None)  # raises if the bucket is missing, or may not be listed
                    absent |= super().absent(wanted)
        return absent

    def is_folder(self, uri: str) -> bool:
        """Tell whether a URI is a bucket, or a prefix that has any object below it."""
        return not _address(uri)["Key"] or next(self._list(uri, MaxKeys=2), None) is not None

    def glob(self, folder: str, pattern: str, *, hidden: bool = False) -> Iterator[Info]:
        """List all objects below a folder, and yield those that match the pattern."""
        glob = Glob(pattern)
        for info in self._list(folder):
            below = info.uri[len(folder) + 1 :]
            if (hidden or not any(map(is_hidden, below.split("/")))) and glob.matches(below):
                yield info

    def read(self, uri: str, start: int = 0, stop: int | None = None) -> bytes:
        """Download an object, or its bytes from `start` up to `stop`."""
        byte_range = {}
        if start or stop:
            last = "" if stop is None else stop - 1
            byte_range["Range"] = f"bytes={start}-{last}"

        async def fetch(progress: OnProgress) -> bytes:
            """Download the range once, and report progress after each chunk."""
            response = await self._fs._call_s3("get_object", **_address(uri), **byte_range)
            data = io.BytesIO()
            async with response["Body"] as body:
                progress()
                async for chunk in body.iter_chunks(_CHUNK):
                    data.write(chunk)
                    progress()
            return data.getvalue()

        return self._with_retries(uri, fetch)

    def write(self, uri: str, data: bytes) -> None:
        self._upload(uri, io.BytesIO(data), len(data))

    @contextmanager
    def writing(self, uri: str) -> Iterator[str]:
        """Yield the path of a temporary file to fill, and upload it once the block has succeeded."""
        with tempfile.NamedTemporaryFile() as file:
            yield file.name
            self._upload(uri, file, os.path.getsize(file.name))

    def create(self, uri: str, data: bytes) -> bool:
        """Write an object only if it does not exist. Returns whether it now has this data."""
        # Our own first attempt may have arrived, and its answer been lost.
        return self._put_if_absent(uri, data) or self.read(uri) == data

    def check_exclusive(self, scratch: str) -> None:
        """Raise if the server ignores conditional writes: then one object can be created again and again."""
        try:
            # A server that honours the condition refuses one of these writes, as the first has made the object.
            exclusive = not all(self._put_if_absent(scratch, b"probe") for _ in range(_PROBES))
        except StorageError as error:
            if _status_and_code(error)[0] != HTTPStatus.NOT_IMPLEMENTED:
                raise
            exclusive = False
        self.delete(scratch)
        if not exclusive:
            raise StorageError(
                f"the server of bucket {_address(scratch)['Bucket']} does not honour If-None-Match, so two writers "
                "could overwrite each other; keep the store on a disk, AWS or MinIO, and only sources here"
            )

    def delete(self, uri: str) -> None:
        with _writing(uri), suppress(MissingError):
            self._call(uri, "delete_object", **_address(uri))

    def delete_many(self, uris: Iterable[str]) -> None:
        """Delete objects by the thousand. Those that this leaves are deleted singly, which also explains a refusal."""
        by_bucket = defaultdict(list)
        for uri in uris:
            by_bucket[_address(uri)["Bucket"]].append(uri)
        batches = [
            bucket_uris[start : start + _MOST_DELETIONS]
            for bucket_uris in by_bucket.values()
            for start in range(0, len(bucket_uris), _MOST_DELETIONS)
        ]
        overlapped(self.delete, [uri for left in overlapped(self._delete_batch, batches) for uri in left])

    def _delete_batch(self, uris: list[str]) -> list[str]:
        """Delete objects of one bucket in one request, and return those that may be left."""
        if len(uris) == 1:
            return uris
        bucket = _address(uris[0])["Bucket"]
        request = {"Objects": [{"Key": _address(uri)["Key"]} for uri in uris], "Quiet": True}
        try:
            answer = self._call(uris[0], "delete_objects", Bucket=bucket, Delete=request)
        except StorageError as error:
            if error.__cause__ and _is_transient(error.__cause__):
                raise
            return uris  # not every server has this call
        return uris if answer.get("Errors") else []

    def _list(self, folder: str, **options: Any) -> Iterator[Info]:
        """Yield the objects below a folder, through all pages of the listing. `options` go to ListObjectsV2."""
        bucket, key = _address(folder).values()
        prefix = f"{key}/" if key else ""
        while True:
            page = self._call(folder, "list_objects_v2", Bucket=bucket, Prefix=prefix, **options)
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):
                    yield _info(f"{S3_SCHEME}{bucket}/{item['Key']}", item["Size"], item["ETag"])
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def _upload(self, uri: str, file: IO[bytes], size: int, **condition: str) -> None:
        """Upload a file in one request, or in parts if it is large. `condition` may be `IfNoneMatch`."""
        with _writing(uri):
            if size <= _PART_BYTES:
                self._put(uri, file.read(), **condition)
            else:
                part_bytes = max(_PART_BYTES, math.ceil(size / _MAX_PARTS))
                self._put_parts(uri, iter(partial(file.read, part_bytes), b""), **condition)

    def _put(self, uri: str, data: bytes, method: str = "put_object", **options: Any) -> Any:
        """Send data as a whole object or, with the method "upload_part", as one part. Returns the response."""
        # A bucket with Object Lock refuses a body without a checksum. This is the one that all servers know.
        checksum = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()

        def send(progress: OnProgress) -> Awaitable[Any]:
            """Make the request once, with a new body, since an earlier attempt has used up its own."""
            body = _Upload(data, progress)
            return self._fs._call_s3(method, **_address(uri), Body=body, ContentMD5=checksum, **options)

        return self._with_retries(uri, send)

    def _put_parts(self, uri: str, parts: Iterable[bytes], **condition: str) -> None:
        """Make a multipart upload, and abort it on any failure."""
        mark = secrets.token_hex(16)
        upload = self._call(uri, "create_multipart_upload", **_address(uri), Metadata={_UPLOAD_MARK: mark})["UploadId"]
        try:
            sent = []
            for number, part in enumerate(parts, 1):
                answer = self._put(uri, part, "upload_part", PartNumber=number, UploadId=upload)
                sent.append({"PartNumber": number, "ETag": answer["ETag"]})
            self._join_parts(uri, mark, UploadId=upload, MultipartUpload={"Parts": sent}, **condition)
        except BaseException:
            with suppress(StorageError):  # its parts would be billed for ever
                self._call(uri, "abort_multipart_upload", **_address(uri), UploadId=upload)
            raise

    def _join_parts(self, uri: str, mark: str, **arguments: Any) -> None:
        """Complete a multipart upload. `arguments` go to CompleteMultipartUpload.

        `mark` is the random token in this upload's metadata. If the object has it, an earlier attempt succeeded.
        """

        def complete(_: OnProgress) -> Awaitable[Any]:
            return self._fs._call_s3("complete_multipart_upload", **_address(uri), **arguments)

        try:
            self._with_retries(uri, complete, _JOINING_SECONDS)
        except MissingError:
            # The upload is also unknown if an earlier attempt completed it, and the answer was lost.
            with suppress(MissingError):
                if self._call(uri, "head_object", **_address(uri))["Metadata"].get(_UPLOAD_MARK) == mark:
                    return
            raise

    def _put_if_absent(self, uri: str, data: bytes) -> bool:
        """Write an object unless it exists. Returns whether it was written."""
        try:
            self._upload(uri, io.BytesIO(data), len(data), IfNoneMatch="*")
        except _AlreadyThereError:
            return False
        return True

    def _call(self, uri: str, method: str, **arguments: Any) -> Any:
        """Call one method of the S3 API, with retries. `uri` is for the error's message."""
        return self._with_retries(uri, lambda _: self._fs._call_s3(method, **arguments))

    def _with_retries(
        self, uri: str, request: Callable[[OnProgress], Awaitable[Result]], least_stall_seconds: float = 0
    ) -> Result:
        """Make a request, and retry transient failures for `retry_seconds`. Any other is raised as one of our errors.

        An attempt times out if no bytes move for `stall_seconds`, or for `least_stall_seconds` if that is longer.
        """
        failed_at: list[float] = []
        stall_seconds = max(self._access.stall_seconds, least_stall_seconds)

        def attempt() -> Result:
            """Make the request once. After a stall, the next attempt may wait twice as long."""
            nonlocal stall_seconds
            try:
                return sync(self._fs.loop, self._attempt, request, stall_seconds)
            except TimeoutError as error:
                stall_seconds *= 2  # the buffers of a tunnel can hide a slow upload's progress
                raise TimeoutError("the request stalled") from error

        def is_out_of_time(_: RetryCallState) -> bool:
            """Note a failure, and tell whether the time for retries has run out."""
            failed_at.append(time.monotonic())
            seconds = self._access.retry_seconds
            if not self._has_answered:  # the address is more likely mistyped than the server busy
                seconds = min(seconds, _FIRST_CONTACT_SECONDS)
            return failed_at[-1] - failed_at[0] >= seconds

        retrying = Retrying(
            retry=retry_if_exception(_is_transient),
            stop=is_out_of_time,
            wait=wait_random_exponential(0.1, 5),
            reraise=True,
        )
        try:
            return retrying(attempt)
        except Exception as error:
            raise _as_own_error(error, uri) from error

    async def _attempt(self, request: Callable[[OnProgress], Awaitable[Result]], stall_seconds: float) -> Result:
        """Make a request once. It times out when no bytes have moved for `stall_seconds`.

        It also notes whether the server has ever answered, and whether credentials were missing, for later retries.
        """
        client = await self._fs.set_session(refresh=self._lacks_credentials)  # only a new one looks for credentials
        client.meta.events.register("before-sign.s3", _send_small_body_at_once, unique_id="small-bodies")
        self._lacks_credentials = False

        def progress() -> None:
            """Put the deadline off, since bytes have moved."""
            if not deadline.expired():
                deadline.reschedule(self._fs.loop.time() + stall_seconds)

        try:
            async with asyncio.timeout(stall_seconds) as deadline:
                result = await request(progress)
        except Exception as error:
            self._lacks_credentials = isinstance(error, aws.NoCredentialsError)
            self._has_answered |= deadline.expired() or bool(_status_and_code(error)[0])
            raise
        self._has_answered = True
        return result


@contextmanager
def _writing(uri: str) -> Iterator[None]:
    """Turn an error about one object into a `StorageError`, since a failed write is the storage's fault."""
    try:
        yield
    except MissingError as error:
        raise StorageError(f"S3 failed to write {uri} ({_reason(error)}); run the command again") from error
    except UnavailableError as error:
        advice = "a store needs read and write access"
        raise StorageError(f"these keys may not write {uri} ({_reason(error)}); {advice}") from error


def _send_small_body_at_once(request: Any, **_: Any) -> None:
    """Take `Expect: 100-continue` off a small upload, where it costs a second round trip and can save little."""
    if isinstance(request.data, _Upload) and request.data.size < _ASK_FIRST_BYTES:
        del request.headers["Expect"]


def _address(uri: str) -> dict[str, str]:
    """Return a URI's bucket and key, as arguments for the S3 API."""
    bucket, _, key = uri.removeprefix(S3_SCHEME).partition("/")
    return {"Bucket": bucket, "Key": key}


def _info(uri: str, size: int, etag: str) -> Info:
    """Return an object's `Info`, whose version is its size and ETag."""
    return Info(uri, size, f"{size}-" + etag.strip('"'))


def _status_and_code(error: BaseException) -> tuple[int, str]:
    """Return the HTTP status and error code that S3 gave, or status 0 if it gave none."""
    response = _response(error)
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), response.get("Error", {}).get("Code") or ""


def _response(error: BaseException) -> dict[str, Any]:
    """Return the server's response from an error or from one of its causes, or {} if there was none."""
    if isinstance(error, aws.ClientError):
        return error.response
    return _response(error.__cause__) if error.__cause__ else {}


def _reason(error: BaseException) -> str:
    """Return the server's own status, code and message on one line, or the client's message if it had no answer."""
    status, code = _status_and_code(error)
    if not status:
        return " ".join(str(error).split()) or type(error).__name__
    reason = str(status)
    if code and code != str(status):
        reason += f" {code}"
    message = " ".join((_response(error)["Error"].get("Message") or "").split())
    if message and message != code:
        reason += f": {message}"
    return reason[:_REASON_LENGTH]


def _is_misconfigured(error: BaseException) -> bool:
    """Tell whether the client itself refused a request, as for a bad profile or address, and not the network."""
    network = aws.ConnectionError | aws.HTTPClientError | aws.IncompleteReadError
    return isinstance(error, aws.BotoCoreError | ValueError) and not isinstance(error, network)


def _is_transient(error: BaseException) -> bool:
    """Tell whether a retry may help: after a network or server error, throttling, or missing credentials."""
    status, code = _status_and_code(error)
    if not status:
        return isinstance(error, _NO_CREDENTIALS) or (isinstance(error, Exception) and not _is_misconfigured(error))
    is_server_error = status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED
    is_busy = status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    return is_server_error or is_busy or code in _TRANSIENT or code in _THROTTLED


def _by_folder(uris: Iterable[str]) -> dict[str, set[str]]:
    """Group URIs by the folder that they are directly in."""
    by_folder = defaultdict(set)
    for uri in uris:
        by_folder[uri.rpartition("/")[0]].add(uri)
    return by_folder


def _as_own_error(error: Exception, uri: str) -> Exception:
    """Translate a failed request into this package's error, with advice on what to check."""
    status, code = _status_and_code(error)
    detail = _reason(error)
    if code == "NoSuchBucket":
        return StorageError(f"there is no bucket {_address(uri)['Bucket']}; check its name and the S3 endpoint")
    if code in _BAD_CREDENTIALS or isinstance(error, _NO_CREDENTIALS):
        return StorageError(
            f"S3 has no valid keys for {uri} ({detail}); "
            "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the profile"
        )
    if status == HTTPStatus.PRECONDITION_FAILED:
        return _AlreadyThereError()
    if status == HTTPStatus.NOT_FOUND:
        return MissingError(f"{uri} does not exist")
    if code == "InvalidObjectState":
        return UnavailableError(f"{uri} is archived ({detail}); restore it")
    if status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
        return UnavailableError(f"{uri} changed while it was read")
    if status == HTTPStatus.FORBIDDEN and code in ("403", "AccessDenied"):
        return UnavailableError(f"access to {uri} is denied ({detail}); check the keys and their permissions")
    if _is_misconfigured(error):
        return StorageError(f"cannot use S3 for {uri}: {detail}; check the address and the AWS settings")
    if 300 <= status < 500 and not _is_transient(error):
        return StorageError(f"S3 refused a request for {uri} ({detail})")
    return StorageError(f"S3 failed on {uri}: {detail}; check the endpoint and the network, then run the command again")
