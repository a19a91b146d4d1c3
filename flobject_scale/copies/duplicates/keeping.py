"""Group the whole copies, plan the comparisons that they still need, and choose the file of each group to keep.

A group of n files needs about n comparisons to be found, and n more for each file that is tried as the one to keep.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from flobject_scale.copies.duplicates.detail_losses import LESS_DETAIL
from flobject_scale.copies.duplicates.evidence import Comparison, Evidence, ordered
from flobject_scale.copies.duplicates.losses import DAMAGED, DIFFERS
from flobject_scale.copies.duplicates.spans import Pair
from flobject_scale.media.comparison.alignment import FileAlignment, TimeMap

KEPT = "has all that the others have"
GONE = "is gone"
NOT_COMPARED = "has not been compared in full"

_NO_BETTER = "is no better"
_UNREADABLE = "could not be read"
_NOT_THE_ORIGINAL = "may be the altered one"
_CLEAR_LEAD = 0.003  # a smaller `Verdict.lead` is a tie


class Advice(NamedTuple):
    """What to do with one group of whole copies. Sources are given by id."""

    best_first: list[str]
    keep: str | None  # the source that has all that the others have, if one does
    reasons: dict[str, str]  # why each source is kept or not


class CopyGroups:
    """The groups of whole copies. Two sources are in one if a comparison says so or, until then, a link covers both."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._merits = evidence.merits
        self._groups = DisjointSet(evidence.sources)
        self._confirmed_groups = DisjointSet(evidence.sources)  # by comparisons alone
        # In these three, [a][b] is about source a beside source b.
        self._alignments = defaultdict[str, dict[str, FileAlignment]](dict)
        self._lacks = defaultdict[str, dict[str, list[str]]](dict)
        self._leads = defaultdict[str, dict[str, float]](dict)
        for (a, b), comparison in sorted(evidence.comparisons.items()):
            self._add_comparison(a, b, comparison)
        for (a, b), copies in evidence.likely_copies.items():
            if copies.is_fully_linked and (a, b) not in evidence.comparisons and not self._groups.connected(a, b):
                self._join(a, b, copies.alignment)

    def _add_comparison(self, a: str, b: str, comparison: Comparison) -> None:
        """Record what each of two sources lacks, and put them in one group if they show the same footage.

        A lead is positive for the source with more energy of detail.
        """
        verdict = comparison.verdict
        self._leads[a][b] = verdict.lead
        self._leads[b][a] = -verdict.lead
        if not comparison.is_same_footage:
            self._lacks[a][b] = self._lacks[b][a] = [DIFFERS]
            return
        if verdict.is_altered and not any(verdict.lacks):  # say, one is mirrored, and nothing tells which
            self._lacks[a][b] = self._lacks[b][a] = [_NOT_THE_ORIGINAL]
        else:
            self._lacks[a][b], self._lacks[b][a] = verdict.lacks
        self._confirmed_groups.merge(a, b)
        self._join(a, b, comparison.alignment)

    def _join(self, a: str, b: str, alignment: FileAlignment) -> None:
        """Merge two sources' groups, and record how the two are aligned."""
        self._groups.merge(a, b)
        self._alignments[a][b] = alignment
        self._alignments[b][a] = alignment.inverse()

    def due(self, failed: Collection[Pair]) -> dict[Pair, FileAlignment]:
        """Return the comparisons to make next: first those that confirm groups, then those that test a file to keep.

        Pairs that have `failed` are not tried again.
        """
        return dict(self._due_for_grouping(failed)) or dict(self._due_for_keeping(failed))

    def advice(self) -> Iterator[Advice]:
        """Yield the advice for each group. A source with no whole copy is a group of its own."""
        return map(self._advise, self._groups.subsets())

    def _advise(self, group: set[str]) -> Advice:
        """Choose a group's file to keep, rank its sources, and give a reason for each."""
        present = self._present(group)
        keep = self._best_contender(present)
        if keep:
            not_yet_compared = present - {keep} - self._lacks[keep].keys()
            if not_yet_compared:
                keep = None
        losses = {source_id: self._losses(source_id, present) for source_id in group}

        def order(source_id: str) -> tuple:
            """Sort the file to keep first and deleted files last, and the rest by how little they lack."""
            return source_id != keep, source_id not in present, _severity(losses[source_id]), self._rank(source_id)

        reasons = {source_id: self._reason(source_id, keep, losses[source_id]) for source_id in group}
        return Advice(sorted(group, key=order), keep, reasons)

    def _due_for_grouping(self, failed: Collection[Pair]) -> Iterator[tuple[Pair, FileAlignment]]:
        """Yield just enough pairs of likely copies to connect the confirmed groups: a spanning forest, by Kruskal.

        Pairs with a highly ranked source come first, since the file to keep must be compared with all others anyway.
        """
        confirmed = self._confirmed_groups
        likely_copies = self._evidence.likely_copies
        # Each node of the forest is one confirmed group, which `confirmed[source_id]` names by its root.
        forest = DisjointSet(confirmed[source_id] for source_id in self._evidence.sources)
        for a, b in sorted(likely_copies, key=lambda pair: sorted(map(self._rank, pair))):
            if self._can_compare((a, b), failed) and not forest.connected(confirmed[a], confirmed[b]):
                forest.merge(confirmed[a], confirmed[b])
                yield (a, b), likely_copies[a, b].alignment

    def _due_for_keeping(self, failed: Collection[Pair]) -> Iterator[tuple[Pair, FileAlignment]]:
        """Yield the comparisons still to be made between each group's likeliest file to keep and the rest of it."""
        for group in self._groups.subsets():
            contender = self._best_contender(self._present(group))
            if not contender:
                continue
            for other, alignment in self._alignments_from(contender).items():
                pair = ordered(contender, other)
                if other != contender and self._can_compare(pair, failed):
                    yield pair, (alignment if pair[0] == contender else alignment.inverse())

    def _can_compare(self, pair: Pair, failed: Collection[Pair]) -> bool:
        """Tell whether a pair has not been tried yet, and both of its files can be read."""
        is_new = pair not in self._evidence.comparisons and pair not in failed
        return is_new and all(self._merits[source_id].is_readable for source_id in pair)

    def _alignments_from(self, start: str) -> dict[str, FileAlignment]:
        """Return a source's alignment with each source of its group, composed along the shortest path between them."""
        alignments = {start: FileAlignment(TimeMap(), np.eye(3))}
        queue = deque([start])
        while queue:
            current = queue.popleft()
            for other, step in self._alignments[current].items():
                if other not in alignments:
                    alignments[other] = alignments[current].then(step)
                    queue.append(other)
        return alignments

    def _present(self, group: set[str]) -> set[str]:
        """Return a group's sources whose files have not been deleted."""
        return {source_id for source_id in group if not self._merits[source_id].is_gone}

    def _best_contender(self, present: set[str]) -> str | None:
        """Return the source that is likeliest to have all that the others have, or None if all are ruled out.

        `present` has the ids of a group's undeleted sources. One is beaten if it is damaged, or lacks something that
        another of them has.
        """
        if len(present) == 1:
            return next(iter(present))
        beaten = {source_id for source_id in present if self._losses(source_id, present)}
        contenders = present - beaten - self._no_better_than(beaten)
        return min(contenders, key=lambda source_id: self._contender_rank(source_id, present), default=None)

    def _no_better_than(self, beaten: set[str]) -> set[str]:
        """Return the sources that need not be tried as the file to keep, since they are no better than a beaten one.

        A beaten source lacks something that a third has. If it lacks nothing beside another source, that one presumably
        has the same lack. There are two exceptions: a source that has itself beaten any other, and one that was
        compared with a damaged file, which proves little.
        """
        tied = set[str]()
        compared_with_damaged = set[str]()
        for loser in beaten:
            tied |= {other for other, lacks in self._lacks[loser].items() if not lacks}
            if self._merits[loser].is_damaged:
                compared_with_damaged |= self._lacks[loser].keys()
        return {source_id for source_id in tied - compared_with_damaged if not self._has_beaten_any(source_id)}

    def _has_beaten_any(self, source_id: str) -> bool:
        """Tell whether some source lacks something beside this one."""
        return any(self._lacks[other][source_id] for other in self._lacks[source_id])

    def _contender_rank(self, source_id: str, present: set[str]) -> tuple:
        """Return a key that sorts the likeliest original first: a preferred file, then one with the most detail.

        A lead is how much more detail it had in one comparison, and is negative if it had less.
        """
        leads = [lead for other, lead in self._leads[source_id].items() if other in present and abs(lead) > _CLEAR_LEAD]
        is_ever_behind = min(leads, default=0) < 0
        return not self._merits[source_id].is_preferred, is_ever_behind, -max(leads, default=0), self._rank(source_id)

    def _losses(self, source_id: str, others: set[str]) -> list[str]:
        """Return the phrases for all that a source is known to lack beside the others, each once."""
        losses = [DAMAGED] if self._merits[source_id].is_damaged else []
        for other, lacks in sorted(self._lacks[source_id].items()):
            if other in others:
                losses += lacks
        return list(dict.fromkeys(losses))

    def _rank(self, source_id: str) -> tuple:
        """Return a key that sorts sources without any comparison: undamaged, preferred, most pixels, largest file."""
        merit = self._merits[source_id]
        return merit.is_damaged, not merit.is_preferred, -merit.pixels, -merit.size, source_id

    def _reason(self, source_id: str, keep: str | None, losses: list[str]) -> str:
        """Return the words that say why a source is kept or not.

        If the group has a file to `keep`, they say what the source lacks beside that file. If not, they are the
        `losses`, which are what it lacks beside any file of the group.
        """
        merit = self._merits[source_id]
        if merit.is_gone:
            return GONE
        if source_id == keep:
            return KEPT
        if keep:
            return ", ".join(self._losses(source_id, {keep})) or _NO_BETTER
        if not merit.is_readable:
            return _UNREADABLE
        if losses:
            return ", ".join(losses)
        return _NO_BETTER if self._lacks[source_id] else NOT_COMPARED


def _severity(losses: list[str]) -> tuple[int, int]:
    """Return a key that sorts milder losses first. Less detail is milder than any other loss."""
    return sum(loss != LESS_DETAIL for loss in losses), len(losses)
