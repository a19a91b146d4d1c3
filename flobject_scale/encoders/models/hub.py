"""A model's files on the Hugging Face hub, and in the hub's cache on this machine."""

from contextlib import suppress
from pathlib import Path

from flobject_scale.errors import FlobjectError, NoWeightsError
from flobject_scale.files.room import writing_in

# The commits of the default models. Any other model is taken from its main branch.
REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
}
_RETRY_SECONDS = 60
_TRANSIENT_STATUSES = (429, 500, 502, 503, 504)


def cached(model: str, name: str) -> Path:
    """Return the path of a model's file in the hub's cache, or raise `NoWeightsError`. It makes no request."""
    from huggingface_hub import constants

    # The layout is the one that huggingface.co/docs/hub/local-cache specifies. The client takes 0.1 s to import.
    folder = Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
    with suppress(OSError, ValueError):  # the second is for a name that no file can have
        commit = REVISIONS.get(model) or (folder / "refs" / "main").read_text().strip()
        path = folder / "snapshots" / commit / name
        if path.is_file():
            return path
    raise NoWeightsError(f"{model} is not on this machine")


def downloaded(model: str, name: str) -> Path:
    """Return the path of a model's file in the hub's cache, after downloading it if it is not there.

    The cache has a lock for each file, so a node's workers download it once between them.
    """
    with suppress(NoWeightsError):
        return cached(model, name)
    from huggingface_hub import constants, hf_hub_download
    from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_random_exponential

    # The client retries a broken connection itself, but not a server's error in answer to the download.
    retrying = Retrying(
        retry=retry_if_exception(_is_transient),
        wait=wait_random_exponential(0.5, max=15),
        stop=stop_after_delay(_RETRY_SECONDS),
        reraise=True,
    )
    try:
        with writing_in(constants.HF_HUB_CACHE, "HF_HUB_CACHE"):
            return Path(retrying(hf_hub_download, model, name, revision=REVISIONS.get(model)))
    except (FlobjectError, MemoryError):
        raise
    except Exception as error:  # the client passes on the errors of its transports, which share no other base
        reason = str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise NoWeightsError(f"{model} is not on this machine and cannot be downloaded ({reason})") from None


def _is_transient(error: BaseException) -> bool:
    """Tell whether an error, or its cause, is the hub's answer that it is busy or broken."""
    from huggingface_hub.errors import HfHubHTTPError

    answers = (cause.response for cause in (error, error.__cause__) if isinstance(cause, HfHubHTTPError))
    return any(answer.status_code in _TRANSIENT_STATUSES for answer in answers)
