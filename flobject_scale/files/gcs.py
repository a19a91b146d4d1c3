"""Storage in Google Cloud Storage, through Google's own client."""

import io
import json
import os
from contextlib import suppress
from http import HTTPStatus
from typing import IO, NamedTuple

import google.auth
from google.api_core.exceptions import GoogleAPICallError, RetryError
from google.auth import exceptions as auth
from google.auth.credentials import AnonymousCredentials, Credentials
from google.auth.transport.requests import AuthorizedSession
from google.cloud.storage import Blob, Client
from google.cloud.storage.retry import DEFAULT_RETRY
from requests import Response, Session

from flobject_scale.files import clouds
from flobject_scale.files.bucket import Bucket, bucket_and_prefix, object_info, part_size
from flobject_scale.files.key_ranges import Page
from flobject_scale.files.retries import Cause, RequestError, cause_of_status, unanswered
from flobject_scale.files.sessions import for_many_requests
from flobject_scale.files.storage import Info

_CAUSES_BY_REASON = {
    "rateLimitExceeded": Cause.TRANSIENT,
    "userRateLimitExceeded": Cause.TRANSIENT,
    "forbidden": Cause.DENIED,
}
_LISTED_FIELDS = "items(name,size,generation),nextPageToken"
_CHUNK_UNIT = 2**18  # the parts of an upload must be multiples of this


class _Connection(NamedTuple):
    client: Client
    billed_project: str | None  # where the requester pays


class Gcs(Bucket[_Connection]):
    cloud = clouds.GCS
    condition = "ifGenerationMatch"

    def _new_client(self) -> _Connection:
        """Connect with Google's Application Default Credentials, which an emulator is never sent."""
        project = os.environ.get("GOOGLE_CLOUD_PROJECT")
        if self._access.anonymous or os.environ.get("STORAGE_EMULATOR_HOST"):
            credentials: Credentials = AnonymousCredentials()
            session = Session()
        else:
            credentials, project = google.auth.default(scopes=Client.SCOPE)
            project = getattr(credentials, "quota_project_id", None) or project
            session = AuthorizedSession(credentials)
        if self._access.requester_pays and not project:
            raise ValueError("requester_pays needs a project to bill, such as GOOGLE_CLOUD_PROJECT")
        client = Client(project=None, credentials=credentials, _http=for_many_requests(session))
        client._bucket_metadata_cache = None  # it asks for each bucket's location in the background, only for traces
        return _Connection(client, project if self._access.requester_pays else None)

    def _diagnose(self, error: Exception) -> RequestError:
        if isinstance(error, RetryError):
            return self._diagnose(error.cause)
        if isinstance(error, GoogleAPICallError) and error.response is not None:
            return _failure_of_answer(error.response)
        if isinstance(error, auth.DefaultCredentialsError | auth.RefreshError):
            return RequestError(Cause.NO_KEYS, str(error.args[0]))
        if isinstance(error, ValueError) and not isinstance(error, json.JSONDecodeError):
            return RequestError(Cause.MISCONFIGURED, str(error))
        return unanswered(error)

    def _stat(self, uri: str) -> Info:
        def request(seconds: float) -> Info:
            blob = self._blob(uri)
            blob.reload(timeout=seconds, retry=None)
            return object_info(uri, blob.size, str(blob.generation))

        return self._retrier.call(uri, request)

    def _page(self, folder: str, after: str, token: str | None, *, is_flat: bool, size: int | None) -> Page:
        bucket, prefix = bucket_and_prefix(folder)
        root = clouds.root_of(folder)

        def request(seconds: float) -> Page:
            client, billed_project = self._client
            listing = client.list_blobs(
                client.bucket(bucket, billed_project),
                prefix=prefix,
                delimiter="/" if is_flat else None,
                start_offset=clouds.bucket_and_key(after)[1] or None,
                page_token=token,
                page_size=size,
                fields=_LISTED_FIELDS,
                timeout=seconds,
                retry=None,
            )
            files = [
                object_info(f"{root}/{blob.name}", blob.size, str(blob.generation)) for blob in next(listing.pages)
            ]
            return Page(files, listing.next_page_token)

        return self._retrier.call(folder, request)

    def read(self, uri: str, start: int = 0, stop: int | None = None) -> bytes:
        """Download an object, or its bytes from `start` up to `stop`, as they are stored: gzip is not undone."""
        byte_range = {"start": start, "end": stop - 1 if stop else None} if start or stop else {}

        def request(seconds: float) -> bytes:
            return self._blob(uri).download_as_bytes(**byte_range, raw_download=True, timeout=seconds, retry=None)

        return self._retrier.call(uri, request)

    def _put(self, uri: str, data: bytes, is_exclusive: bool) -> None:
        def request(seconds: float) -> None:
            self._blob(uri).upload_from_file(
                io.BytesIO(data), size=len(data), **_condition(is_exclusive), timeout=seconds, retry=None
            )

        self._retrier.call(uri, request)

    def _put_large(self, uri: str, file: IO[bytes], size: int, is_exclusive: bool) -> None:
        """Make a resumable upload. Only the library can repeat a part, and if it gives up, all is sent once more."""
        retry = DEFAULT_RETRY.with_timeout(self._access.retry_seconds).with_delay(initial=0.1, maximum=5)

        def request(seconds: float) -> None:
            blob = self._blob(uri)
            blob.chunk_size = part_size(size) // _CHUNK_UNIT * _CHUNK_UNIT
            blob.upload_from_file(
                file, rewind=True, size=size, **_condition(is_exclusive), timeout=seconds, retry=retry
            )

        self._retrier.call(uri, request)

    def _delete(self, uri: str) -> None:
        self._retrier.call(uri, lambda seconds: self._blob(uri).delete(timeout=seconds, retry=None))

    def _blob(self, uri: str) -> Blob:
        """Return a new handle on an object. An old one would hold on to the generation that it has seen."""
        bucket, key = clouds.bucket_and_key(uri)
        client, billed_project = self._client
        return client.bucket(bucket, billed_project).blob(key)


def _condition(is_exclusive: bool) -> dict[str, int]:
    """Return the arguments that keep a write from replacing an object, if it is exclusive."""
    return {"if_generation_match": 0} if is_exclusive else {}


def _failure_of_answer(response: Response) -> RequestError:
    """Read an error's answer. That to a download is plain text, and any other is JSON with a reason."""
    status = response.status_code
    reason = ""
    message = response.text
    with suppress(ValueError, LookupError, TypeError):
        error = response.json()["error"]
        message = error["message"]
        reason = error["errors"][0]["reason"]
    if status == HTTPStatus.NOT_FOUND and "bucket does not exist" in message:
        cause = Cause.NO_BUCKET
    elif status == HTTPStatus.FORBIDDEN and not reason:
        cause = Cause.DENIED
    elif status == HTTPStatus.BAD_REQUEST and "match calculated" in message:  # the body was damaged on its way
        cause = Cause.TRANSIENT
    else:
        cause = _CAUSES_BY_REASON.get(reason) or cause_of_status(status)
    return RequestError(cause, message, status, reason)
