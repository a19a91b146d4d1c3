"""From what a user asks to search in, to the frames that the index may return."""

from collections.abc import Sequence

import pyarrow as pa

from flobject_scale.errors import UsageError
from flobject_scale.files.naming import matching_sources
from flobject_scale.labels.answers import shots_with
from flobject_scale.search.index_rows import Among
from flobject_scale.store.folder import Folder
from flobject_scale.store.ledger import ledger_of
from flobject_scale.store.log import State


def among_of(
    folder: Folder, state: State, labels: Sequence[str], sources: Sequence[str], start: float | None, end: float | None
) -> Among:
    if start is not None and end is not None and start > end:
        raise UsageError(f"the start, {start:g} s, is after the end, {end:g} s")
    meant = matching_sources(sources, ledger_of(folder, state).keys(), "source of this store") if sources else None
    return Among(
        sources=None if meant is None else pa.array(sorted(meant)),
        shots=shots_with(folder, state, labels) if labels else None,
        start=start,
        end=end,
    )
