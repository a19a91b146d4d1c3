"""Storage in Azure Blob Storage, through Microsoft's own client. A container is a bucket."""

import json
import logging
import os
import secrets
import sys
from collections.abc import Callable
from functools import partial
from typing import IO, Any, TypeVar

from azure.core import MatchConditions
from azure.core.exceptions import AzureError, ClientAuthenticationError, HttpResponseError
from azure.core.utils import parse_connection_string
from azure.identity import DefaultAzureCredential
from azure.storage.blob import BlobBlock, BlobClient, BlobProperties, BlobServiceClient
from requests import Session

from flobject_scale.errors import MissingError
from flobject_scale.files import clouds
from flobject_scale.files.bucket import JOINING_SECONDS, Bucket, bucket_and_prefix, object_info, parts_of
from flobject_scale.files.key_ranges import Page
from flobject_scale.files.retries import Cause, RequestError, cause_of_status, unanswered
from flobject_scale.files.sessions import for_many_requests
from flobject_scale.files.storage import Info

Result = TypeVar("Result")

_CAUSES_BY_CODE = {
    "ContainerNotFound": Cause.NO_BUCKET,
    "AuthenticationFailed": Cause.BAD_KEYS,
    "AuthorizationFailure": Cause.BAD_KEYS,  # also what the account's firewall answers
    "AuthorizationPermissionMismatch": Cause.DENIED,
    "InsufficientAccountPermissions": Cause.DENIED,
    "ResourceNotFound": Cause.DENIED,  # what a private container tells an anonymous reader
    "BlobAlreadyExists": Cause.EXISTS,
    "LeaseIdMissing": Cause.REFUSED,
    "BlobArchived": Cause.ARCHIVED,
    "BlobBeingRehydrated": Cause.ARCHIVED,
    "Md5Mismatch": Cause.TRANSIENT,
}

# It warns at length of each failed sign-in. The error says the same, once.
logging.getLogger("azure.identity").addHandler(logging.NullHandler())


