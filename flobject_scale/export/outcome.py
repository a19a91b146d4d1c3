"""What an export of clips did."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from flobject_scale.export.folder import Row
from flobject_scale.export.funnel import Step
from flobject_scale.export.manifest import SHARD


@dataclass(frozen=True)
class Failure:
    """How many clips of one source failed for one reason."""

    source: str
    reason: str
    clips: int


@dataclass(frozen=True)
class Side:
    """How much one side of a split has, or a whole set of shards that is not split."""

    name: str | None
    clips: int
    hours: float
    shards: int


@dataclass
class ExportedClips:
    """What an export did, in numbers of clips."""

    written: int = 0
    kept: int = 0  # that were there already
    failed: list[Failure] = field(default_factory=list)
    removed: int = 0  # that were stale
    others: int = 0  # in the folder, from other selections or stores
    splits: list[Side] = field(default_factory=list)  # none for MP4 files without a split
    is_unfinished: bool = False  # the shards were left as they were, since a failure would have cost them good clips
    steps: list[Step] = field(default_factory=list, compare=False)  # what each filter removed

    def summary(self, out: str) -> Iterator[str]:
        """Yield a line about what the export did, and one for each side of its split and each source that failed."""
        parts = [f"wrote {self.written:,} clips to {out}"]
        if self.kept:
            parts.append(f"{self.kept:,} were there already")
        if self.removed:
            parts.append(f"deleted {self.removed:,} stale ones")
        if self.others:
            parts.append(f"the folder also has {self.others:,} from other exports")
        yield "; ".join(parts)
        if self.is_unfinished:
            yield "the shards are as they were, since they would lose clips to a failure; mend that, and export again"
        for side in self.splits:
            shards = f", in {side.shards:,} shard{'' if side.shards == 1 else 's'}" if side.shards else ""
            yield f"{side.name or 'in all'}: {side.clips:,} clips, {side.hours:,.3f} hours{shards}"
        for failure in self.failed:
            yield f"failed: {failure.clips:,} clips of {failure.source}: {failure.reason}"


def failures_of(failed: Iterable[tuple[Row, str]]) -> list[Failure]:
    """Count the clips that failed, each given with its reason, by source and reason."""
    counts = Counter((row["source"], reason) for row, reason in failed)
    return [Failure(source, reason, count) for (source, reason), count in sorted(counts.items())]


def sides_of(rows: Iterable[Row]) -> list[Side]:
    """Sum up by split the manifest's rows that have a split or a shard."""
    by_split = defaultdict[str, list[Row]](list)
    for row in rows:
        if row.get("split") or row.get(SHARD):
            by_split[row.get("split") or ""].append(row)
    return [
        Side(
            name=name or None,
            clips=len(clips),
            hours=sum(clip["end"] - clip["start"] for clip in clips) / 3600,
            shards=len({clip[SHARD] for clip in clips if SHARD in clip}),
        )
        for name, clips in sorted(by_split.items())
    ]
