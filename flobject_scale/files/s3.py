"""Storage in S3, through s3fs."""

import asyncio
import base64
import hashlib
import io
import re
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import IO, Any, TypeVar

import s3fs
from botocore import exceptions as aws
from botocore.retries.standard import ThrottledRetryableChecker
from fsspec.asyn import sync

from flobject_scale.errors import MissingError, StorageError
from flobject_scale.files import clouds
from flobject_scale.files.bucket import JOINING_SECONDS, Bucket, bucket_and_prefix, object_info, parts_of
from flobject_scale.files.key_ranges import Page
from flobject_scale.files.overlap import SMALL_READS_AT_ONCE, overlapped
from flobject_scale.files.retries import Cause, RequestError, cause_of_status, failure_of, unanswered
from flobject_scale.files.storage import Info

Result = TypeVar("Result")
OnProgress = Callable[[], None]  # a request calls it whenever bytes have moved

_BAD_CREDENTIALS = ["InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken", "InvalidTokenId"]
_TRANSIENT = [
    "RequestTimeout",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "BadDigest",
    "XAmzContentSHA256Mismatch",
    *ThrottledRetryableChecker._THROTTLED_ERROR_CODES,
]
_CAUSES_BY_CODE = {
    "NoSuchBucket": Cause.NO_BUCKET,
    "InvalidObjectState": Cause.ARCHIVED,
    "AccessDenied": Cause.DENIED,
    "403": Cause.DENIED,  # the answer to a HEAD has no body, and so no other code
    **dict.fromkeys(_BAD_CREDENTIALS, Cause.BAD_KEYS),
    **dict.fromkeys(_TRANSIENT, Cause.TRANSIENT),
}
_UPLOAD_MARK = "flobject-upload"  # in an object's metadata: which multipart upload made it
_CHUNK = 2**20  # bytes of a download, after each of which it counts as moving
_MOST_DELETIONS = 1000  # in one request
_ASK_FIRST_BYTES = 8 * 2**20  # a smaller body is sent at once, without `Expect: 100-continue`
_LISTED_KEY = re.compile(r"<Key>([^<&]*)</Key>")
_LISTED_SIZE = re.compile(r"<Size>(\d+)</Size>")
_LISTED_ETAG = re.compile(r'<ETag>(?:"|&quot;|&#34;)?([^<&"]*)(?:"|&quot;|&#34;)?</ETag>')


class _Upload(io.BytesIO):
    """A request's body, which reports progress as it is read for sending."""

    def __init__(self, data: bytes, progress: OnProgress) -> None:
        super().__init__(data)
        self.size = len(data)
        self._progress = progress

    def read(self, size: int | None = -1) -> bytes:
        self._progress()
        return super().read(size)


