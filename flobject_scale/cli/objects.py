"""Objects across the corpus."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from flobject_scale.cli.options import AsJson, DryRun, EveryFrame, SomeSources, with_store, with_store_and_workers
from flobject_scale.cli.show import show
from flobject_scale.errors import UsageError

if TYPE_CHECKING:
    from flobject_scale.api.store import Store
    from flobject_scale.objects.groups import Group

app = Typer()


@app.command()
@with_store_and_workers
def discover(
    store: "Store",
    sources: SomeSources = None,
    every_frame: EveryFrame = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Find the objects of each shot, and group them by kind."""
    result = store.discover(sources or (), every_frame=every_frame, dry_run=dry_run)
    outcome = "are due" if dry_run else "were searched for objects; `flobject groups` lists their kinds"
    show(asdict(result), [f"{result.frames:,} frames {outcome}"], as_json)


@app.command()
@with_store
def groups(
    store: "Store",
    ids: Annotated[list[int] | None, Argument(metavar="[GROUP...]", help="The groups to name, hide or show.")] = None,
    name: Annotated[str | None, Option(help="A label for `search --label`; an empty one takes it away.")] = None,
    hide: Annotated[
        bool | None, Option("--hide/--show", help="Leave them out of searches, exports and the report.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the groups of discovered objects and tracks, or name or hide some."""
    if name is not None or hide is not None:
        if not ids:
            raise UsageError("say which groups, as in `flobject groups 3 7 --name car`")
        store.edit_groups(ids, name=name, hidden=hide)
    shown = [group for group in store.groups() if not ids or group.id in ids]
    lines = _group_lines(shown, ids or []) or ["none; `flobject discover` and `flobject track` find them"]
    show({"groups": list(map(asdict, shown))}, lines, as_json)


def _group_lines(groups: list["Group"], asked_ids: list[int]) -> list[str]:
    """Return a table of groups. For each one that was asked for, add its best member, or say that it has none."""
    cells: list[tuple[object, ...]] = [("group", "objects", "tracks", "sources", "name")]
    cells += ((group.id, group.objects, group.tracks, group.sources, _title(group)) for group in groups)
    lines = ["{:>5}{:>9}{:>8}{:>9}  {}".format(*row) for row in cells] if groups else []
    empty_ids = set(asked_ids) - {group.id for group in groups}
    lines += (f"group {number} has no objects or tracks" for number in sorted(empty_ids))
    if any(group.guess and not group.name for group in groups):
        lines.append("? the model's guess, which is no label until you give it with --name")
    if asked_ids:
        lines += (f"group {group.id}'s best example, for `search --object`: {group.examples[0]}" for group in groups)
    return lines


def _title(group: "Group") -> str:
    """Return a group's name, or else the model's guess with a question mark, and say if it is hidden."""
    title = group.name
    if not title and group.guess:
        title = f"{group.guess}?"
    return f"{title} (hidden)" if group.hidden else title
