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
from typing import IO, Any, TypeVar

import s3fs
from botocore import exceptions as aws
from botocore.retries.standard import ThrottledRetryableChecker
from fsspec.asyn import sync
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_random_exponential

from flobject_scale.errors import MissingError, StorageError, UnavailableError
from flobject_scale.files.globs import Glob
from flobject_scale.files.storage import S3_SCHEME, Info, Storage, is_hidden
from flobject_scale.settings import Access

Result = TypeVar("Result")
Progress = Callable[[], None]  # a request calls it whenever bytes have moved

_BAD_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken", "InvalidTokenId"}
_NO_KEYS = aws.NoCredentialsError | aws.CredentialRetrievalError
_PASSING = {"RequestTimeout", "ConditionalRequestConflict", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"}
_THROTTLED = ThrottledRetryableChecker._THROTTLED_ERROR_CODES
_FIRST_CONTACT_SECONDS = 3  # a server that never answered is more likely mistyped than busy
_PROBES = 4  # two would do, but a writer that probes at the same moment may delete the file in between
_PART_BYTES = 64 * 2**20  # anything larger goes in parts, as one request takes 5 GiB at most
_MAX_PARTS = 10_000
_JOINING_SECONDS = 900  # that a server may take over joining the parts, with nothing to show for it
_UPLOAD_MARK = "flobject-upload"  # in an object's metadata: which multipart upload made it
_REASON_LENGTH = 300
_CHUNK = 2**20
_FEW = 8  # up to this many files of a folder are asked for one by one


class _AlreadyThereError(Exception):
    pass


class _Upload(io.BytesIO):
    """A request's body, which reports progress as it is read for sending."""

    def __init__(self, data: bytes, progress: Progress) -> None:
        super().__init__(data)
        self._progress = progress

    def read(self, size: int | None = -1) -> bytes:
        self._progress()
        return super().read(size)


class S3(Storage):
    def __init__(self, access: Access) -> None:
        self._access, self._reached, self._keyless = access, False, False
        # A client does not survive a fork. A child keeps its parent's unused, as closing it would harm the parent.
        self._clients: dict[int, s3fs.S3FileSystem] = {}  # by process id

    @property
    def _fs(self) -> s3fs.S3FileSystem:
        process = os.getpid()
        return self._clients.get(process) or self._clients.setdefault(process, self._new_client())

    def _new_client(self) -> s3fs.S3FileSystem:
        access = self._access
        client = s3fs.S3FileSystem(
            profile=access.profile,
            endpoint_url=access.endpoint_url,
            anon=access.anonymous,
            requester_pays=access.requester_pays,
            use_listings_cache=False,
            skip_instance_cache=True,
            config_kwargs={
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
        if not _address(uri)["Key"]:
            raise MissingError(f"{uri} is a bucket, not a file")

        async def headers_of_get(_: Progress) -> Any:
            response = await self._fs._call_s3("get_object", **_address(uri))
            async with response["Body"]:
                return response

        try:
            head = self._call(uri, "head_object", **_address(uri))
        except StorageError as error:
            if _answer(error)[0] not in (400, 403):
                raise
            head = self._with_retries(uri, headers_of_get)  # the reason is in a body, and a HEAD's answer has none
        return _info(uri, head["ContentLength"], head["ETag"])

    def find(self, uris: Iterable[str]) -> dict[str, Info]:
        found: dict[str, Info] = {}
        for folder, wanted in _by_folder(uris).items():
            if len(wanted) > _FEW:
                try:
                    found |= {info.uri: info for info in self._list(folder, Delimiter="/") if info.uri in wanted}
                    continue
                except UnavailableError:
                    pass  # the keys may read, and not list
            found |= super().find(wanted)
        return found

    def absent(self, uris: Iterable[str]) -> set[str]:
        absent: set[str] = set()
        for folder, wanted in _by_folder(uris).items():
            with suppress(UnavailableError):  # keys that may not list are told the same of any file, there or not
                if len(wanted) > _FEW:
                    absent |= wanted - {info.uri for info in self._list(folder, Delimiter="/")}
                else:
                    next(self._list(folder, MaxKeys=2), None)  # only a listing tells that the bucket is missing
                    absent |= super().absent(wanted)
        return absent

    def is_folder(self, uri: str) -> bool:
        return not _address(uri)["Key"] or next(self._list(uri, MaxKeys=2), None) is not None

    def glob(self, folder: str, pattern: str, *, hidden: bool = False) -> Iterator[Info]:
        glob = Glob(pattern)
        for info in self._list(folder):
            below = info.uri[len(folder) + 1 :]
            if (hidden or not any(map(is_hidden, below.split("/")))) and glob.matches(below):
                yield info

    def read(self, uri: str, start: int = 0, stop: int | None = None) -> bytes:
        part = {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop else {}

        async def fetch(progress: Progress) -> bytes:
            response, data = await self._fs._call_s3("get_object", **_address(uri), **part), io.BytesIO()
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
        with tempfile.NamedTemporaryFile() as file:
            yield file.name
            self._upload(uri, file, os.path.getsize(file.name))

    def create(self, uri: str, data: bytes) -> bool:
        # Our own first attempt may have arrived, and its answer been lost.
        return self._put_if_absent(uri, data) or self.read(uri) == data

    def check_exclusive(self, scratch: str) -> None:
        try:
            exclusive = not all(self._put_if_absent(scratch, b"probe") for _ in range(_PROBES))
        except StorageError as error:
            if _answer(error)[0] != 501:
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

    def _list(self, folder: str, **options: Any) -> Iterator[Info]:
        bucket, key = _address(folder).values()
        while True:
            page = self._call(folder, "list_objects_v2", Bucket=bucket, Prefix=key and f"{key}/", **options)
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):
                    yield _info(f"{S3_SCHEME}{bucket}/{item['Key']}", item["Size"], item["ETag"])
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def _upload(self, uri: str, file: IO[bytes], size: int, **condition: str) -> None:
        with _writing(uri):
            if size <= _PART_BYTES:
                self._put(uri, file.read(), **condition)
            else:
                part_bytes = max(_PART_BYTES, math.ceil(size / _MAX_PARTS))
                self._put_parts(uri, iter(partial(file.read, part_bytes), b""), **condition)

    def _put(self, uri: str, data: bytes, method: str = "put_object", **options: Any) -> Any:
        # A bucket with Object Lock refuses a body without a checksum. This is the one that all servers know.
        checksum = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()

        def send(progress: Progress) -> Awaitable[Any]:
            body = _Upload(data, progress)
            return self._fs._call_s3(method, **_address(uri), Body=body, ContentMD5=checksum, **options)

        return self._with_retries(uri, send)

    def _put_parts(self, uri: str, parts: Iterable[bytes], **condition: str) -> None:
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
        def complete(_: Progress) -> Awaitable[Any]:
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
        try:
            self._upload(uri, io.BytesIO(data), len(data), IfNoneMatch="*")
        except _AlreadyThereError:
            return False
        return True

    def _call(self, uri: str, method: str, **arguments: Any) -> Any:
        return self._with_retries(uri, lambda _: self._fs._call_s3(method, **arguments))

    def _with_retries(
        self, uri: str, request: Callable[[Progress], Awaitable[Result]], least_patience: float = 0
    ) -> Result:
        """Make a request, and repeat it for `retry_seconds` from its first failure."""
        failed_at: list[float] = []
        patience = max(self._access.stall_seconds, least_patience)

        def attempt() -> Result:
            nonlocal patience
            try:
                return sync(self._fs.loop, self._attempt, request, patience)
            except TimeoutError as error:
                patience *= 2  # the buffers of a tunnel can hide a slow upload's progress
                raise TimeoutError("the request stalled") from error

        def is_spent(_: RetryCallState) -> bool:
            failed_at.append(time.monotonic())
            seconds = self._access.retry_seconds
            return failed_at[-1] - failed_at[0] >= (seconds if self._reached else min(seconds, _FIRST_CONTACT_SECONDS))

        retrying = Retrying(
            retry=retry_if_exception(_may_pass), stop=is_spent, wait=wait_random_exponential(0.1, 5), reraise=True
        )
        try:
            return retrying(attempt)
        except Exception as error:
            raise _explained(error, uri) from error

    async def _attempt(self, request: Callable[[Progress], Awaitable[Result]], patience: float) -> Result:
        """Make a request once. It times out when no bytes have moved for `patience` seconds."""
        await self._fs.set_session(refresh=self._keyless)  # a client looks for keys only as it is made
        self._keyless = False

        def progress() -> None:
            if not deadline.expired():
                deadline.reschedule(self._fs.loop.time() + patience)

        try:
            async with asyncio.timeout(patience) as deadline:
                result = await request(progress)
        except Exception as error:
            self._keyless = isinstance(error, aws.NoCredentialsError)
            self._reached |= deadline.expired() or bool(_answer(error)[0])
            raise
        self._reached = True
        return result


@contextmanager
def _writing(uri: str) -> Iterator[None]:
    try:
        yield
    except MissingError as error:
        raise StorageError(f"S3 failed to write {uri} ({_reason(error)}); run the command again") from error
    except UnavailableError as error:
        advice = "a store needs read and write access"
        raise StorageError(f"these keys may not write {uri} ({_reason(error)}); {advice}") from error


def _address(uri: str) -> dict[str, str]:
    bucket, _, key = uri.removeprefix(S3_SCHEME).partition("/")
    return {"Bucket": bucket, "Key": key}


def _info(uri: str, size: int, etag: str) -> Info:
    return Info(uri, size, f"{size}-" + etag.strip('"'))


def _answer(error: BaseException) -> tuple[int, str]:
    """Return the HTTP status and error code that S3 gave, or status 0 if it gave none."""
    response = _response(error)
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), response.get("Error", {}).get("Code") or ""


def _response(error: BaseException) -> dict[str, Any]:
    if isinstance(error, aws.ClientError):
        return error.response
    return _response(error.__cause__) if error.__cause__ else {}


def _reason(error: BaseException) -> str:
    """Return the server's own status, code and message on one line, or the client's message if it had no answer."""
    status, code = _answer(error)
    if not status:
        return " ".join(str(error).split()) or type(error).__name__
    message = " ".join((_response(error)["Error"].get("Message") or "").split())
    heading = f"{status} {code}" if code and code != str(status) else str(status)
    return (f"{heading}: {message}" if message and message != code else heading)[:_REASON_LENGTH]


def _is_misconfigured(error: BaseException) -> bool:
    network = aws.ConnectionError | aws.HTTPClientError | aws.IncompleteReadError
    return isinstance(error, aws.BotoCoreError | ValueError) and not isinstance(error, network)


def _may_pass(error: BaseException) -> bool:
    status, code = _answer(error)
    if not status:
        return isinstance(error, _NO_KEYS) or (isinstance(error, Exception) and not _is_misconfigured(error))
    return (status >= 500 and status != 501) or status in (408, 429) or code in _PASSING or code in _THROTTLED


def _by_folder(uris: Iterable[str]) -> dict[str, set[str]]:
    by_folder = defaultdict(set)
    for uri in uris:
        by_folder[uri.rpartition("/")[0]].add(uri)
    return by_folder


def _explained(error: Exception, uri: str) -> Exception:
    status, code = _answer(error)
    detail = _reason(error)
    if code == "NoSuchBucket":
        return StorageError(f"there is no bucket {_address(uri)['Bucket']}; check its name and the S3 endpoint")
    if code in _BAD_KEYS or isinstance(error, _NO_KEYS):
        return StorageError(
            f"S3 has no valid keys for {uri} ({detail}); "
            "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the profile"
        )
    if status == 412:
        return _AlreadyThereError()
    if status == 404:
        return MissingError(f"{uri} does not exist")
    if code == "InvalidObjectState":
        return UnavailableError(f"{uri} is archived ({detail}); restore it")
    if status == 416:
        return UnavailableError(f"{uri} changed while it was read")
    if status == 403 and code in ("403", "AccessDenied"):
        return UnavailableError(f"access to {uri} is denied ({detail}); check the keys and their permissions")
    if _is_misconfigured(error):
        return StorageError(f"cannot use S3 for {uri}: {detail}; check the address and the AWS settings")
    if 300 <= status < 500 and not _may_pass(error):
        return StorageError(f"S3 refused a request for {uri} ({detail})")
    return StorageError(f"S3 failed on {uri}: {detail}; check the endpoint and the network, then run the command again")
