"""Computing users' columns, keeping them current, and dropping them."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flobject_scale.columns.loading import UserFunction, load_function
from flobject_scale.columns.table import ColumnTable
from flobject_scale.errors import UsageError
from flobject_scale.stages.filling import fill
from flobject_scale.stages.table_files import delete_source_rows
from flobject_scale.stages.work import Work, timed
from flobject_scale.store.column_tables import PLACE, StoredFunction, ValueTypes, stored_functions


@dataclass(frozen=True)
class Computed:
    """What `compute` did, or in a dry run would do."""

    frames: int  # that were due
    core_seconds: float | None  # the estimate for them; None for a function that asks for a GPU
    name: str  # the function's
    columns: ValueTypes


@timed("compute")
def compute(work: Work, function: UserFunction, sources: Sequence[str] = (), *, dry_run: bool = False) -> Computed:
    """Run a function over the frames that lack its present version's values, in some sources or in all."""
    table = ColumnTable(function, work.state)
    wanted = list(work.catalogue.chosen_sources(sources)) if sources else None
    stored = stored_functions(work.state).get(function.name)
    if stored and stored.frames:
        _compare_with_stored(work, function, stored)
    try:
        filled = fill(work, table, sources=wanted, dry_run=dry_run)
    finally:
        UserFunction.release()
    return Computed(filled.frames, None if table.uses_gpus else filled.core_seconds, function.name, table.types)


def load_functions(given: Iterable[str | Callable[..., Any]]) -> list[UserFunction]:
    """Load the functions that one run is to keep current. One that is named twice counts once."""
    by_name: dict[str, UserFunction] = {}
    for function in map(load_function, given):
        first_of_that_name = by_name.setdefault(function.name, function)
        if (first_of_that_name.code_digest, first_of_that_name.options) != (function.code_digest, function.options):
            raise UsageError(
                f"{first_of_that_name.origin} and {function.origin} are both named {function.name}; rename one"
            )
    return list(by_name.values())


def keep_current(work: Work, functions: Sequence[UserFunction]) -> None:
    """Bring these functions' columns up to date, and say which of the store's others are behind."""
    for function in functions:
        compute(work, function)
    for stored in stored_functions(work.state).values():
        if missing_frames := stored.missing_frames(work.catalogue):
            work.progress.note(
                f"column {stored.name} is behind by {missing_frames:,} frames; `flobject compute` adds them, "
                "and so does a run whose --column or columns.functions names the function"
            )


def drop_column(work: Work, given: str, sources: Sequence[str]) -> int:
    """Delete a function's values, in some sources or in all, and return how many frames had some."""
    functions = stored_functions(work.state)
    name = _stored_name(functions, given)
    place = f"{PLACE}/{name}"
    if sources:
        wanted = list(work.catalogue.chosen_sources(sources))
        with work.writer.transaction():
            delete_source_rows(work, wanted, place=place, due_again=True)
    else:
        work.commit(drop=work.state.of_kind(place))
    remaining = sum(file.counts["rows"] for file in work.state.of_kind(place))
    return functions[name].frames - remaining


def _stored_name(functions: Mapping[str, StoredFunction], given: str) -> str:
    """Return which stored function a NAME or FILE.py:NAME means, without loading the file."""
    name = given.rpartition(":")[2]
    with_that_origin = [function.name for function in functions.values() if function.origin == os.path.basename(given)]
    if len(with_that_origin) == 1:  # `column(name=...)` may have given it another name
        return with_that_origin[0]
    if name in functions:
        return name
    for function in functions.values():
        if name in function.types:
            raise UsageError(f"{name} is one of the columns of {function.name}; drop that to delete them all")
    raise UsageError(f"this store has no column {name}; it has {', '.join(functions) or 'none'}")


def _compare_with_stored(work: Work, function: UserFunction, stored: StoredFunction) -> None:
    """Say if the stored values are from another version or other code. Refuse to replace or add to a stranger's."""
    version = function.options.version
    dropping = f"`flobject compute {stored.name} --drop` deletes the stored values"
    are_digests_known = bool(function.code_digest and stored.code_digests)
    is_new_code = are_digests_known and function.code_digest not in stored.code_digests
    if is_new_code and _short_module_name(function.origin) != _short_module_name(stored.origin):
        raise UsageError(
            f"the name {function.name} is taken by {stored.origin}, which has other code; "
            f"rename this function, or else {dropping}"
        )
    if version.isdecimal() and stored.version.isdecimal() and int(version) < int(stored.version):
        raise UsageError(
            f"this is version {version} of {function.name}, and the store has version {stored.version}; "
            f"use the newer code, or else {dropping}"
        )
    if version != stored.version:
        work.progress.note(
            f"{function.name}: version {version} starts again. The values of version "
            f"{stored.version}, for {stored.frames:,} frames, are deleted when its first are stored"
        )
    elif are_digests_known and stored.code_digests != {function.code_digest}:
        work.progress.note(
            f"{function.name}: its code has changed, but not its version, so the values that the earlier code gave "
            "are kept; change the version to compute them again"
        )


def _short_module_name(origin: str) -> str:
    """Return "colours" for both "colours.py:greenness" and "tools.colours:greenness"."""
    return origin.rpartition(":")[0].removesuffix(".py").rpartition(".")[2]
