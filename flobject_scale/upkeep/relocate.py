"""Pointing a store at sources that have moved."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from flobject_scale.errors import UnavailableError, UsageError
from flobject_scale.files.storage import absolute
from flobject_scale.ingest.identity.identifying import learn_digests
from flobject_scale.ingest.listing.inputs import Input, find_inputs
from flobject_scale.settings import Access
from flobject_scale.stages.work import Work
from flobject_scale.store.digests import first_block_of, first_file, second_file
from flobject_scale.store.entries import Name, Source
from flobject_scale.store.originals import FileState, compare_content

_READERS = 4


@dataclass(frozen=True)
class Relocated:
    """What `relocate` did."""

    moved: int
    missing: list[str]  # the old names that stay, as their files are not at the new place
    different: list[str]  # those of them that have other content there
    unproven: list[str]  # and those that the store has no digest to compare with


def relocate(work: Work, old: str, new: str, *, check: bool) -> Relocated:
    """Point the names at or below `old` to the same paths below `new`, wherever the file there has the same content.

    Without `check`, a file of the same size counts as the same.
    """
    old = absolute(old)
    new = absolute(new)

    def renamed(name: str) -> str:
        """Return a name with `old` replaced by `new`, or as it is if it lies elsewhere."""
        return new + name[len(old) :] if name == old or name.startswith(f"{old}/") else name

    names = {name for name in work.catalogue.names_below(old) if renamed(name) != name}
    names |= {row.name for row in work.catalogue.paired_names() if renamed(row.partner) != row.partner}
    if not names:
        raise UsageError(f"this store has no source in {old}; name it as `flobject search` does")
    if check:  # first complete any partial content keys from the old files, if those are still there
        sources = work.catalogue.sources.get_many(work.catalogue.source_ids(names)).values()
        learn_digests(work, [source for source in sources if not source.key_frames_only])

    rows = list(work.catalogue.names.get_many(names).values())
    targets = find_inputs([(renamed(row.name), row.kind, renamed(row.partner)) for row in rows], work.settings.source)
    states = _compare_all(work, rows, targets, check)
    # The store may already have a row at a new name. If that is of another source, the move must not overwrite it.
    occupants = work.catalogue.names.get_many(renamed(name) for name in names if renamed(name) not in names)
    moved = {}  # new rows, by the old name
    different = []
    unproven = []
    for row, target, state in zip(rows, targets, states, strict=True):
        has_other_source = occupants.get(target.file.uri, row).source_id != row.source_id
        if state is FileState.DIFFERENT or (has_other_source and target.version):
            different.append(row.name)
        elif state is FileState.UNPROVEN and row.frames and not row.refused:
            unproven.append(row.name)
        elif state in (FileState.SAME, FileState.UNPROVEN):
            moved[row.name] = _moved_row(row, target, state)
    if not moved and unproven:
        raise UsageError(
            f"the store has no digests to compare {len(unproven):,} of the files in {new} with; "
            "if you are sure that they are the same, add --no-check"
        )
    if not moved:
        raise UsageError(f"none of the {len(rows):,} files of {old} is in {new} with its content; check both paths")
    _commit_moves(work, moved)
    return Relocated(len(moved), sorted(names - moved.keys()), sorted(different), sorted(unproven))


def _commit_moves(work: Work, moved: dict[str, Name]) -> None:
    """Replace old names by their new rows, in the names table and in their sources."""
    sources = []
    for source in work.catalogue.sources.get_many(row.source_id for row in moved.values()).values():
        sources.append(source.named(moved[name].name if name in moved else name for name in source.names))
    work.commit(put=[*sources, *moved.values()], delete=[Name(name=name) for name in moved])


def _compare_all(work: Work, rows: list[Name], targets: list[Input], check: bool) -> list[FileState]:
    """Compare each name's row with the input at its new place, on a few threads."""
    sources = work.catalogue.sources.get_many(row.source_id for row in rows)
    compare = partial(_compare, access=work.settings.source, check=check)
    states = []
    with work.progress.task("compare", len(rows), "files") as advance, ThreadPoolExecutor(_READERS) as readers:
        for state in readers.map(compare, rows, (sources.get(row.source_id) for row in rows), targets):
            states.append(state)
            advance(1)
    return states


def _compare(row: Name, source: Source | None, target: Input, *, access: Access, check: bool) -> FileState:
    """Compare the file at the new place, or both files of a pair, with what a name's row was made from.

    `target` is what is at the new place. Without `check`, equal sizes are enough. With it, the files are hashed, unless
    their versions and change times are as recorded.
    """
    if not target.version:
        return FileState.MISSING
    # Each file's version starts with its size.
    sizes = [int(version.partition("-")[0]) for version in row.version.split("+") if version]
    if sizes and sizes != [file.size for file in target.files]:
        return FileState.DIFFERENT
    if not check or (target.version == row.version and row.ctime in (0, target.ctime)):
        return FileState.SAME
    if source is None or row.refused or not first_block_of(source.content):
        return FileState.UNPROVEN
    keyed_files = zip(target.files, (first_file(source.content), second_file(source.content)), strict=False)
    try:
        states = {compare_content(file, key, source.spots, access) for file, key in keyed_files}
    except UnavailableError:
        return FileState.UNREACHABLE
    if FileState.DIFFERENT in states:
        return FileState.DIFFERENT
    # Nothing differs. If the key is only partial, a sampled hash (`spots`) that has matched counts as proof.
    return FileState.SAME if states == {FileState.SAME} or source.spots else FileState.UNPROVEN


def _moved_row(row: Name, target: Input, state: FileState) -> Name:
    """Return a name's row at the new place. Unless the file is proved the same, the next run takes it for changed."""
    fields = {"name", "partner", "gone"}
    if row.version and state is FileState.SAME:
        fields |= {"version", "ctime"}
    return row.model_copy(update=target.as_name().model_dump(include=fields))
