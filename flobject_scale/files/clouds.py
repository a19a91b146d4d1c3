"""The one table of the object stores that this package can use, and the parts of their addresses."""

from typing import NamedTuple


class Cloud(NamedTuple):
    """A kind of object store, with the words for its errors."""

    scheme: str
    name: str
    storage_class: str  # as "module:class", since it is imported only when it is used
    extra: str  # that installs its libraries, if they do not come with the package
    keys: str  # where its keys are looked for
    server: str  # what says where its buckets are


S3 = Cloud(
    scheme="s3://",
    name="S3",
    storage_class="flobject_scale.files.s3:S3",
    extra="",
    keys="AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, the profile or the role",
    server="the S3 endpoint, AWS_ENDPOINT_URL",
)
GCS = Cloud(
    scheme="gs://",
    name="GCS",
    storage_class="flobject_scale.files.gcs:Gcs",
    extra="gcs",
    keys="GOOGLE_APPLICATION_CREDENTIALS, `gcloud auth application-default login` or the machine's service account",
    server="STORAGE_EMULATOR_HOST, if that is set",
)
AZURE = Cloud(
    scheme="az://",
    name="Azure",
    storage_class="flobject_scale.files.azure:Azure",
    extra="azure",
    keys="AZURE_STORAGE_KEY, AZURE_STORAGE_SAS_TOKEN, AZURE_STORAGE_CONNECTION_STRING, `az login` or the identity",
    server="the account in AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING",
)
CLOUDS = (S3, GCS, AZURE)

_FIRST_SCHEMES = ", ".join(cloud.scheme for cloud in CLOUDS[:-1])
SCHEMES = f"{_FIRST_SCHEMES} or {CLOUDS[-1].scheme}"  # for help texts and errors


def cloud_of(uri: str) -> Cloud | None:
    """Return the cloud that a URI is in, or None for a path."""
    return next((cloud for cloud in CLOUDS if uri.startswith(cloud.scheme)), None)


def bucket_and_key(uri: str) -> tuple[str, str]:
    """Return the name of the bucket that a URI is in, and the key in that bucket."""
    bucket, _, key = uri.partition("://")[2].partition("/")
    return bucket, key


def root_of(uri: str) -> str:
    """Return the URI of the bucket that a URI is in, or "/" for a path."""
    cloud = cloud_of(uri)
    return cloud.scheme + bucket_and_key(uri)[0] if cloud else "/"
