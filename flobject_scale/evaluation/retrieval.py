"""Whether search finds scenes of the query's own class, before and after reranking."""

from collections.abc import Iterator

import numpy as np

from flobject_scale.errors import BadInputError, FlobjectError, MissingInputError
from flobject_scale.evaluation.labelled import Reading, labelled_rows
from flobject_scale.evaluation.results import Table
from flobject_scale.evaluation.stored import stored_frames
from flobject_scale.ingest.csv_list import Row
from flobject_scale.ingest.inputs import kind_of
from flobject_scale.media import jpeg
from flobject_scale.media.framing import query_picture
from flobject_scale.names import SHORTLIST
from flobject_scale.progress import Progress
from flobject_scale.search.searcher import Among, Searcher
from flobject_scale.store.ledger import ledger_of
from flobject_scale.store.log import State

_DEPTHS = (1, 5, 10)


def evaluate_retrieval(
    searcher: Searcher,
    state: State,
    data: str,
    progress: Progress,
    *,
    by: str | None = None,
    queries: int = 200,
    rerank: bool = True,
) -> Table:
    """Precision at 1, 5 and 10. A query's own source is left out, and a hit without a label counts as wrong."""
    by = by or searcher.settings(state).features.scene_kind
    rows = labelled_rows(data, Reading(), searcher.settings(state), videos=True)
    labels = {row.path: row.cells["label"].casefold() for row in rows}
    asked = [row for row in rows if row.cells.get("split", "").casefold() == "test"] or rows
    asked = [asked[number] for number in sorted(np.random.default_rng(0).permutation(len(asked))[:queries])]
    right: dict[str, list[list[float]]] = {}
    has_labels = False
    with progress.task("retrieval", len(asked), "sources") as advance:
        for row in asked:
            for picture in _pictures(searcher, state, row, min(queries // len(asked), 5), progress):
                orders = {by: searcher.nearest(state, picture, SHORTLIST, by, Among(without=[row.path]))}
                if rerank:
                    orders["reranked with zero flow"] = searcher.reranked(state, picture, orders[by], aligned=False)
                    orders["reranked with SIFT Flow"] = searcher.reranked(state, picture, orders[by])
                has_labels |= any(neighbour.hit.source in labels for neighbour in orders[by])
                for name, order in orders.items():
                    hits = [labels.get(neighbour.hit.source) == labels[row.path] for neighbour in order]
                    right.setdefault(name, []).append([sum(hits[:depth]) / depth for depth in _DEPTHS])
            advance(1)
    if not has_labels:
        raise FlobjectError(f"{data} labels none of the hits; list the store's sources in it, as well as the queries")
    table = [
        {
            "order": name,
            "queries": len(found),
            **{f"at {d}": p for d, p in zip(_DEPTHS, np.mean(found, 0).tolist(), strict=True)},
        }
        for name, found in right.items()
    ]
    return Table("retrieval", "precision", table)


def _pictures(searcher: Searcher, state: State, row: Row, count: int, progress: Progress) -> Iterator[np.ndarray]:
    """An image itself, or some of a video's stored frames."""
    if kind_of(row.path) == "video":
        if row.path not in ledger_of(searcher.folder, state):
            progress.note(f"skipped {row.path}: a video must be in the store to be a query")
        yield from (jpeg.decode(frame["image"]) for frame in stored_frames(searcher.folder, state, row.path, count))
        return
    try:
        yield query_picture(row.path, searcher.settings(state))
    except (BadInputError, MissingInputError) as error:
        progress.note(f"skipped {error}")
