"""The shots table. A file covers a span of shards, and has all shots of some sources with frames there."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache, cached

from flobject_scale.cluster.work import Work, timed
from flobject_scale.frame_results import forget_results, merge_results
from flobject_scale.shots.joining import Part, Reading, parts_in, shots_from
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Shard, Source

SHOTS = pa.schema(
    [
        *((name, pa.string()) for name in ("source_id", "source")),
        *((name, pa.float64()) for name in ("start", "end")),
        ("begins", pa.string()),
        *((name, pa.float64()) for name in ("clean_start", "clean_end", "motion", "camera_motion", "object_motion")),
        ("flags", pa.list_(pa.string())),
        ("frame_id", pa.string()),
        ("parts", pa.list_(pa.float64())),
    ]
)

_SHARDS_A_FILE = 128
_SMALL_BYTES, _MOST_SMALL_FILES = 2**20, 16

Mapper = Callable[[Callable, Iterable], Iterable]


@timed("shots")
def update_shots(work: Work) -> None:
    """Add the shots of the shards that no file covers."""
    while run := next(_uncovered(work.catalogue), None):
        sources, shots = _shots_in(work.catalogue, run, work.pool.map)
        span = run[0].first, run[-1].span[1]
        with work.writer.transaction():
            files = work.state.of_kind("shots")
            work.commit(
                drop=[file for file in files if file.span and span[0] <= file.span[0] < file.span[1] <= span[1]]
            )
            forget_shots(work, sources)
            data = tables.encoded(shots, row_group=None)
            work.commit([work.outbox.put("shots", "parquet", data, span=span, counts={"rows": len(shots)})])
    if sum(file.size < _SMALL_BYTES for file in work.state.of_kind("shots")) > _MOST_SMALL_FILES:
        merge_results(work, "shots")


def forget_shots(work: Work, sources: Sequence[Source]) -> None:
    forget_results(work, sources, work.state.of_kind("shots"))


def stored_shots(catalogue: Catalogue, condition: pc.Expression, serials: Sequence[int] | None = None) -> pa.Table:
    """Return the shots that pass, of the sources in some shards or all. Those that no file has yet are worked out."""
    fresh, parts = _not_yet_stored(catalogue), []
    redone = pc.unique(fresh["source_id"])
    for file in catalogue.state.of_kind("shots"):
        if serials is None or file.covers_any(serials):
            parts.append(tables.read(catalogue.folder, file).filter(condition & ~pc.field("source_id").isin(redone)))
    return pa.concat_tables([*parts, fresh.filter(condition)])


@cached(LRUCache(1), key=lambda catalogue: (catalogue.folder, catalogue.state.length, catalogue.total("checksum")))
def _not_yet_stored(catalogue: Catalogue) -> pa.Table:
    shards = [shard for run in _uncovered(catalogue) for shard in run]
    return _shots_in(catalogue, shards, map)[1] if shards else SHOTS.empty_table()


def _uncovered(catalogue: Catalogue) -> Iterator[list[Shard]]:
    """Yield runs of neighbouring shards that lie within no file's span."""
    spans, position = [file.span for file in catalogue.state.of_kind("shots") if file.span], 0

    def covered_up_to(shard: Shard) -> int:
        return max((stop for start, stop in spans if start <= shard.first and shard.span[1] <= stop), default=0)

    while first := next(catalogue.shards.rows(Shard.key_of(position)), None):
        run = []
        for shard in islice(catalogue.shards.rows(first.last), _SHARDS_A_FILE):
            if stop := covered_up_to(shard):
                position = stop
                break
            run.append(shard)
            position = shard.span[1]
        if run:
            yield run


def _shots_in(catalogue: Catalogue, shards: Sequence[Shard], mapped: Mapper) -> tuple[list[Source], pa.Table]:
    """Return the videos that have frames in some shards, and all of their shots."""
    parts = defaultdict[str, list[Part]](list)

    def read(readings: list[Reading]) -> None:
        for found in mapped(parts_in, readings) if readings else ():
            for key, own in found.items():
                parts[key] += own

    read([Reading(catalogue.folder, shard) for shard in shards])
    sources, done = [each for _, each in sorted(catalogue.sources.get_many(parts).items())], {s.last for s in shards}
    long = [source for source in sources if len(source.serials) > 1]
    others = (shard for shard in catalogue.shards_of(long) if shard.last not in done)
    read([Reading(catalogue.folder, shard, [source.source_id for source in long]) for shard in others])
    rows = [row for source in sources for row in shots_from(parts[source.source_id], source)]
    return sources, pa.Table.from_pylist(rows, SHOTS)