class Azure(Bucket[BlobServiceClient]):
    cloud = clouds.AZURE
    condition = "If-None-Match"

    def _new_client(self) -> BlobServiceClient:
        """Connect with the variables of the `az` command, or else as an Entra ID identity.

        The variables are for one account, so another that the settings name is never sent their keys.
        """
        variables = dict(os.environ)
        connection = variables.get("AZURE_STORAGE_CONNECTION_STRING")
        account = variables.get("AZURE_STORAGE_ACCOUNT")
        if connection:
            account = parse_connection_string(connection).get("accountname")
        if self._access.azure_account not in (None, account):
            account = self._access.azure_account
            connection = None
            variables = {}
        options: dict[str, Any] = {
            "session": for_many_requests(Session()),
            "retry_total": 0,
            "max_single_get_size": 2**40,
            "max_single_put_size": sys.maxsize,
        }
        if connection:
            client = BlobServiceClient.from_connection_string(connection, **options)
            return BlobServiceClient(client.url.partition("?")[0], **options) if self._access.anonymous else client
        if not account:
            raise ValueError("no account is named")
        url = variables.get("AZURE_STORAGE_SERVICE_ENDPOINT") or f"https://{account}.blob.core.windows.net"
        if self._access.anonymous:
            return BlobServiceClient(url, **options)
        if key := variables.get("AZURE_STORAGE_KEY"):
            return BlobServiceClient(url, {"account_name": account, "account_key": key}, **options)
        return BlobServiceClient(url, variables.get("AZURE_STORAGE_SAS_TOKEN") or DefaultAzureCredential(), **options)

    def _diagnose(self, error: Exception) -> RequestError:
        status = (error.status_code or 0) if isinstance(error, HttpResponseError) else 0
        if isinstance(error, HttpResponseError) and status >= 300 and hasattr(error, "error_code"):
            code = getattr(error.error_code, "value", error.error_code) or ""
            message = error.message.partition("\nRequestId:")[0].partition("\nErrorCode:")[0]
            return RequestError(_CAUSES_BY_CODE.get(code) or cause_of_status(status), message, status, code)
        if isinstance(error, ClientAuthenticationError):
            return RequestError(Cause.NO_KEYS, error.message)
        if isinstance(error, ValueError) and not isinstance(error, json.JSONDecodeError):
            return RequestError(Cause.MISCONFIGURED, str(error))
        link: BaseException = error
        while isinstance(link, AzureError) and link.inner_exception:  # they are not chained in Python's own way
            link = link.inner_exception
        return unanswered(link)

    def _stat(self, uri: str) -> Info:
        blob = self._call(uri, BlobClient.get_blob_properties)
        if _is_directory(blob):
            raise MissingError(f"{uri} is not a file")
        return object_info(uri, blob.size, blob.etag)

    def _page(self, folder: str, after: str, token: str | None, *, is_flat: bool, size: int | None) -> Page:
        bucket, prefix = bucket_and_prefix(folder)
        root = clouds.root_of(folder)

        def request(seconds: float) -> Page:
            container = self._client.get_container_client(bucket)
            lister = container.walk_blobs if is_flat else container.list_blobs
            listing = lister(prefix or None, include=["metadata"], results_per_page=size, **_timeouts(seconds))
            pages: Any = listing.by_page(token)
            blobs = [blob for blob in next(pages) if isinstance(blob, BlobProperties) and not _is_directory(blob)]
            files = [object_info(f"{root}/{blob.name}", blob.size, blob.etag) for blob in blobs]
            return Page(files, pages.continuation_token, can_split=False)

        return self._retrier.call(folder, request)

    def read(self, uri: str, start: int = 0, stop: int | None = None) -> bytes:
        """Download a blob, or its bytes from `start` up to `stop`, as they are stored: gzip is not undone."""
        byte_range: dict[str, Any] = (
            {"offset": start, "length": stop - start if stop else None} if start or stop else {}
        )

        def download(blob: BlobClient, **options: Any) -> bytes:
            return blob.download_blob(decompress=False, **options).readall()

        return self._call(uri, download, **byte_range)

    def _put(self, uri: str, data: bytes, is_exclusive: bool) -> None:
        self._call(uri, BlobClient.upload_blob, data=data, overwrite=not is_exclusive, validate_content=True)

    def _put_large(self, uri: str, file: IO[bytes], size: int, is_exclusive: bool) -> None:
        """Stage blocks, and commit their list. Azure itself discards the blocks of an upload that fails."""
        upload = secrets.token_hex(16)  # the blocks of all writers of a blob share one set of ids
        blocks = []
        for number, part in enumerate(parts_of(file, size)):
            block = BlobBlock(f"{upload}{number:05d}")
            self._call(uri, BlobClient.stage_block, block_id=block.id, data=part, validate_content=True)
            blocks.append(block)
        condition: dict[str, Any] = {"match_condition": MatchConditions.IfMissing} if is_exclusive else {}
        self._call(uri, partial(BlobClient.commit_block_list, block_list=blocks, **condition), JOINING_SECONDS)

    def _delete(self, uri: str) -> None:
        self._call(uri, BlobClient.delete_blob)

    def _call(
        self, uri: str, method: Callable[..., Result], least_stall_seconds: float = 0, **arguments: Any
    ) -> Result:
        """Call a method of a blob's client, as `Retrier.call` does."""

        def request(seconds: float) -> Result:
            blob = self._client.get_blob_client(*clouds.bucket_and_key(uri))
            return method(blob, **arguments, **_timeouts(seconds))

        return self._retrier.call(uri, request, least_stall_seconds)


def _timeouts(seconds: float) -> dict[str, Any]:
    """Return the arguments with which a request gives up once no bytes have moved for this long."""
    return {"connection_timeout": seconds, "read_timeout": seconds}


def _is_directory(blob: BlobProperties) -> bool:
    """Tell whether a blob stands for a folder, as in an account with a hierarchical namespace."""
    return (blob.metadata or {}).get("hdi_isfolder") == "true"
