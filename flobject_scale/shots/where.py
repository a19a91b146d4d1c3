"""The `where` filter: which shots or frames an expression lets through."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.errors import FlobjectError
from flobject_scale.shots.columns import KnownColumns, ShardRows, batches_of_frames, batches_of_shots
from flobject_scale.shots.expression import FLAG, Expression, pending_column
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.column_tables import stored_functions
from flobject_scale.store.entries import Shard, source_id_of, time_of


class Where:
    """An expression on a store's columns. It raises for a row that it cannot decide, rather than keep or drop it."""

    def __init__(self, catalogue: Catalogue, text: str, result: pa.DataType = FLAG) -> None:
        self._catalogue = catalogue
        self._columns = KnownColumns(catalogue)
        self._expression = Expression(text, self._columns.types, result)
        functions = stored_functions(catalogue.state).values()
        behind = {name for function in functions if function.missing_frames(catalogue) for name in function.types}
        self._behind = [name for name in self._expression.names if name in behind]  # columns that lack some frames

    def passing_shots(self, shots: pa.Table, *, ignores_blank: bool = False) -> pa.Table:
        """Return the rows of the shots table that pass.

        It raises if a shot lacks a value that the expression needs. With `ignores_blank`, such a shot is just dropped
        if all of its frames are blank. That suits a search, which never returns blank frames.
        """
        return shots.filter(self.values_for(shots, ignores_blank=ignores_blank))

    def values_for(self, shots: pa.Table, *, ignores_blank: bool = False) -> pa.ChunkedArray:
        """Return the expression's value for each shot or window. It raises as `passing_shots` does."""
        chunks = []
        for batch in batches_of_shots(shots):
            values = self._columns.of_shots(batch, self._expression.names)
            for name in self._behind:
                values = values.append_column(pending_column(name), self._columns.pending_shots(batch, name))
            results = self._expression.evaluate(values)
            if results.null_count:
                self._refuse_shots(batch.filter(results.is_null()), values.filter(results.is_null()), ignores_blank)
            chunks += results.chunks
        return pa.chunked_array(chunks, self._expression.result)

    def passing_frames(self, chosen: Iterable[ShardRows]) -> list[ShardRows]:
        """Return those of some frames that pass, each by its own values."""
        passing = []
        for batch in batches_of_frames(chosen):
            values = self._columns.of_frames(batch, [*self._expression.names, "frame_id"])
            for name in self._behind:
                values = values.append_column(pending_column(name), self._columns.pending_frames(batch, name))
            passes = self._expression.evaluate(values)
            if passes.null_count:
                self._refuse_frames(values.filter(passes.is_null()))
            # `passes` runs over the whole batch, and is divided again by shard.
            ends = np.cumsum([len(rows) for _, rows in batch])
            for (shard, rows), is_kept in zip(batch, np.split(passes.to_numpy(), ends[:-1]), strict=True):
                if is_kept.any():
                    passing.append(ShardRows(shard, rows[is_kept]))
        return passing

    def passing_stills(self, stills: Iterable[tuple[Shard, np.ndarray]]) -> pa.Table:
        """Return a table with the `source_id` of each still that passes. Stills are given as shards with their rows."""
        return self._columns.of_frames(self.passing_frames(map(ShardRows._make, stills)), ["source_id"])

    def _refuse_shots(self, shots: pa.Table, values: pa.Table, ignores_blank: bool) -> None:
        """Raise for one of the shots that the expression cannot decide, if possible one that is not blank.

        With `ignores_blank`, it returns if they are all blank.
        """
        first_usable = pc.index(self._columns.are_blank(shots), False).as_py()  # -1 if there is none
        are_all_blank = first_usable < 0
        if are_all_blank and ignores_blank:
            return
        row = max(first_usable, 0)
        [shot] = shots.slice(row, 1).to_pylist()
        # A caller's own shot may be of a source that has been removed.
        name = self._catalogue.current_names([shot["source_id"]]).get(shot["source_id"], shot["source"])
        described = f"the shot at {shot['start']:g} s of {name}"
        raise self._refusal(described, values.slice(row, 1), is_blank=are_all_blank)

    def _refuse_frames(self, values: pa.Table) -> None:
        """Raise for the first of the frames that the expression cannot decide, given their values."""
        frame_id = values["frame_id"][0].as_py()
        [source] = self._catalogue.sources.get_many([source_id_of(frame_id)]).values()
        if source.kind == "image":
            raise self._refusal(f"the still {source.source}", values.slice(0, 1))
        raise self._refusal(f"the frame at {time_of(frame_id):g} s of {source.source}", values.slice(0, 1))

    def _refusal(self, described: str, row: pa.Table, *, is_blank: bool = False) -> FlobjectError:
        """Return the error for an undecided row, which says why it is and how to go on."""
        problem = f"cannot decide `{self._expression.text}` for {described}"
        for name in self._behind:
            if row[pending_column(name)][0].as_py():
                return FlobjectError(f"{problem}, for which {name} has not been computed yet; run `flobject compute`")
        lacking = [name for name in self._expression.names if pc.is_null(row[name], nan_is_null=True)[0].as_py()]
        if not lacking:
            return FlobjectError(f"{problem}: part of it is no number there, such as 0 / 0; test that with `is None`")

        name = lacking[0]
        if name in self._columns.computed and is_blank:
            cause = f"which is blank and so has no {name}"
            cure = "write `not blank and (...)` to leave blank shots out, or `blank or (...)` to keep them"
        else:
            cause = f"which has no {name}"
            cure = f"write `{name} is not None and (...)` to drop such rows, or `{name} is None or (...)` to keep them"
        if self._expression.result != FLAG:  # a number cannot hold a condition
            cure = f"leave such clips out with --where '{name} is not None'"
        return FlobjectError(f"{problem}, {cause}; {cure}")
