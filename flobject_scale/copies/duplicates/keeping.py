"""The groups of whole copies, the comparisons that they still need, and the file of each that has all the others have.

A group of n files needs about n comparisons to be found, and n more for each file that is tried as the one to keep.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from flobject_scale.copies.duplicates.evidence import Evidence, Pair, ordered
from flobject_scale.copies.duplicates.losses import DAMAGED, DIFFERS, LESS_DETAIL
from flobject_scale.media.comparison.alignment import Alignment, TimeMap

KEPT = "has all that the others have"
GONE = "is gone"
NOT_COMPARED = "has not been compared in full"

_AS_GOOD = "is no better"
_UNREADABLE = "could not be read"
_NOT_THE_ORIGINAL = "may be the altered one"
_CLEAR_LEAD = 0.003


class Advice(NamedTuple):
    order: list[str]  # a group's sources, the best first
    keep: str | None
    reasons: dict[str, str]  # for each source


class Groups:
    """Whole copies are those that a comparison has found so or, until there is one, videos that links cover."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._merits = evidence.merits
        self._compared = DisjointSet(evidence.sources)  # by comparisons alone
        self._whole = DisjointSet(evidence.sources)
        self._aligned = defaultdict[str, dict[str, Alignment]](dict)
        self._lacks = defaultdict[str, dict[str, list[str]]](dict)  # of each source, beside each other one
        self._leads = defaultdict[str, dict[str, float]](dict)
        for (a, b), (alignment, verdict) in sorted(evidence.comparisons.items()):
            self._lacks[a][b], self._lacks[b][a] = verdict.lacks
            self._leads[a][b], self._leads[b][a] = verdict.lead, -verdict.lead
            if verdict.shared is not None:
                self._lacks[a][b] = self._lacks[b][a] = [DIFFERS]
                continue
            if verdict.is_altered and not any(verdict.lacks):
                self._lacks[a][b] = self._lacks[b][a] = [_NOT_THE_ORIGINAL]
            self._compared.merge(a, b)
            self._join(a, b, alignment)
        for pair in sorted(evidence.covered - evidence.comparisons.keys()):
            if not self._whole.connected(*pair):
                self._join(*pair, evidence.candidates[pair])

    def _join(self, a: str, b: str, alignment: Alignment) -> None:
        self._whole.merge(a, b)
        self._aligned[a][b] = alignment
        self._aligned[b][a] = alignment.inverse()

    def due(self, failed: Collection[Pair]) -> dict[Pair, Alignment]:
        """Return the comparisons to make next. Those that have failed are not tried again."""
        return dict(self._due_for_grouping(failed)) or dict(self._due_for_keeping(failed))

    def advice(self) -> Iterator[Advice]:
        """Yield each group's. A source with no whole copy is a group of its own."""
        for group in self._whole.subsets():
            present = self._present(group)
            keep = next(iter(self._contenders(present)), None)
            if keep and any(other not in self._lacks[keep] for other in present - {keep}):
                keep = None
            losses = {key: self._losses(key, present) for key in group}
            order = sorted(
                group, key=lambda key: (key != keep, key not in present, _harm(losses[key]), self._rank(key))
            )
            yield Advice(order, keep, {key: self._reason(key, keep, losses[key]) for key in group})

    def _due_for_grouping(self, failed: Collection[Pair]) -> Iterator[tuple[Pair, Alignment]]:
        """Yield a spanning forest of the candidates that would join two groups, with the likely keepers as its hubs."""
        forest = DisjointSet(self._compared[key] for key in self._evidence.sources)
        for pair in sorted(self._evidence.candidates, key=lambda pair: sorted(map(self._rank, pair))):
            if self._can_compare(pair, failed) and forest.merge(*(self._compared[key] for key in pair)):
                yield pair, self._evidence.candidates[pair]

    def _due_for_keeping(self, failed: Collection[Pair]) -> Iterator[tuple[Pair, Alignment]]:
        for group in self._whole.subsets():
            present = self._present(group)
            for contender in self._contenders(present)[:1]:
                for other, alignment in self._alignments_from(contender).items():
                    pair = ordered(contender, other)
                    if other != contender and self._can_compare(pair, failed):
                        yield pair, alignment if pair[0] == contender else alignment.inverse()

    def _can_compare(self, pair: Pair, failed: Collection[Pair]) -> bool:
        is_new = pair not in self._evidence.comparisons and pair not in failed
        return is_new and all(self._merits[key].is_readable for key in pair)

    def _alignments_from(self, start: str) -> dict[str, Alignment]:
        """Return a source's relation to each of its group, along the shortest way there."""
        found = {start: Alignment(TimeMap(), np.eye(3))}
        queue = deque([start])
        while queue:
            here = queue.popleft()
            for other, alignment in self._aligned[here].items():
                if other not in found:
                    found[other] = found[here].then(alignment)
                    queue.append(other)
        return found

    def _present(self, group: set[str]) -> set[str]:
        return {key for key in group if not self._merits[key].is_gone}

    def _contenders(self, present: set[str]) -> list[str]:
        """Return the sources that may yet have all that the others have, the likeliest first."""
        if len(present) == 1:
            return list(present)
        beaten = {key for key in present if self._losses(key, present)}
        # One that is no better than a beaten source would be beaten too.
        equalled = {other for key in beaten for other, lacks in self._lacks[key].items() if not lacks}
        equalled -= {key for key in equalled if any(self._lacks[other][key] for other in self._lacks[key])}
        equalled -= {other for key in beaten if self._merits[key].is_damaged for other in self._lacks[key]}

        def likelihood(key: str) -> tuple:
            leads = [lead for other, lead in self._leads[key].items() if other in present and abs(lead) > _CLEAR_LEAD]
            trails = min(leads, default=0) < 0
            return not self._merits[key].is_preferred, trails, -max(leads, default=0), self._rank(key)

        return sorted(present - beaten - equalled, key=likelihood)

    def _losses(self, key: str, present: set[str]) -> list[str]:
        """Return all that a source is known to lack beside the others."""
        lacks = [phrase for other, own in sorted(self._lacks[key].items()) if other in present for phrase in own]
        return list(dict.fromkeys([DAMAGED, *lacks] if self._merits[key].is_damaged else lacks))

    def _rank(self, key: str) -> tuple:
        merit = self._merits[key]
        return merit.is_damaged, not merit.is_preferred, -merit.pixels, -merit.size, key

    def _reason(self, key: str, keep: str | None, losses: list[str]) -> str:
        merit = self._merits[key]
        if merit.is_gone:
            return GONE
        if key == keep:
            return KEPT
        if keep:
            return ", ".join(self._losses(key, {keep})) or _AS_GOOD
        if not merit.is_readable:
            return _UNREADABLE
        return ", ".join(losses) or (_AS_GOOD if self._lacks[key] else NOT_COMPARED)


def _harm(losses: list[str]) -> tuple[int, int]:
    """Return a key that sorts lesser losses first. A softer picture is less of one than any other."""
    return sum(loss != LESS_DETAIL for loss in losses), len(losses)
