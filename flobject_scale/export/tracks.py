"""Export tracks into a folder, by the rules of export folders. `track_formats` has what each format writes."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from flobject_scale.arguments import Filters
from flobject_scale.errors import BadInputError, FlobjectError, MissingError, UnavailableError, UsageError
from flobject_scale.export.folder import ExportFolder, Layout, LedgerEntry, Row, Use, begin_replacing, export_folder
from flobject_scale.export.track_formats import INFO, WRITERS, Writer
from flobject_scale.export.tracked_video import TrackedVideo, tracked_videos
from flobject_scale.names import TrackFormat
from flobject_scale.progress import Advance, Progress
from flobject_scale.settings import Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.store.folder import Folder

_NOT_TRACKED = "it is not tracked yet; `flobject track` does that"
_MOST_STEM_BYTES = 220  # a file's name has 255 at most, with an id, a suffix, and more while it is being written


@dataclass(frozen=True)
class Unexported:
    """A video that an export had to leave out."""

    source: str
    reason: str


@dataclass(frozen=True)
class ExportedTracks:
    """What an export of tracks wrote."""

    videos: int
    tracks: int
    failed: list[Unexported]  # these keep any files that the last export wrote


def export_tracks(
    catalogue: Catalogue,
    settings: Settings,
    out: Folder,
    format: TrackFormat,
    filters: Filters,
    min_score: float,
    zone: Sequence[float] | None,
    progress: Progress,
) -> ExportedTracks:
    """Write the tracks that pass the filters, in place of the folder's last export of tracks in that format."""
    if format not in WRITERS:
        raise UsageError(f"there is no format {format!r}; choose from {', '.join(WRITERS)}")
    videos, untracked = tracked_videos(catalogue, settings, filters, min_score, zone)
    if not videos:
        raise FlobjectError("there is no video to export; check the store and the filters")
    sources = {source.source_id: source for source in [*(video.source for video in videos), *untracked]}
    stems = _file_stems(sources.values())
    reasons = {source.source_id: _NOT_TRACKED for source in untracked}  # for leaving a video out

    layout = Layout(f"tracks-{format}", f"manifest-{format}.json", re.compile(WRITERS[format].names), _read_manifest)
    with export_folder(catalogue.folder, out, layout, progress) as folder:
        writer = WRITERS[format](catalogue, out)
        earlier = _earlier_records(folder)
        records = _plan(writer, videos, stems, reasons, progress)
        begin_replacing(folder, _files_of(records.values()))
        _write(writer, [video for video in videos if video.source.source_id in records], stems, reasons, progress)

        written = [record for source_id, record in records.items() if source_id not in reasons]
        kept = [earlier[source_id] for source_id in reasons if source_id in earlier]
        if written or kept:
            writer.finish({record["source_id"] for record in kept})
        _publish(folder, [*written, *kept])
    failed = [Unexported(sources[source_id].source, reason) for source_id, reason in reasons.items()]
    return ExportedTracks(len(written), sum(len(record["tracks"]) for record in written), failed)


def stem_of(name: str) -> str:
    """Return a file's name without its folder and suffix, and without the dots in front that would hide it."""
    stem = posixpath.splitext(posixpath.basename(name))[0].lstrip(".")
    return stem.encode()[:_MOST_STEM_BYTES].decode(errors="ignore") or "video"


def stem_with_id(source: Source) -> str:
    """Return the stem for a source whose own is not enough."""
    return f"{stem_of(source.source)}-{source.source_id[:12]}"


def _file_stems(sources: Collection[Source]) -> dict[str, str]:
    """Return what each source's files are called, by its id. Sources that share a stem, in any case, get their ids."""
    counts = Counter(stem_of(source.source).casefold() for source in sources)
    stems = {}
    for source in sources:
        stem = stem_of(source.source)
        stems[source.source_id] = stem if counts[stem.casefold()] == 1 else stem_with_id(source)
    return stems


def _plan(
    writer: Writer, videos: Sequence[TrackedVideo], stems: dict[str, str], reasons: dict[str, str], progress: Progress
) -> dict[str, Row]:
    """Return each video's record for the manifest, by source id. One that cannot be read gets a reason instead."""
    records = {}
    with progress.task("list frames", len(videos), "videos") as advance:
        for video in videos:
            source_id = video.source.source_id
            try:
                files = writer.paths(video, stems[source_id])
                origin = {"source": video.source.source, "source_id": source_id}
                records[source_id] = origin | {"tracks": writer.listed_tracks(video), "files": files}
            except (BadInputError, UnavailableError) as error:
                reasons[source_id] = str(error)
            advance(1)
    return records


def _write(
    writer: Writer, videos: Sequence[TrackedVideo], stems: dict[str, str], reasons: dict[str, str], progress: Progress
) -> None:
    """Write each video's files. One that cannot be read gets a reason, by its source id."""
    durations = [video.source.duration or 0 for video in videos]
    with progress.task("export", sum(durations), "s of video") as advance:
        for video, duration in zip(videos, durations, strict=True):
            try:
                writer.write(video, stems[video.source.source_id], partial(_advance_by_share, advance, duration))
            except (BadInputError, UnavailableError) as error:
                reasons[video.source.source_id] = str(error)


def _advance_by_share(advance: Advance, whole: float, share: float) -> None:
    advance(share * whole)


def _publish(folder: ExportFolder, records: Sequence[Row]) -> None:
    """Write the manifest of these videos, and delete the files that none of them lists."""
    files = _files_of(records)
    for path in folder.entries:
        uses = [Use(folder.owner, selection="", row=files[path])] if path in files else []
        folder.entries[path] = LedgerEntry(uses)
    manifest = {"info": INFO, "videos": sorted(records, key=lambda record: record["source"])}
    folder.publish(json.dumps(manifest, indent=1).encode())


def _files_of(records: Iterable[Row]) -> dict[str, Row]:
    """Return the source of each file that some records of a manifest list, by path."""
    files: dict[str, Row] = {}
    for record in records:
        origin = {"source": str(record["source"]), "source_id": str(record["source_id"])}
        files |= dict.fromkeys(map(str, record["files"]), origin)
    return files


def _read_manifest(data: bytes) -> dict[str, Row] | None:
    """Return the source of each file in a manifest, by path. None if no export wrote these bytes."""
    with suppress(ValueError, LookupError, TypeError):
        manifest = json.loads(data)
        if manifest["info"] == INFO:
            return _files_of(manifest["videos"])
    return None


def _earlier_records(folder: ExportFolder) -> dict[str, Row]:
    """Return the records in the folder's manifest, by source id."""
    try:
        manifest = json.loads(folder.out.read(folder.layout.index))
    except MissingError:
        return {}
    return {record["source_id"]: record for record in manifest["videos"]}
