"""Hits and alignments as files."""

from collections.abc import Iterable
from dataclasses import asdict, fields
from typing import TYPE_CHECKING

import numpy as np

from flobject_scale.media.drawing import flow_colours
from flobject_scale.media.encode import encode_csv, encode_flo, encode_png
from flobject_scale.store.folder import Folder

if TYPE_CHECKING:
    from flobject_scale.search.searcher import Hit
    from flobject_scale.vision.siftflow.align import Alignment


def save_hits(folder: Folder, name: str, answers: Iterable[tuple[str, list["Hit"]]]) -> int:
    """Write each query's hits as rows of one CSV file, and return how many there are."""
    from flobject_scale.search.searcher import Hit  # it loads FAISS, which `align` can do without

    rows = [
        {"query": query, "rank": rank, **asdict(hit)} for query, hits in answers for rank, hit in enumerate(hits, 1)
    ]
    folder.write(name, encode_csv(rows, ["query", "rank", *(field.name for field in fields(Hit))]))
    return len(rows)


def save_alignment(folder: Folder, name: str, alignment: "Alignment", second: np.ndarray) -> None:
    """Write the flow as F.flo, the warped second picture as F.warped.png, and the flow in colour as F.flow.png."""
    stem = name[: -len(".flo")]
    folder.write(name, encode_flo(alignment.flow))
    folder.write(f"{stem}.warped.png", encode_png(alignment.warp(second)))
    folder.write(f"{stem}.flow.png", encode_png(flow_colours(alignment.flow)))