class S3(Bucket[s3fs.S3FileSystem]):
    cloud = clouds.S3
    condition = "If-None-Match"
    _lacks_credentials = False  # whether the last request failed for want of credentials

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
                "max_pool_connections": SMALL_READS_AT_ONCE,
                "retries": {"total_max_attempts": 1},
                "read_timeout": None,  # it does not run during an upload, so `_attempt` watches for stalls
                # Other servers than AWS refuse the checksums that botocore adds. The signature covers the body.
                "request_checksum_calculation": "when_required",
                "response_checksum_validation": "when_required",
            },
        )
        client.retries = 1
        return client

    def _diagnose(self, error: Exception) -> RequestError:
        if response := _response(error):
            status = response["ResponseMetadata"]["HTTPStatusCode"]
            code = response["Error"].get("Code") or ""
            message = response["Error"].get("Message") or ""
            cause = _CAUSES_BY_CODE.get(code) or cause_of_status(status)
            return RequestError(cause, "" if message == code else message, status, "" if code == str(status) else code)
        if isinstance(error, aws.NoCredentialsError | aws.CredentialRetrievalError):
            return RequestError(Cause.NO_KEYS, str(error))
        is_network = isinstance(error, aws.ConnectionError | aws.HTTPClientError | aws.IncompleteReadError)
        if isinstance(error, aws.BotoCoreError | ValueError) and not is_network:  # as for a bad profile or address
            return RequestError(Cause.MISCONFIGURED, str(error))
        return unanswered(error)

    def _stat(self, uri: str) -> Info:
        """Return an object's size and version. If HEAD is refused, a GET is made to learn the reason."""

        async def headers_of_get(_: OnProgress) -> Any:
            """Start a GET of the object, and return its response without reading the body."""
            response = await self._client._call_s3("get_object", **_address(uri))
            async with response["Body"]:
                return response

        try:
            head = self._call(uri, "head_object", **_address(uri))
        except StorageError as error:
            if failure_of(error).status not in (400, 403):
                raise
            head = self._with_retries(uri, headers_of_get)  # the reason is in a body, and a HEAD's answer has none
        return object_info(uri, head["ContentLength"], head["ETag"])

    def _page(self, folder: str, after: str, token: str | None, *, is_flat: bool, size: int | None) -> Page:
        bucket, prefix = bucket_and_prefix(folder)
        options: dict[str, Any] = {}
        if token:
            options["ContinuationToken"] = token
        elif after:
            options["StartAfter"] = _address(after)["Key"]
        if is_flat:
            options["Delimiter"] = "/"
        if size:
            options["MaxKeys"] = size
        page = self._call(folder, "list_objects_v2", Bucket=bucket, Prefix=prefix, **options)
        root = clouds.root_of(folder)
        files = [object_info(f"{root}/{item['Key']}", item["Size"], item["ETag"]) for item in page.get("Contents", ())]
        following = page["NextContinuationToken"] if page.get("IsTruncated") else None
        # For each new range MinIO walks the rest of the folder on its disks, which costs more than ranges save.
        return Page(files, following, can_split=not _is_from_minio(following or ""))

    def read(self, uri: str, start: int = 0, stop: int | None = None) -> bytes:
        """Download an object, or its bytes from `start` up to `stop`."""
        byte_range = {}
        if start or stop:
            last = "" if stop is None else stop - 1
            byte_range["Range"] = f"bytes={start}-{last}"

        async def fetch(progress: OnProgress) -> bytes:
            """Download the range once, and report progress after each chunk."""
            response = await self._client._call_s3("get_object", **_address(uri), **byte_range)
            data = io.BytesIO()
            async with response["Body"] as body:
                progress()
                async for chunk in body.iter_chunks(_CHUNK):
                    data.write(chunk)
                    progress()
            return data.getvalue()

        return self._with_retries(uri, fetch)

    def _put(self, uri: str, data: bytes, is_exclusive: bool) -> None:
        self._send(uri, data, "put_object", **_condition(is_exclusive))

    def _put_large(self, uri: str, file: IO[bytes], size: int, is_exclusive: bool) -> None:
        """Make a multipart upload, and abort it on any failure."""
        mark = secrets.token_hex(16)
        upload = self._call(uri, "create_multipart_upload", **_address(uri), Metadata={_UPLOAD_MARK: mark})["UploadId"]
        try:
            sent = []
            for number, part in enumerate(parts_of(file, size), 1):
                answer = self._send(uri, part, "upload_part", PartNumber=number, UploadId=upload)
                sent.append({"PartNumber": number, "ETag": answer["ETag"]})
            self._join_parts(uri, mark, UploadId=upload, MultipartUpload={"Parts": sent}, **_condition(is_exclusive))
        except BaseException:
            with suppress(StorageError):  # its parts would be billed for ever
                self._call(uri, "abort_multipart_upload", **_address(uri), UploadId=upload)
            raise

    def _delete(self, uri: str) -> None:
        self._call(uri, "delete_object", **_address(uri))

    def delete_many(self, uris: Iterable[str]) -> None:
        """Delete objects by the thousand. Those that this leaves are deleted singly, which also explains a refusal."""
        by_bucket = defaultdict(list)
        for uri in uris:
            by_bucket[clouds.root_of(uri)].append(uri)
        batches = [
            bucket_uris[start : start + _MOST_DELETIONS]
            for bucket_uris in by_bucket.values()
            for start in range(0, len(bucket_uris), _MOST_DELETIONS)
        ]
        super().delete_many(uri for left in overlapped(self._delete_batch, batches) for uri in left)

    def _delete_batch(self, uris: list[str]) -> list[str]:
        """Delete objects of one bucket in one request, and return those that may be left."""
        if len(uris) == 1:
            return uris
        bucket = _address(uris[0])["Bucket"]
        request = {"Objects": [{"Key": _address(uri)["Key"]} for uri in uris], "Quiet": True}
        try:
            answer = self._call(uris[0], "delete_objects", Bucket=bucket, Delete=request)
        except StorageError as error:
            if failure_of(error).is_transient:
                raise
            return uris  # not every server has this call
        return uris if answer.get("Errors") else []

    def _send(self, uri: str, data: bytes, method: str, **options: Any) -> Any:
        """Send data with the method "put_object" or "upload_part". Returns the response."""
        # A bucket with Object Lock refuses a body without a checksum. This is the one that all servers know.
        checksum = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()

        def send(progress: OnProgress) -> Awaitable[Any]:
            """Make the request once, with a new body, since an earlier attempt has used up its own."""
            body = _Upload(data, progress)
            return self._client._call_s3(method, **_address(uri), Body=body, ContentMD5=checksum, **options)

        return self._with_retries(uri, send)

    def _join_parts(self, uri: str, mark: str, **arguments: Any) -> None:
        """Complete a multipart upload. `arguments` go to CompleteMultipartUpload.

        `mark` is the random token in this upload's metadata. If the object has it, an earlier attempt succeeded.
        """

        def complete(_: OnProgress) -> Awaitable[Any]:
            return self._client._call_s3("complete_multipart_upload", **_address(uri), **arguments)

        try:
            self._with_retries(uri, complete, JOINING_SECONDS)
        except MissingError:
            # The upload is also unknown if an earlier attempt completed it, and the answer was lost.
            with suppress(MissingError):
                if self._call(uri, "head_object", **_address(uri))["Metadata"].get(_UPLOAD_MARK) == mark:
                    return
            raise

    def _call(self, uri: str, method: str, **arguments: Any) -> Any:
        """Call one method of the S3 API, with retries. `uri` is for the error's message."""
        return self._with_retries(uri, lambda _: self._client._call_s3(method, **arguments))

    def _with_retries(
        self, uri: str, request: Callable[[OnProgress], Awaitable[Result]], least_stall_seconds: float = 0
    ) -> Result:
        """Make a request on the client's event loop, as `Retrier.call` does."""

        def attempt(stall_seconds: float) -> Result:
            return sync(self._client.loop, self._attempt, request, stall_seconds)

        return self._retrier.call(uri, attempt, least_stall_seconds)

    async def _attempt(self, request: Callable[[OnProgress], Awaitable[Result]], stall_seconds: float) -> Result:
        """Make a request once. It times out when no bytes have moved for `stall_seconds`."""
        session = await self._client.set_session(refresh=self._lacks_credentials)  # only a new one looks for any
        self._lacks_credentials = False
        session.meta.events.register("before-sign.s3", _send_small_body_at_once, unique_id="small-bodies")
        # The wider pattern runs first, and so ahead of the handler that parses the whole body to look for an error.
        session.meta.events.register("before-parse.*", _parse_objects, unique_id="listed-objects")
        loop = asyncio.get_running_loop()

        def progress() -> None:
            """Put the deadline off, since bytes have moved."""
            if not deadline.expired():
                deadline.reschedule(loop.time() + stall_seconds)

        try:
            async with asyncio.timeout(stall_seconds) as deadline:
                return await request(progress)
        except aws.NoCredentialsError:
            self._lacks_credentials = True
            raise


