"""A store's status, for people and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from flobject_scale.cli.show import show

if TYPE_CHECKING:
    from flobject_scale.ingest.tally import Intake
    from flobject_scale.upkeep.status import Status

StatusLine = tuple[str, str]  # a label, and the text beside it

_FEW = 10  # failed inputs of each kind that a batch command lists


def show_status(status: "Status", as_json: bool, intake: "Intake | None" = None, *, everything: bool = False) -> None:
    """Print what a store holds, after what a run took in. `everything` lists all failed inputs, not only a few."""
    record = asdict(status)
    rows = [*_content_rows(status), *_run_rows(status), *_trouble_rows(status, None if everything else _FEW)]
    if intake:
        record["inputs"] = asdict(intake)
        rows.insert(0, _intake_row(intake))
    show(record, (f"{label:<12}{text}" for label, text in rows), as_json)


def _intake_row(intake: "Intake") -> StatusLine:
    """Count the inputs that a run listed and processed, and any that it left out."""
    counts = {
        "failed": intake.failed,
        "known by their contents": intake.recognised,
        "excluded": intake.excluded,
        "other files passed over": intake.passed_over,
    }
    rest = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
    return "inputs", f"{intake.listed:,} listed, {intake.processed:,} processed{rest}"


def _content_rows(status: "Status") -> Iterator[StatusLine]:
    """Describe the sources, and all that has been made from them."""
    yield "sources", f"{status.videos:,} videos, {status.images:,} images"
    yield "frames", f"{status.frames:,}; {status.pairs:,} pairs, {status.moving_pairs:,} with independent motion"
    if status.features == "learned":
        yield "features", f"learned, from {status.settings['features.model']}"
    yield from _model_rows(status)
    yield from _index_rows(status)
    yield from _table_rows(status)
    yield "size", f"{status.bytes / 1e6:,.1f} MB"


def _model_rows(status: "Status") -> Iterator[StatusLine]:
    """Describe the vocabulary and the trained models."""
    words = status.vocabulary
    yield "vocabulary", "{words:,} words, from {sampled:,} of {frames:,} frames".format(**words) if words else "none"
    for name, model in status.models.items():
        text = "{method}, {topics} topics, {sweeps:,} sweeps on {pairs:,} of {available:,} pairs".format(**model)
        if model["perplexity"]:
            text += f", perplexity {model['perplexity']:,.0f}"
        yield "model", f"{name}: {text}"
        if not model["current"]:
            yield "", "it is of an earlier vocabulary, and `flobject train` replaces it"
    if not status.models:
        yield "model", "none"


def _index_rows(status: "Status") -> Iterator[StatusLine]:
    """Describe the scene index, and the index by text if there is one."""
    lacks = f"; it lacks {status.unindexed:,}, which `flobject index` adds" if status.unindexed else ""
    yield "index", f"{status.indexed:,} frames{lacks}"
    encoded = sum(part["frames"] for part in status.indexes.get("text", ()))
    if encoded:
        yield "text", f"{encoded:,} frames stand for their shots, by {status.settings['features.text_model']}"


def _table_rows(status: "Status") -> Iterator[StatusLine]:
    """Describe users' columns and the other derived tables, with the command that completes each."""
    for name, column in status.columns.items():
        types = ", ".join(f"{key} ({value_type or 'no value'})" for key, value_type in column.columns.items())
        yield "column", f"{name}, version {column.version}: {types or 'no value'}; {column.frames:,} frames"
        if column.behind:
            yield "", f"it is behind by {column.behind:,} frames, which `flobject compute {column.function}` adds"
    for table_name, table in status.tables.items():
        if table_name != "columns":  # users' columns are listed above
            lacks = "" if table.is_complete else f"; some shots may lack theirs, which `flobject {table.command}` adds"
            yield table_name, f"{table.rows:,} rows{lacks}"


def _run_rows(status: "Status") -> Iterator[StatusLine]:
    """Describe the last run's times, the runs that stopped, and any that is at work."""
    from flobject_scale.upkeep.status import ending_of

    timed_runs = [run for run in status.runs if run["seconds"]]
    if timed_runs:
        last = timed_runs[-1]
        stages = ", ".join(f"{stage} {seconds:,.1f} s" for stage, seconds in last["seconds"].items())
        yield "last run", stages if last["finished"] else f"{stages}; it did not finish"
    for run in status.unfinished_runs:
        yield "stopped", ending_of(run)
    if status.writer:
        yield "writer", status.writer


def _trouble_rows(status: "Status", most_listed: int | None) -> Iterator[StatusLine]:
    """Describe what needs attention. It names up to `most_listed` failed inputs of each kind, or with None all."""
    if status.unfinished:
        yield "unfinished", f"{status.unfinished:,} videos, which the next run completes"
    if status.key_frames_only:
        what = f"{status.key_frames_only:,} videos have only these, and approximate shots"
        yield "key frames", f"{what}; `{status.upgrade}` extracts them in full"
    if status.outdated:
        yield (
            "outdated",
            f"{status.outdated:,} sources are from an older extractor; `flobject run --refresh` renews them",
        )
    if status.outdated_shots:
        yield "outdated", "the shots are from an earlier release, which makes queries slow; run `flobject index` once"
    if status.gone:
        yield "gone", f"{status.gone:,} sources have no file any more; `flobject remove --gone` forgets them"
    if status.removed:
        yield "removed", f"{len(status.removed):,} sources, which runs leave out"
    for path in status.damaged:
        yield "damaged", path
    for label, troubles in (
        ("quarantined", status.quarantined),
        ("partial", status.partial),
        ("skipped", status.skipped),
    ):
        for trouble in troubles[:most_listed]:
            yield label, f"{trouble.source}: {trouble.reason}"
        if most_listed and len(troubles) > most_listed:
            yield label, f"and {len(troubles) - most_listed:,} more, which `flobject status` lists"
