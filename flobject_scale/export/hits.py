"""Write hits as a file."""

from collections.abc import Iterable
from dataclasses import fields
from typing import TYPE_CHECKING

from flobject_scale.media.encode import encode_csv
from flobject_scale.store.folder import Folder

if TYPE_CHECKING:
    from flobject_scale.search.searcher import Hit

_BOX = ["x", "y", "width", "height"]


def save_hits(folder: Folder, name: str, answers: Iterable[tuple[str, list["Hit"]]]) -> int:
    """Write each query's hits as rows of one CSV file, and return how many there are."""
    from flobject_scale.search.searcher import Hit  # it loads FAISS, which `align` can do without

    hit_columns = [field.name for field in fields(Hit)]
    rows = []
    for query, hits in answers:
        for rank, hit in enumerate(hits, 1):
            row = {"query": query, "rank": rank} | {column: getattr(hit, column) for column in hit_columns}
            box = getattr(hit, "box", ())  # only the hit of an object or a track has one
            row |= dict(zip(_BOX, box, strict=False))
            if track_id := getattr(hit, "track_id", None):
                row["track_id"] = track_id
            rows.append(row)
    columns = ["query", "rank", *hit_columns]
    columns += [column for column in (*_BOX, "track_id") if any(column in row for row in rows)]
    folder.write(name, encode_csv(rows, columns))
    return len(rows)
