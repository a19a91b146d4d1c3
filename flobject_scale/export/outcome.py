"""What an export of clips did."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from flobject_scale.export.folder import Row
from flobject_scale.export.funnel import Step


@dataclass(frozen=True)
class Failure:
    """How many clips of one source failed for one reason."""

    source: str
    reason: str
    clips: int


@dataclass
class ExportedClips:
    """What an export did, in numbers of clips."""

    written: int = 0
    kept: int = 0  # that were there already
    failed: list[Failure] = field(default_factory=list)
    removed: int = 0  # that were stale
    others: int = 0  # in the folder, from other selections or stores
    shards: dict[str, int] = field(default_factory=dict)  # how many each side has; "" is that of a set with no split
    is_unfinished: bool = False  # the shards were left as they were, since a failure would have cost them good clips
    steps: list[Step] = field(default_factory=list, compare=False)  # what each filter removed

    def summary(self, out: str) -> Iterator[str]:
        """Yield lines about what the export did, with one for each source that failed."""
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
        yield from self._shards_and_failures()

    def contents(self) -> Iterator[str]:
        """Yield lines about what the folder now holds, which a repeat of the export leaves the same."""
        others = f", and {self.others:,} from other exports" if self.others else ""
        yield f"the folder has {self.written + self.kept:,} clips from this command{others}"
        yield from self._shards_and_failures()

    def _shards_and_failures(self) -> Iterator[str]:
        if self.shards:
            by_side = ", ".join(f"{count:,} in {side}" for side, count in self.shards.items() if side)
            yield f"shards: {by_side or format(self.shards[''], ',')}"
        for failure in self.failed:
            yield f"failed: {failure.clips:,} clips of {failure.source}: {failure.reason}"


def failures_of(failed: Iterable[tuple[Row, str]]) -> list[Failure]:
    """Count the clips that failed, each given with its reason, by source and reason."""
    counts = Counter((row["source"], reason) for row, reason in failed)
    return [Failure(source, reason, count) for (source, reason), count in sorted(counts.items())]
