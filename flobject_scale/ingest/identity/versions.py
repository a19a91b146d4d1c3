"""Whether a file's new version is fit to take the place of the last, whose rows would then be lost."""

from contextlib import suppress

from flobject_scale.errors import UnavailableError
from flobject_scale.files.storage import Info, storage_for
from flobject_scale.ingest.extract_task import Job
from flobject_scale.media.pieces import READER_VERSION
from flobject_scale.settings import Access
from flobject_scale.store.digests import first_block_of
from flobject_scale.store.entries import Name, Outcome, Source

_TAIL_BYTES = 4096


def why_unfit(new: Source, old: Source, file: Info, access: Access) -> str:
    """Return the reason to keep the old version, or nothing."""
    if new == old or not old.frames:
        return ""
    if new.outcome != "done":
        is_still_growing = new.outcome == "partial" and old.outcome != "done" and new.frames >= old.frames
        return "" if is_still_growing else new.reason or "it is unfinished"
    # Some formats have no way to tell a whole file from half of one.
    is_shorter = new.frames < old.frames
    if is_shorter and new.size < old.size and first_block_of(new.content) == first_block_of(old.content):
        return "it starts as the last did, but is cut short"
    if (is_shorter or new.kind == "image") and new.size == old.size and _ends_in_zeros(file, access):
        return "it ends in zeros, as an unfinished copy does"
    return ""


def refusal(job: Job, old: Source | None, outcome: Outcome, reason: str) -> Name:
    """Return the row of a name whose file gave nothing. It keeps the source that it had, and that one's partner."""
    if old and old.frames:
        reason = f"it keeps the frames of its earlier version, as the new one is unusable: {reason}"
    verdict = {"outcome": outcome, "reason": reason, "extractor": READER_VERSION}
    name = job.input.as_name().model_copy(update=verdict)
    if not (old and job.earlier):
        return name
    return name.model_copy(update={"refused": True, "partner": job.earlier.partner}).of(old)


def _ends_in_zeros(file: Info, access: Access) -> bool:
    with suppress(UnavailableError):
        return not any(storage_for(file.uri, access).read(file.uri, file.size - min(_TAIL_BYTES, -(-file.size // 4))))
    return True
