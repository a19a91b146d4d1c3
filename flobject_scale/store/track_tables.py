"""What `track` found: tracklets, which are short and have masks, and the tracks that they are joined into."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source, serials_of
from flobject_scale.store.folder import File, Folder

_FLOATS = pa.list_(pa.float32())

# A window without tracklets has one row, which is null from `tracklet_id` on, so that it is known to be done.
TRACKLETS = pa.schema(
    [
        ("frame_id", pa.string()),  # of the stored frame of its shot that is nearest to its window
        ("window_id", pa.string()),
        ("shot_start", pa.float64()),  # of the whole shot
        ("tracklet_id", pa.string()),
        ("width", pa.int32()),  # of the footage that was followed, which is the whole frame, scaled
        ("height", pa.int32()),
        ("source_width", pa.int32()),  # of the frame as a player shows it
        ("source_height", pa.int32()),
        ("end", pa.float64()),  # when the last frame that shows it ends
        ("times", pa.list_(pa.float64())),
        ("boxes", _FLOATS),  # x, y, width and height for each time, in that footage's pixels
        ("score", pa.float32()),
        ("motion", pa.float32()),
        ("embedding", _FLOATS),
        ("colours", _FLOATS),
        ("portrait_time", pa.float64()),
        ("portrait", pa.binary()),  # a JPEG of its clearest view, with a margin
        ("portrait_mask", pa.string()),
        ("masks", pa.list_(pa.string())),
    ]
)

# A video that has events but no track has one row, which is null from `track_id` on, so that it is known to be done.
TRACKS = pa.schema(
    [
        ("frame_id", pa.string()),  # of the stored frame of its shot that is nearest to `time`
        ("source", pa.string()),
        ("stored_frames", pa.int32()),  # that its video had. One that has gained a piece since is due again
        ("track_id", pa.string()),  # SOURCE_ID-tN, where N counts a video's tracks from 1, in order of their starts
        ("shot_start", pa.float64()),  # of the whole shot
        ("source_width", pa.int32()),  # of the frame as a player shows it, which is what the source's pixels means
        ("source_height", pa.int32()),
        ("start", pa.float64()),  # of the first frame that shows it
        ("end", pa.float64()),  # when the last one ends
        ("score", pa.float32()),
        ("group", pa.int32()),
        ("time", pa.float64()),  # of its clearest view
        ("box", _FLOATS),  # there, in the source's pixels
        ("times", pa.list_(pa.float64())),
        ("boxes", _FLOATS),  # x, y, width and height for each time, in the source's pixels
        ("tracklets", pa.list_(pa.string())),  # their ids, in order
        ("parts", pa.list_(pa.struct([("shot_start", pa.float64()), ("shot_end", pa.float64())]))),  # that it is in
        ("embedding", _FLOATS),
        ("portrait", pa.binary()),
        ("portrait_mask", pa.string()),
        ("text_recipe", pa.string()),  # of the next, which is made only for an index by text
        ("text_vector", _FLOATS),  # of its portrait
    ]
)


def tracks_in(
    catalogue: Catalogue, columns: Sequence[str], sources: Collection[Source] | None = None
) -> Iterator[pa.Table]:
    """Yield those columns of the tracks in each file: of all sources, or of some, whose files alone are read.

    A video's tracks are all in one file, in order of their starts.
    """
    files = files_about(catalogue, "tracks", sources)
    for table in rows_about(catalogue.folder, files, [*columns, "track_id"], sources):
        yield table.filter(table["track_id"].is_valid()).select(list(columns))


def tracklets_of(catalogue: Catalogue, source: Source, columns: Sequence[str]) -> pa.Table:
    """Return those columns of a video's tracklets, in no order. Some are in no track, so look them up by their ids."""
    files = files_about(catalogue, "tracklets", [source])
    parts = rows_about(catalogue.folder, files, [*columns, "tracklet_id"], [source])
    found = (part.filter(part["tracklet_id"].is_valid()).select(list(columns)) for part in parts)
    return pa.concat_tables([TRACKLETS.empty_table().select(list(columns)), *found], promote_options="permissive")


def tracked_ids(folder: Folder, files: Iterable[File], videos: Collection[Source]) -> set[str]:
    """Return the ids of the videos that these files of tracks have rows for, from all of their present frames."""
    frames_now = {video.source_id: video.frames for video in videos}
    tracked = set()
    for table in rows_about(folder, files, ["frame_id", "stored_frames"], videos):
        frames_then = zip(tables.source_ids(table).to_pylist(), table["stored_frames"].to_pylist(), strict=True)
        tracked |= {source_id for source_id, frames in set(frames_then) if frames == frames_now[source_id]}
    return tracked


def files_about(catalogue: Catalogue, place: str, sources: Collection[Source] | None) -> list[File]:
    """Return the files of "tracks" or "tracklets" that may have rows about some sources or, with None, about any."""
    files = [file for file in catalogue.state.of_kind(place) if file.counts["rows"]]
    if sources is None:
        return files
    serials = serials_of(sources)
    return [file for file in files if file.covers_any(serials)]


def rows_about(
    folder: Folder, files: Iterable[File], columns: Sequence[str], sources: Collection[Source] | None
) -> Iterator[pa.Table]:
    """Yield `frame_id` and some columns of each file's rows about some sources or, with None, of all its rows."""
    source_ids = pa.array([source.source_id for source in sources or ()], pa.string())
    for file in files:
        table = tables.read_columns(folder, file, list(dict.fromkeys(["frame_id", *columns])))
        yield table if sources is None else table.filter(pc.is_in(tables.source_ids(table), source_ids))
