"""From filters and options to the table of clips that an export writes.

Its rows are like those of the shots table, but `start` and `end` are the clip's, and only a whole shot has `begins`.
`shot` identifies the shot that a clip lies in, and `score` is a hit's. A span that lies in no shot of the store has
only its source and times.
"""

import math
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.arguments import Filters, ranges_in
from flobject_scale.export.clip_options import ClipOptions
from flobject_scale.export.funnel import Funnel
from flobject_scale.export.ranking import Ranking
from flobject_scale.export.sampling import sample_of
from flobject_scale.export.scenes import scene_vectors
from flobject_scale.export.selection import Selection, bounds_of
from flobject_scale.export.splitting import Split
from flobject_scale.settings import Access
from flobject_scale.shots.choosing import Shot, ShotChooser, Span, sorted_shots
from flobject_scale.shots.table import SHOTS, stored_shots
from flobject_scale.shots.windows import SLACK, ShotsBySource, excerpt_of, windows_of
from flobject_scale.stages.table import Row
from flobject_scale.store.catalogue import Catalogue

_CLIPS = pa.schema([*SHOTS, ("shot", pa.string()), ("score", pa.float64())])


class ChosenClips(NamedTuple):
    """The clips that one command wants in a folder."""

    key: str  # of its selection, whose earlier clips they replace
    table: pa.Table
    is_complete: bool  # False if the earlier clips must stay


def choose_clips(
    catalogue: Catalogue, access: Access, selection: Selection, filters: Filters, options: ClipOptions
) -> Funnel:
    """Make clips of the selection's spans, or else of the store's shots, and narrow them down."""
    ranking = Ranking(catalogue, options.rank_by)  # first, to report a bad expression at once
    if options.window:
        chooser = ShotChooser(catalogue, filters | {"start": None, "end": None}, access)
        funnel = _footage(catalogue, selection, chooser, options)
        _divide(funnel, options.window, options.stride or options.window, filters)
    else:
        chooser = ShotChooser(catalogue, filters, access, clean=options.clean)
        funnel = _footage(catalogue, selection, chooser, options)
    for name, keep in chooser.steps().items():
        funnel.narrow(name, keep)
    if options.clean and not options.window and selection.spans is None:
        funnel.narrow("--clean", _without_transitions)
    if options.per_shot:
        funnel.narrow(f"--per-shot {options.per_shot}", partial(ranking.best_of_each, "shot", options.per_shot))
    if options.per_source:
        keep = partial(ranking.best_of_each, "source_id", options.per_source)
        funnel.narrow(f"--per-source {options.per_source}", keep)
    seed = int(options.seed or 0)
    if options.shares:
        _split(funnel, catalogue, options.shares, seed)
    if options.sample:
        _sample(funnel, catalogue, options.sample, options.shares, seed, options.balance)
    return funnel


def _split(funnel: Funnel, catalogue: Catalogue, shares: dict[str, float], seed: int) -> None:
    """Give the clips the column `split`, and remove those that would put some footage on two sides."""
    split = Split.of_store(catalogue, shares, seed)
    funnel.side_names = list(shares)
    funnel.narrow("--split: sources with footage of two sides", split.without_clashes)
    funnel.narrow("--split: intros that another side keeps", split.without_intros)


def _sample(
    funnel: Funnel, catalogue: Catalogue, count: int, shares: dict[str, float], seed: int, balance: bool
) -> None:
    """Keep `count` of the clips, at random or evenly over scenes and sources."""
    name = f"--sample {count} --balance" if balance else f"--sample {count}"
    vectors_of = partial(scene_vectors, catalogue) if balance else None
    funnel.narrow(name, lambda clips: sample_of(clips, count, shares, seed, vectors_of))


def _footage(catalogue: Catalogue, selection: Selection, chooser: ShotChooser, options: ClipOptions) -> Funnel:
    """Start a funnel with the selection's spans, or else with all shots of the chosen sources."""
    if selection.spans is not None:
        return Funnel(selection.name, _excerpts(catalogue, selection.spans, options.clean))
    shots = stored_shots(catalogue, source_ids=chooser.source_ids, with_looks=bool(options.window))
    shots = shots.append_column("shot", shots["frame_id"]).append_column("score", pa.nulls(len(shots), pa.float64()))
    return Funnel(selection.name, sorted_shots(catalogue, shots))


def _divide(funnel: Funnel, window: float, stride: float, filters: Filters) -> None:
    """Replace the funnel's footage by its windows, which avoid transitions and keep within the filters' times."""
    funnel.narrow("transitions", _without_transitions)
    if times := ranges_in(filters).get("time"):
        name = " ".join(
            f"--{name} {time:g}" for name, time in zip(("start", "end"), times, strict=True) if math.isfinite(time)
        )
        funnel.narrow(name, lambda clips: _trimmed(clips, *times))
    is_long_enough = pc.field("end") - pc.field("start") >= window - SLACK
    funnel.narrow(f"shorter than {window:g} s", lambda clips: clips.filter(is_long_enough))
    funnel.replace(f"windows of {window:g} s", windows_of(funnel.clips, window, stride))


def _without_transitions(clips: pa.Table) -> pa.Table:
    clips = clips.filter(clips["clean_start"].is_valid())
    return _trimmed(clips, clips["clean_start"], clips["clean_end"])


def _trimmed(clips: pa.Table, start: float | pa.ChunkedArray, end: float | pa.ChunkedArray) -> pa.Table:
    """Cut the clips down to a range of time, or each to its own, and drop those of which nothing is left."""
    starts = pc.max_element_wise(clips["start"], start)
    ends = pc.min_element_wise(clips["end"], end)
    clips = clips.drop_columns(["start", "end"]).append_column("start", starts).append_column("end", ends)
    return clips.filter(pc.less(starts, ends))


def _excerpts(catalogue: Catalogue, spans: Iterable[Span], clean: bool) -> pa.Table:
    """Return a row for each distinct span, described by the shot that its middle lies in. Stills are left out."""
    spans = list(spans)
    shots = stored_shots(catalogue, source_ids={span.source_id for span in spans}, with_looks=True)
    by_source = ShotsBySource(shots.append_column("shot", shots["frame_id"]))
    rows: dict[tuple[str, float, float], Row] = {}
    for span in spans:
        start, end = bounds_of(span, clean)
        if start >= end:
            continue
        row = {"source": span.source, "source_id": span.source_id, "start": start, "end": end}
        row["score"] = getattr(span, "score", None)
        middle = (start + end) / 2
        shot = by_source.last_begun(span.source_id, middle)
        if shot and middle < shot["end"]:
            row = (shot if isinstance(span, Shot) else excerpt_of(shot, start, end)) | row
        rows.setdefault((span.source_id, start, end), row)
    return pa.Table.from_pylist(list(rows.values()), _CLIPS)
