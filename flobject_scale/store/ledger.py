"""The ledger: a receipt for each piece of each source, so that planning and `status` open no frames file."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple, Self

import pyarrow as pa

from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.log import State

Outcome = Literal["done", "partial", "quarantined", "skipped"]

LOST = "its frames were in a damaged file"
REFUSED = -1  # the piece number of a receipt for a new version that could not replace the stored one
_FOOTER_KEY = b"flobject.receipts"


class Receipt(NamedTuple):
    source: str
    version: str
    kind: Literal["video", "image"]
    partner: str  # the second image of a listed pair
    piece: int
    pieces: int  # 0 if the source could not be opened
    outcome: Outcome
    reason: str = ""
    shard: str = ""
    frames: int = 0
    pairs: int = 0
    usable: int = 0  # frames that are not blank
    moving: int = 0  # usable pairs with independent motion
    reader: int = 1  # the version of the decoding code

    @property
    def identity(self) -> str:
        """What its frames' ids start with."""
        return hashlib.blake2b(f"{self.source}\0{self.version}".encode(), digest_size=16).hexdigest()

    def lost(self) -> "Receipt":
        """The receipt of a piece that is to be extracted again."""
        return self._replace(outcome="skipped", reason=LOST, shard="", frames=0, pairs=0, usable=0, moving=0)


COUNTS = ("frames", "pairs", "usable", "moving")
_SCHEMA = pa.schema(
    (name, pa.int32() if kind is int else pa.string()) for name, kind in Receipt.__annotations__.items()
)


@dataclass
class Source:
    """The receipts of one video or image, by piece."""

    receipts: dict[int, Receipt] = field(default_factory=dict)
    refused: Receipt | None = None

    @property
    def first(self) -> Receipt:
        return next(iter(self.receipts.values()))

    @property
    def frames(self) -> int:
        return sum(receipt.frames for receipt in self.receipts.values())

    @property
    def reason(self) -> str:
        receipts = sorted(self.receipts.values(), key=lambda receipt: (receipt.outcome != "skipped", receipt.piece))
        return next((receipt.reason for receipt in receipts if receipt.reason), "no frame could be decoded")

    @property
    def outcome(self) -> Outcome | Literal["unfinished"]:
        outcomes = {receipt.outcome for receipt in self.receipts.values()}
        if "skipped" in outcomes:
            return "skipped"
        if len(self.receipts) < self._pieces and all(receipt.pieces for receipt in self.receipts.values()):
            return "unfinished"
        if not self.frames:
            return "quarantined"
        return "done" if outcomes == {"done"} else "partial"

    def settled(self, *, retry_failed: bool, reader: int) -> frozenset[int] | None:
        """The pieces to leave alone, or None if that is all of them. A later `reader` gets a try at the failed ones."""
        outcome = self.outcome
        retry_failed |= any(r.outcome == "quarantined" and r.reader < reader for r in self.receipts.values())
        if outcome == "done" or (outcome in ("partial", "quarantined") and not retry_failed):
            return None
        again = ("skipped", "quarantined") if retry_failed else ("skipped",)
        pieces = frozenset(piece for piece, receipt in self.receipts.items() if receipt.outcome not in again)
        if outcome == "quarantined":
            return frozenset()
        return None if 0 < self._pieces <= len(pieces) else pieces

    @property
    def _pieces(self) -> int:
        return max(receipt.pieces for receipt in self.receipts.values())


class Ledger(dict[str, Source]):
    """By source."""

    @classmethod
    def of(cls, receipts: Iterable[Receipt]) -> Self:
        ledger = cls()
        ledger.enter(receipts)
        return ledger

    @classmethod
    def load(cls, folder: Folder, state: State) -> Self:
        parts = (tables.read(folder, file) for file in state.of_kind("ledger"))
        return cls.of(Receipt(*row) for part in parts for row in zip(*part.to_pydict().values(), strict=True))

    def enter(self, receipts: Iterable[Receipt]) -> None:
        """A later receipt for a piece replaces an earlier one."""
        for receipt in receipts:
            source = self.setdefault(receipt.source, Source())
            if receipt.piece == REFUSED:
                source.refused = receipt
            else:
                source.receipts[receipt.piece] = receipt

    def receipts(self) -> Iterator[Receipt]:
        for source in self.values():
            yield from source.receipts.values()
            if source.refused:
                yield source.refused


def frame_id(identity: str, time: float | None) -> str:
    return f"{identity}-{round((time or 0) * 1e6):013d}"


def identity_of(frame_id: str) -> str:
    return frame_id.partition("-")[0]


def ledger_of(folder: Folder, state: State) -> Ledger:
    """For readers, who share it."""
    return _shared(folder, tuple(state.of_kind("ledger")))


@lru_cache(maxsize=2)
def _shared(folder: Folder, files: tuple[File, ...]) -> Ledger:
    return Ledger.load(folder, State(files={file.path: file for file in files}))


def put_receipts(outbox: Outbox, receipts: Iterable[Receipt]) -> File:
    table = pa.Table.from_pylist([receipt._asdict() for receipt in receipts], _SCHEMA)
    return outbox.put("ledger", "parquet", tables.encoded(table, row_group=None))


def put_frames(outbox: Outbox, table: pa.Table, receipts: list[Receipt]) -> tuple[File, list[Receipt]]:
    """Write a frames shard. Its footer repeats its receipts, so that a lost ledger can be rebuilt."""
    table = table.replace_schema_metadata({_FOOTER_KEY: json.dumps([receipt._asdict() for receipt in receipts])})
    counts = {name: sum(getattr(receipt, name) for receipt in receipts) for name in COUNTS}
    file = outbox.put("frames", "parquet", tables.encoded(table), recipe="", inputs=(), **counts)
    return file, [receipt._replace(shard=file.path) for receipt in receipts]


def receipts_in(folder: Folder, shard: File) -> list[Receipt]:
    rows = json.loads(tables.footer(folder, shard)[_FOOTER_KEY])
    return [Receipt(**row)._replace(shard=shard.path) for row in rows]
