"""Storage in S3, through s3fs. Calls name bucket and key themselves, so that no key is ever read as a pattern."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import s3fs
from botocore import exceptions as aws
from fsspec.asyn import sync
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_random_exponential

from flobject_scale.errors import MissingError, StorageError, UnavailableError
from flobject_scale.settings import Access
from flobject_scale.store.globs import Glob
from flobject_scale.store.storage import S3_SCHEME, Info, Storage, is_hidden

Result = TypeVar("Result")

_BAD_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken", "InvalidTokenId"}
_PASSING = {"RequestTimeout", "SlowDown", "ConditionalRequestConflict", "IncompleteBody", "XAmzContentSHA256Mismatch"}
_FIRST_CONTACT_SECONDS = 3  # a server that never answered is more likely mistyped than busy
_FEW = 8  # up to this many files of a folder are asked for one by one


class _AlreadyThereError(Exception):
    pass


class S3(Storage):
    def __init__(self, access: Access) -> None:
        self._access, self._reached = access, False
        self._fs = s3fs.S3FileSystem(
            profile=access.profile,
            endpoint_url=access.endpoint_url,
            anon=access.anonymous,
            use_listings_cache=False,
            skip_instance_cache=True,
            config_kwargs={"retries": {"total_max_attempts": 1}, "read_timeout": 60},
        )
        self._fs.retries = 1  # all retrying happens in `_patiently`

    def stat(self, uri: str) -> Info:
        if not _address(uri)["Key"]:
            raise MissingError(f"{uri} is a bucket, not a file")
        head = self._call(uri, "head_object", **_address(uri))
        return _info(uri, head["ContentLength"], head["ETag"])

    def find(self, uris: Iterable[str]) -> dict[str, Info]:
        by_folder: dict[str, set[str]] = defaultdict(set)
        for uri in uris:
            by_folder[uri.rpartition("/")[0]].add(uri)
        found: dict[str, Info] = {}
        for folder, wanted in by_folder.items():
            if len(wanted) > _FEW:
                try:
                    found |= {info.uri: info for info in self._list(folder, Delimiter="/") if info.uri in wanted}
                    continue
                except UnavailableError:
                    pass  # the keys may read, and not list
            found |= super().find(wanted)
        return found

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

        async def fetch() -> bytes:
            response = await self._fs._call_s3("get_object", **_address(uri), **part)
            async with response["Body"] as body:
                return await body.read()

        return self._patiently(uri, lambda: sync(self._fs.loop, fetch))

    def write(self, uri: str, data: bytes) -> None:
        self._change(uri, "put_object", Body=data)

    def create(self, uri: str, data: bytes) -> bool:
        try:
            self._change(uri, "put_object", Body=data, IfNoneMatch="*")
        except _AlreadyThereError:
            return self.read(uri) == data  # our own first attempt may have arrived, and its answer been lost
        return True

    def delete(self, uri: str) -> None:
        self._change(uri, "delete_object")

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

    def _change(self, uri: str, method: str, **arguments: Any) -> None:
        try:
            self._call(uri, method, **_address(uri), **arguments)
        except UnavailableError:
            raise StorageError(f"these keys may not write {uri}; a store needs read and write access") from None

    def _call(self, uri: str, method: str, **arguments: Any) -> Any:
        return self._patiently(uri, lambda: self._fs.call_s3(method, **arguments))

    def _patiently(self, uri: str, request: Callable[[], Result]) -> Result:
        seconds = self._access.retry_seconds
        retrying = Retrying(
            retry=retry_if_exception(_may_pass),
            stop=stop_after_delay(seconds if self._reached else min(seconds, _FIRST_CONTACT_SECONDS)),
            wait=wait_random_exponential(0.1, 5),
            reraise=True,
        )
        try:
            return retrying(request)
        except Exception as error:
            raise _explained(error, uri) from error
        finally:
            self._reached = True


def _address(uri: str) -> dict[str, str]:
    bucket, _, key = uri.removeprefix(S3_SCHEME).partition("/")
    return {"Bucket": bucket, "Key": key}


def _info(uri: str, size: int, etag: str) -> Info:
    return Info(uri, size, f"{size}-" + etag.strip('"'))


def _answer(error: BaseException) -> tuple[int, str]:
    """The HTTP status and error code that S3 gave, or status 0 if it gave none."""
    cause = error.__cause__ if isinstance(error.__cause__, aws.ClientError) else error
    if not isinstance(cause, aws.ClientError):
        return 0, ""
    return cause.response["ResponseMetadata"]["HTTPStatusCode"], cause.response["Error"].get("Code", "")


def _is_misconfigured(error: BaseException) -> bool:
    network = aws.ConnectionError | aws.HTTPClientError | aws.IncompleteReadError
    return isinstance(error, aws.BotoCoreError | ValueError) and not isinstance(error, network)


def _may_pass(error: BaseException) -> bool:
    status, code = _answer(error)
    if not status:
        return isinstance(error, Exception) and not _is_misconfigured(error)
    return status >= 500 or status in (408, 429) or code in _PASSING


def _explained(error: Exception, uri: str) -> Exception:
    status, code = _answer(error)
    detail = " ".join(str(error).split()) or type(error).__name__
    if code == "NoSuchBucket":
        return StorageError(f"there is no bucket {_address(uri)['Bucket']}; check its name and the S3 endpoint")
    if code in _BAD_KEYS or isinstance(error, aws.NoCredentialsError):
        return StorageError(
            f"S3 has no valid keys for {uri} ({code or detail}); "
            "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the profile"
        )
    if status == 412:
        return _AlreadyThereError()
    if status == 404:
        return MissingError(f"{uri} does not exist")
    if code == "InvalidObjectState":
        return UnavailableError(f"{uri} is archived; restore it")
    if status == 416:
        return UnavailableError(f"{uri} changed while it was read")
    if status == 403 and code in ("403", "AccessDenied"):
        return UnavailableError(f"access to {uri} is denied; check the keys and their permissions")
    if _is_misconfigured(error):
        return StorageError(f"cannot use S3 for {uri}: {detail}; check the address and the AWS settings")
    return StorageError(f"S3 failed on {uri}: {detail}; check the endpoint and the network, then run the command again")
