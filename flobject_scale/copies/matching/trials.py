"""How far down its shortlist a query is checked: for as long as that keeps finding sources."""

from collections.abc import Iterator

from flobject_scale.copies.matching.shortlist import Candidate, HoughVotes


class Trials:
    """Hands out the best-voted candidates until `patience` of them in a row have come to nothing."""

    def __init__(self, voting: HoughVotes, patience: float) -> None:
        self.misses = 0  # since the last success
        self._voting = voting
        self._patience = patience
        self._matched = set[str]()

    def __iter__(self) -> Iterator[Candidate]:
        tried = set[tuple[str, int, str]]()
        while True:
            for candidate in self._voting.candidates():
                best = candidate.votes[0]
                pair = (candidate.source_id, best.key, str(best.time))  # as text, since a still's time is NaN
                if pair not in tried:
                    tried.add(pair)
                    yield candidate
                if self.misses >= self._patience:
                    break
            if not self._voting.widen(self._matched):
                return
            self.misses = 0

    def record(self, source_id: str, *, is_found: bool, is_sure: bool) -> None:
        """Take note of what came of a candidate. A further guess at the time in one source is no success."""
        is_success = is_sure or (is_found and source_id not in self._matched)
        self.misses = 0 if is_success else self.misses + 1
        if is_found:
            self._matched.add(source_id)
