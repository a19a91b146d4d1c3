"""Whether a changed file may replace its stored version. A broken or half-copied one must not cost good frames."""

import math

from flobject_scale.errors import UnavailableError
from flobject_scale.files.storage import Info, storage_for
from flobject_scale.ingest.extract_task import Job
from flobject_scale.media.pieces import READER_VERSION
from flobject_scale.settings import Access
from flobject_scale.store.digests import first_block_of
from flobject_scale.store.entries import Name, Outcome, Source

_TAIL_BYTES = 4096


def reason_to_keep_old(new: Source, old: Source, file: Info, access: Access) -> str:
    """Return why a file's new version must not replace the stored one, or "" if it may.

    A new version whose extraction was not clean is refused, unless both versions are flawed and the new one has at
    least as many frames, as a recording in progress has. A clean one is refused if it looks like an unfinished copy.
    """
    if new == old or not old.frames:
        return ""
    if new.outcome != "done":
        is_still_growing = new.outcome == "partial" and old.outcome != "done" and new.frames >= old.frames
        if is_still_growing:
            return ""
        return new.reason or "it is unfinished"
    # In some formats, half of a file decodes without any error.
    is_shorter = new.frames < old.frames
    if is_shorter and new.size < old.size and first_block_of(new.content) == first_block_of(old.content):
        return "it starts as the last did, but is cut short"
    if (is_shorter or new.kind == "image") and new.size == old.size and _ends_in_zeros(file, access):
        return "it ends in zeros, as an unfinished copy does"
    return ""


def failure_outcome(source: Source) -> Outcome:
    """Return the outcome for a name whose new source is refused. Only a skipped one is tried again unasked."""
    return "skipped" if source.outcome == "skipped" else "quarantined"


def refused_name(job: Job, old: Source | None, outcome: Outcome, reason: str) -> Name:
    """Return the row of the names table for a job whose file is unusable, with the outcome and the reason.

    If the name had a source, `old`, the row is marked as refused and still points at that source and its partner.
    """
    if old and old.frames:
        reason = f"it keeps the frames of its earlier version, as the new one is unusable: {reason}"
    row = job.input.as_name().model_copy(update={"outcome": outcome, "reason": reason, "extractor": READER_VERSION})
    if not (old and job.earlier):
        return row
    return row.model_copy(update={"refused": True, "partner": job.earlier.partner}).with_source(old)


def _ends_in_zeros(file: Info, access: Access) -> bool:
    """Tell whether a file's tail is all zeros, as a preallocated copy's is. A file that cannot be read counts too."""
    tail_bytes = min(_TAIL_BYTES, math.ceil(file.size / 4))  # of a tiny file, only the last quarter
    try:
        tail = storage_for(file.uri, access).read(file.uri, file.size - tail_bytes)
    except UnavailableError:
        return True
    return not any(tail)
