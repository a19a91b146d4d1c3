"""The stopping rule for a query's shortlist: candidates are verified for as long as that keeps finding sources."""

from collections.abc import Iterator

from flobject_scale.copies.matching.shortlist import Candidate, HoughVotes


class Trials:
    """Hands out the best-voted candidates until `patience` of them in a row have failed."""

    def __init__(self, voting: HoughVotes, patience: float) -> None:
        self.misses = 0  # since the last success
        self._voting = voting
        self._patience = patience
        self._matched_sources = set[str]()

    def __iter__(self) -> Iterator[Candidate]:
        """Yield each candidate once, until too many in a row have failed. The caller must `record` each outcome.

        Then start again with more neighbours, if the sources that have matched may have crowded others out.
        """
        tried = set[tuple[str, int, str]]()
        while True:
            for candidate in self._voting.candidates():
                best = candidate.votes[0]
                frame_pair = (candidate.source_id, best.embedding, str(best.time))  # text, since a still's NaN != NaN
                if frame_pair not in tried:
                    tried.add(frame_pair)
                    yield candidate
                if self.misses >= self._patience:
                    break
            if not self._voting.widen(self._matched_sources):
                return
            self.misses = 0

    def record(self, source_id: str, *, is_found: bool, is_sure: bool) -> None:
        """Record a candidate's outcome. An ambiguous match counts as a success only in a source that had none yet."""
        is_success = is_sure or (is_found and source_id not in self._matched_sources)
        self.misses = 0 if is_success else self.misses + 1
        if is_found:
            self._matched_sources.add(source_id)
