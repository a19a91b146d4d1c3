"""A store's sources, shots and frames, by their ids."""

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.errors import NotFoundError
from flobject_scale.media.pieces import PIECE_SECONDS, Piece
from flobject_scale.search.searcher import Hit, Neighbour, Searcher
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.ledger import Source, ledger_of
from flobject_scale.store.log import State

_COLUMNS = ("frame_id", "source", "time", "shot_start", "shot_end", "blank")
_PIECES_A_PAGE = 5


@dataclass(frozen=True)
class Catalogue:
    searcher: Searcher
    state: State

    @property
    def sources(self) -> dict[str, Source]:
        """Those with frames, by identity, in the order of their names."""
        return _by_identity(self.searcher.folder, tuple(self.state.of_kind("ledger")))

    def source(self, identity: str) -> Source:
        if identity not in self.sources:
            raise NotFoundError("this store has no such source; it may have been changed or removed")
        return self.sources[identity]

    def shots(self, identity: str, page: int = 0) -> tuple[list[Hit], bool]:
        """The middle frame of each shot in ten minutes of a source, and whether more pages follow."""
        pieces = sorted(number for number, receipt in self.source(identity).receipts.items() if receipt.frames)
        shots = []
        for piece in pieces[page * _PIECES_A_PAGE : (page + 1) * _PIECES_A_PAGE]:
            for _, shot in groupby(self._piece(identity, piece), lambda row: row["shot_start"]):
                frames = list(shot)
                frames = [row for row in frames if not row["blank"]] or frames
                shots.append(_hit(frames[len(frames) // 2]))
        return shots, len(pieces) > (page + 1) * _PIECES_A_PAGE

    def frame(self, frame_id: str) -> Neighbour:
        if parts := re.fullmatch(r"([0-9a-f]{32})-([0-9]{13})", frame_id):
            last = max(self.source(parts[1]).receipts)  # it can run past its share of time
            for row in self._piece(parts[1], min(int(parts[2]) // 10**6 // PIECE_SECONDS, last), frame_id):
                return Neighbour(_hit(row), row["shard"], row["row"])
        raise NotFoundError("this store has no such frame; its source may have been changed or removed")

    def image(self, frame_id: str) -> bytes:
        """The stored JPEG."""
        return self.searcher.frames(self.state, [self.frame(frame_id)], ["image"])[0]["image"]

    def _piece(self, identity: str, number: int, frame_id: str = "") -> list[dict[str, Any]]:
        receipt = self.source(identity).receipts.get(number)
        if not (receipt and receipt.shard in self.state.files):
            return []
        table = _places(self.searcher.folder, self.state.files[receipt.shard])
        rows = table.filter(pc.starts_with(table["frame_id"], frame_id or identity)).to_pylist()
        start, stop = Piece(number, receipt.pieces).span
        return [row | {"shard": receipt.shard} for row in rows if start <= (row["time"] or 0) < stop]


@lru_cache(maxsize=1)
def _by_identity(folder: Folder, files: tuple[File, ...]) -> dict[str, Source]:
    ledger = ledger_of(folder, State(files={file.path: file for file in files}))
    return {source.first.identity: source for _, source in sorted(ledger.items()) if source.frames}


@lru_cache(maxsize=256)
def _places(folder: Folder, shard: File) -> pa.Table:
    table = tables.read_columns(folder, shard, _COLUMNS).combine_chunks().replace_schema_metadata()
    return table.append_column("row", [range(len(table))])


def _hit(row: dict[str, Any]) -> Hit:
    return Hit(row["frame_id"], row["source"], row["time"], row["shot_start"], row["shot_end"], score=1.0)
