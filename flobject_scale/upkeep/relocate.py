"""Pointing a store at sources that have moved, without reading them."""

from dataclasses import dataclass

from flobject_scale.cluster.work import Work
from flobject_scale.errors import UsageError
from flobject_scale.files.storage import absolute
from flobject_scale.ingest.inputs import find_again


@dataclass(frozen=True)
class Relocated:
    moved: int
    missing: list[str]  # the old names whose files are not at the new place, or have another size there


def relocate(work: Work, old: str, new: str) -> Relocated:
    """Rename a file, or all below a folder or prefix. A file at the new place is taken for the same if its size is."""
    old, new, catalogue = absolute(old), absolute(new), work.catalogue

    def renamed(name: str) -> str:
        return new + name[len(old) :] if name == old or name.startswith(f"{old}/") else name

    names = [name for name in catalogue.names_below(old) if renamed(name) != name]
    rows = catalogue.names.get_many(names) | {
        r.name: r for r in catalogue.paired_names() if renamed(r.partner) != r.partner
    }
    if not rows:
        raise UsageError(f"this store has no source in {old}; name it as `flobject search` does")
    there = find_again(((renamed(r.name), r.kind, renamed(r.partner)) for r in rows.values()), work.settings.source)
    taken = catalogue.names.get_many(renamed(name) for name in rows if renamed(name) not in rows)
    moved = {}
    for row, found in zip(rows.values(), there, strict=True):
        sizes = [int(version.partition("-")[0]) for version in row.version.split("+") if version]
        is_same = found.version and (not sizes or sizes == [file.size for file in found.files])
        if is_same and taken.get(found.file.uri, row).source_id == row.source_id:
            fields = found.as_name().model_dump(
                include={"name", "partner", "gone", *["version", "ctime"] * bool(sizes)}
            )
            moved[row.name] = row.model_copy(update=fields)
    if not moved:
        raise UsageError(f"none of the {len(rows):,} files of {old} is in {new} at the same size; check both paths")
    sources = catalogue.sources.get_many(row.source_id for row in moved.values()).values()
    renamed_sources = [
        each.named(moved[name].name if name in moved else name for name in each.names) for each in sources
    ]
    work.commit(put=[*renamed_sources, *moved.values()], delete=[rows[name] for name in moved])
    return Relocated(len(moved), sorted(rows.keys() - moved.keys()))
