"""Pointing a store at sources that have moved."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from flobject_scale.errors import UnavailableError, UsageError
from flobject_scale.files.storage import absolute
from flobject_scale.ingest.identity.identifying import learn_digests
from flobject_scale.ingest.listing.inputs import Input, find_again
from flobject_scale.settings import Access
from flobject_scale.stages.work import Work
from flobject_scale.store.digests import first_block_of, first_file, second_file
from flobject_scale.store.entries import Name, Source
from flobject_scale.store.originals import FileState, compare_content

_READERS = 4


@dataclass(frozen=True)
class Relocated:
    moved: int
    missing: list[str]  # the old names that stay, as their files are not at the new place
    different: list[str]  # those of them that have other content there
    unproven: list[str]  # and those that the store has no digest to compare with


def relocate(work: Work, old: str, new: str, *, check: bool) -> Relocated:
    """Rename a file, or all below a folder or prefix. Without `check`, a file of the same size counts as the same."""
    old = absolute(old)
    new = absolute(new)

    def renamed(name: str) -> str:
        return new + name[len(old) :] if name == old or name.startswith(f"{old}/") else name

    names = {name for name in work.catalogue.names_below(old) if renamed(name) != name}
    names |= {row.name for row in work.catalogue.paired_names() if renamed(row.partner) != row.partner}
    if not names:
        raise UsageError(f"this store has no source in {old}; name it as `flobject search` does")
    if check:  # a source may lack its digest, and the old place may still have its file
        sources = work.catalogue.sources.get_many(work.catalogue.source_ids(names)).values()
        learn_digests(work, [source for source in sources if not source.key_frames_only])

    rows = list(work.catalogue.names.get_many(names).values())
    there = list(find_again(((renamed(r.name), r.kind, renamed(r.partner)) for r in rows), work.settings.source))
    states = _compare_all(work, rows, there, check)
    taken = work.catalogue.names.get_many(renamed(name) for name in names if renamed(name) not in names)
    moved = {}
    different = []
    unproven = []
    for row, found, state in zip(rows, there, states, strict=True):
        is_taken = taken.get(found.file.uri, row).source_id != row.source_id
        if state is FileState.DIFFERENT or (is_taken and found.version):
            different.append(row.name)
        elif state is FileState.UNPROVEN and row.frames and not row.refused:
            unproven.append(row.name)
        elif state in (FileState.SAME, FileState.UNPROVEN):
            moved[row.name] = _moved(row, found, state)
    if not moved and unproven:
        raise UsageError(
            f"the store has no digests to compare {len(unproven):,} of the files in {new} with; "
            "if you are sure that they are the same, add --no-check"
        )
    if not moved:
        raise UsageError(f"none of the {len(rows):,} files of {old} is in {new} with its content; check both paths")

    sources = work.catalogue.sources.get_many(row.source_id for row in moved.values()).values()
    renamed_sources = [
        source.named(moved[name].name if name in moved else name for name in source.names) for source in sources
    ]
    work.commit(put=[*renamed_sources, *moved.values()], delete=[row for row in rows if row.name in moved])
    return Relocated(len(moved), sorted(names - moved.keys()), sorted(different), sorted(unproven))


def _compare_all(work: Work, rows: list[Name], there: list[Input], check: bool) -> list[FileState]:
    sources = work.catalogue.sources.get_many(row.source_id for row in rows)
    compare = partial(_compare, access=work.settings.source, check=check)
    states = []
    with work.progress.task("compare", len(rows), "files") as advance, ThreadPoolExecutor(_READERS) as readers:
        for state in readers.map(compare, rows, (sources.get(row.source_id) for row in rows), there):
            states.append(state)
            advance(1)
    return states


def _compare(row: Name, source: Source | None, found: Input, *, access: Access, check: bool) -> FileState:
    """Compare the file at the new place, or both files of a pair, with what a name's row was made from."""
    if not found.version:
        return FileState.MISSING
    sizes = [int(version.partition("-")[0]) for version in row.version.split("+") if version]
    if sizes and sizes != [file.size for file in found.files]:
        return FileState.DIFFERENT
    if not check or (found.version == row.version and row.ctime in (0, found.ctime)):
        return FileState.SAME
    if source is None or row.refused or not first_block_of(source.content):
        return FileState.UNPROVEN
    keyed_files = zip(found.files, (first_file(source.content), second_file(source.content)), strict=False)
    try:
        states = {compare_content(file, key, source.spots, access) for file, key in keyed_files}
    except UnavailableError:
        return FileState.UNREACHABLE
    if FileState.DIFFERENT in states:
        return FileState.DIFFERENT
    # A run, too, knows a key-frame source that has moved by its samples.
    return FileState.SAME if states == {FileState.SAME} or source.spots else FileState.UNPROVEN


def _moved(row: Name, found: Input, state: FileState) -> Name:
    """Return a name's row at the new place. Unless the file is proved the same, the next run takes it for changed."""
    fields = {"name", "partner", "gone"}
    if row.version and state is FileState.SAME:
        fields |= {"version", "ctime"}
    return row.model_copy(update=found.as_name().model_dump(include=fields))
