"""A training set's card: the command that made it, what each step removed, and a contact sheet."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any

import pyarrow as pa

from flobject_scale.arguments import FILTERS
from flobject_scale.errors import MissingError, UsageError
from flobject_scale.export.funnel import EXAMPLES, Funnel, Step, examples_of
from flobject_scale.export.places import check_file
from flobject_scale.media import jpeg
from flobject_scale.media.contact_sheet import Section, contact_sheet
from flobject_scale.progress import clock, printable
from flobject_scale.search.browse import stored_image
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import Folder

CARD = "card.md"
SHEET = "card.jpg"
_TITLE = "# Clips exported by Flobject Scale"
_KEPT_EXAMPLES = 3 * EXAMPLES
_JPEG_QUALITY = 85
_IRREGULAR_OPTIONS = {"k": "-k", "objects": "--object"}


def check_room_for_card(out: Folder, store: Folder) -> None:
    """Raise if somebody else's file has the name of the card or of its contact sheet."""
    check_file(out, CARD, store, _TITLE.encode())
    sheet = f"{out.uri}/{SHEET}"
    if list(out.storage.find([f"{out.uri}/{CARD}", sheet])) == [sheet]:  # an export writes the card first
        raise UsageError(f"{sheet} exists, and this command did not write it; move it, or choose another folder")


def write_card(catalogue: Catalogue, out: Folder, command: str, funnel: Funnel, outcome: Sequence[str]) -> None:
    """Write the card and its contact sheet. `outcome` has lines about what the folder now holds."""
    lines = [_TITLE, "", f"Version {metadata.version('flobject-scale')} ran this command:", "", f"    {command}", ""]
    lines += [*(f"- {_as_text(line)}" for line in outcome), ""]
    lines += ["Each step works on what the steps above it left.", "", *_markdown_table(funnel.steps), ""]
    lines += ["Flags, groups' names and tags are model-labelled. The footage keeps its owners' terms.", ""]
    lines.append(f"![A stored frame of some kept clips, and of some that each step removed]({SHEET})")
    _write_if_changed(out, CARD, "".join(f"{line}\n" for line in lines).encode(errors="replace"))

    kept = examples_of(funnel.clips, range(len(funnel.clips)), _KEPT_EXAMPLES)
    sections = [_section(catalogue, "kept", kept)]
    sections += [_section(catalogue, f"removed: {name}", clips) for name, clips in funnel.rejected.items()]
    _write_if_changed(out, SHEET, jpeg.encode(contact_sheet(sections), _JPEG_QUALITY))


def command_for(options: Mapping[str, Any]) -> str:
    """Return the `export clips` command that has these options, which are named as in Python."""
    words = ["flobject", "export", "clips"]
    for name, value in options.items():
        option = f"--{FILTERS[name].option if name in FILTERS else name.replace('_', '-')}"
        option = _IRREGULAR_OPTIONS.get(name, option)
        for item in value if isinstance(value, list) else [value]:
            if item is True:
                words.append(option)
            elif item is not None and item is not False:
                words += [option, f"{item:.12g}" if isinstance(item, float) else str(item)]
    return printable(shlex.join(words))


def _write_if_changed(out: Folder, name: str, data: bytes) -> None:
    with suppress(MissingError):
        if out.read(name) == data:
            return
    out.write(name, data)


def _markdown_table(steps: Sequence[Step]) -> Iterator[str]:
    yield "| step | clips removed | hours removed | clips left | hours left |"
    yield "|---|--:|--:|--:|--:|"
    for step in steps:
        removed = f"{step.removed_clips:,} | {step.removed_hours:,.3f}"
        yield f"| {_as_text(step.name)} | {removed} | {step.clips:,} | {step.hours:,.3f} |"


def _as_text(text: str) -> str:
    """Escape all that Markdown would act on."""
    return re.sub(r"[\\`*_\[\]<>&|~$]", r"\\\g<0>", printable(text))


def _section(catalogue: Catalogue, heading: str, clips: pa.Table) -> Section:
    """Return a part of the contact sheet, with the middle stored frame of each clip."""
    rows = clips.select(["frame_id", "source", "start"]).drop_null().to_pylist()
    pictures = [jpeg.decode(stored_image(catalogue, row["frame_id"])) for row in rows]
    captions = [f"{clock(row['start'])} {row['source'].rpartition('/')[2]}" for row in rows]
    return Section(heading, pictures, captions)