def _send_small_body_at_once(request: Any, **_: Any) -> None:
    """Take `Expect: 100-continue` off a small upload, where it costs a second round trip and can save little."""
    if isinstance(request.data, _Upload) and request.data.size < _ASK_FIRST_BYTES:
        del request.headers["Expect"]


def _parse_objects(
    operation_model: Any, response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: Any
) -> None:
    """Take a listing's objects out of its XML, with their keys, sizes and ETags, and leave botocore the rest.

    botocore takes many times as long over them, and so does a bare XML parser. Keys are URL-encoded, so the text is
    plain. A page that is laid out in any other way is left to botocore whole.
    """
    body = response_dict["body"]
    if operation_model.name != "ListObjectsV2" or b"<Contents>" not in body:
        return
    start = body.find(b"<Contents>")
    stop = body.rfind(b"</Contents>") + len(b"</Contents>")
    objects = body[start:stop].decode()
    count = objects.count("<Contents>")
    columns = [pattern.findall(objects) for pattern in (_LISTED_KEY, _LISTED_SIZE, _LISTED_ETAG)]
    is_one_run = objects.count("</Contents><Contents>") == count - 1
    if is_one_run and all(len(column) == count for column in columns):
        contents = [{"Key": key, "Size": int(size), "ETag": etag} for key, size, etag in zip(*columns, strict=True)]
        customized_response_dict["Contents"] = contents
        response_dict["body"] = body[:start] + body[stop:]


def _is_from_minio(token: str) -> bool:
    """Tell whether MinIO made a listing's token. Its `Server` header would not get past a reverse proxy."""
    try:
        return b"[minio_cache:" in base64.b64decode(token)
    except ValueError:
        return False


def _address(uri: str) -> dict[str, str]:
    """Return a URI's bucket and key, as arguments for the S3 API."""
    bucket, key = clouds.bucket_and_key(uri)
    return {"Bucket": bucket, "Key": key}


def _condition(is_exclusive: bool) -> dict[str, str]:
    """Return the arguments that keep a write from replacing an object, if it is exclusive."""
    return {"IfNoneMatch": "*"} if is_exclusive else {}


def _response(error: BaseException) -> dict[str, Any]:
    """Return the server's response from an error or from one of its causes, or {} if there was none."""
    if isinstance(error, aws.ClientError):
        return error.response
    return _response(error.__cause__) if error.__cause__ else {}
