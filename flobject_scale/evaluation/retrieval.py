"""Whether search finds scenes of the query's own class, before and after reranking."""

from collections.abc import Iterator

import numpy as np

from flobject_scale.errors import BadInputError, FlobjectError, MissingInputError
from flobject_scale.evaluation.labelled import Reading, labelled_rows
from flobject_scale.evaluation.results import Table
from flobject_scale.evaluation.stored_queries import stored_frames
from flobject_scale.ingest.listing.csv_list import CsvRow
from flobject_scale.ingest.listing.inputs import kind_of
from flobject_scale.media import jpeg
from flobject_scale.media.framing import query_picture
from flobject_scale.names import SHORTLIST
from flobject_scale.progress import Progress
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.searcher import Searcher

_DEPTHS = (1, 5, 10)
_MOST_FRAMES_A_VIDEO = 5  # as queries


def evaluate_retrieval(
    searcher: Searcher,
    data: str,
    progress: Progress,
    *,
    by: str | None = None,
    queries: int = 200,
    rerank: bool = True,
) -> Table:
    """Tabulate precision at 1, 5 and 10. A query's own source is left out, and an unlabelled hit counts as wrong.

    `data` is the path of a CSV list or of class folders, which label the queries and the store's sources. `by` names
    the encoder to search by. `rerank` adds rows for the same hits after reranking.
    """
    by = by or searcher.default_by
    rows = labelled_rows(data, Reading(), searcher.settings, videos=True)
    labels = {row.path: row.cells["label"].casefold() for row in rows}
    names = searcher.catalogue.names
    source_labels = {row.source_id: labels[name] for name, row in names.get_many(labels).items()}
    query_rows = _query_rows(rows, queries)
    frames_a_video = min(queries // len(query_rows), _MOST_FRAMES_A_VIDEO) if query_rows else 0
    precisions: dict[str, list[list[float]]] = {}  # for each order of hits and each query, at each depth
    has_labelled_hit = False
    with progress.task("retrieval", len(query_rows), "sources") as advance:
        for row in query_rows:
            for picture in _pictures(searcher, row, frames_a_video, progress):
                other_sources = FrameFilter(without=searcher.catalogue.source_ids([row.path]))
                shortlist = searcher.nearest(picture, SHORTLIST, by, other_sources)
                hits_by_method = {by: shortlist}
                if rerank:
                    hits_by_method["reranked with zero flow"] = searcher.reranked(picture, shortlist, by, aligned=False)
                    hits_by_method["reranked with SIFT Flow"] = searcher.reranked(picture, shortlist, by)
                has_labelled_hit |= any(hit.source_id in source_labels for hit in shortlist)
                for name, hits in hits_by_method.items():
                    is_right = [source_labels.get(hit.source_id) == labels[row.path] for hit in hits]
                    precisions.setdefault(name, []).append([sum(is_right[:depth]) / depth for depth in _DEPTHS])
            advance(1)
    if not has_labelled_hit:
        raise FlobjectError(f"{data} labels none of the hits; list the store's sources in it, as well as the queries")
    table = []
    for name, by_query in precisions.items():
        means = zip(_DEPTHS, np.mean(by_query, 0).tolist(), strict=True)
        table.append({"order": name, "queries": len(by_query), **{f"at {depth}": mean for depth, mean in means}})
    return Table("retrieval", "precision", table)


def _query_rows(rows: list[CsvRow], count: int) -> list[CsvRow]:
    """Draw a fixed random sample from the rows whose `split` is "test", or from all if there are none."""
    candidates = [row for row in rows if row.cells.get("split", "").casefold() == "test"] or rows
    chosen = np.random.default_rng(0).permutation(len(candidates))[:count]
    return [candidates[number] for number in sorted(chosen)]


def _pictures(searcher: Searcher, row: CsvRow, count: int, progress: Progress) -> Iterator[np.ndarray]:
    """Yield an image itself, or some of a video's stored frames."""
    if kind_of(row.path) == "video":
        catalogue = searcher.catalogue
        if not (stored := catalogue.sources.get_many(catalogue.source_ids([row.path]))):
            progress.warn(f"skipped {row.path}: a video must be in the store to be a query")
        for source in stored.values():
            yield from (jpeg.decode(frame["image"]) for frame in stored_frames(catalogue, source, count))
        return
    try:
        yield query_picture(row.path, searcher.settings)
    except (BadInputError, MissingInputError) as error:
        progress.warn(f"skipped {error}")
