"""Reviewing one batch of linked sources: which comparisons it still needs, or else which pairs follow from it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.copies.duplicates.batches import Batch
from flobject_scale.copies.duplicates.evidence import Evidence
from flobject_scale.copies.duplicates.keeping import CopyGroups
from flobject_scale.copies.duplicates.measuring import Job
from flobject_scale.copies.duplicates.pairs import GROUP_NAME, pairs_of
from flobject_scale.copies.duplicates.spans import Pair
from flobject_scale.media.comparison.alignment import FileAlignment
from flobject_scale.stages.table import Context
from flobject_scale.store.copy_tables import DUPLICATES
from flobject_scale.store.entries import Source

_PIXELS_PER_SECOND = 100e6  # that one core compares, roughly
_FRAMES_PER_STILL = 10  # that cost as much to compare as one still
_LEAST_SECONDS = 0.2  # for a pair, as both files have to be opened

PAIRS = DUPLICATES.append(pa.field(GROUP_NAME, pa.string()))


class Review(NamedTuple):
    batch: int
    due: list[Job]
    pairs: pa.Table | None  # once nothing is due. It has the columns of `PAIRS`
    are_files_readable: bool  # a file that has been deleted does not count as unreadable
    gone: Sequence[Source] = ()  # whose files the reviewing machine did not find


def review(context: Context, batch: Batch) -> Review:
    """Look at a batch's files, and return the comparisons to make next. Their results decide what follows them."""
    evidence = _evidence_of(context, batch)
    due = CopyGroups(evidence).due(batch.failed)
    jobs = [_job(evidence, batch.number, pair, alignment) for pair, alignment in due.items()]
    pairs = None if jobs else pa.Table.from_pylist(pairs_of(evidence), PAIRS)
    are_files_readable = all(merit.is_readable or merit.is_gone for merit in evidence.merits.values())
    gone = [evidence.sources[source_id] for source_id, merit in evidence.merits.items() if merit.is_gone]
    return Review(batch.number, jobs, pairs, are_files_readable, gone)


def known_pairs(context: Context, batches: Iterable[Batch]) -> pa.Table:
    """Return the table of pairs that follows from some batches, with no further comparison."""
    return joined_pairs(pa.Table.from_pylist(pairs_of(_evidence_of(context, batch)), PAIRS) for batch in batches)


def joined_pairs(parts: Iterable[pa.Table]) -> pa.Table:
    """Join batches' pairs into one table: whole copies group by group, and then partial copies."""
    pairs = pa.concat_tables([PAIRS.empty_table(), *parts]).combine_chunks()
    keys = [(name, "ascending") for name in (GROUP_NAME, "a", "b", "a_start")]
    return pairs.take(pc.sort_indices(pairs, keys)).drop_columns(GROUP_NAME)  # nulls sort last


def _evidence_of(context: Context, batch: Batch) -> Evidence:
    return Evidence.of(context.catalogue, batch.links, batch.comparisons, batch.preferred, context.settings.source)


def _job(evidence: Evidence, batch: int, pair: Pair, alignment: FileAlignment) -> Job:
    """Return the job of comparing two sources whose files can be read."""
    first, second = (evidence.sources[source_id] for source_id in pair)
    first_file, second_file = (evidence.merits[source_id].file for source_id in pair)
    assert first_file
    assert second_file
    length = evidence.lengths[first.source_id] if first.kind == "video" else None
    seconds = _LEAST_SECONDS + (_pixels(first) + _pixels(second)) / _PIXELS_PER_SECOND
    return Job(batch, pair, (first_file, second_file), alignment, length, seconds)


def _pixels(source: Source) -> float:
    """Estimate the cost of comparing a source, as the number of pixels in all of its frames."""
    frames = (source.duration or 0) * (source.rate or 0) if source.kind == "video" else _FRAMES_PER_STILL
    return (source.width or 0) * (source.height or 0) * frames
