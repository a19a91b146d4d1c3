"""The rows of a store's catalogue: its sources, their names and contents, and the shards that hold their frames."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from flobject_scale.media.pieces import PIECE_SECONDS
from flobject_scale.store.folder import Blob
from flobject_scale.store.pages import Row

Kind = Literal["video", "image"]
Outcome = Literal["done", "partial", "quarantined", "skipped", "unfinished", "removed"]

COUNTS = ("frames", "pairs", "usable", "moving")
LOST = "its frames were in a damaged file"
PARTLY_LOST = "some of its frames were in a damaged file; a run that finds it extracts them again"
NAME_ONLY = "#name only"  # ends the `content` of a removed name whose content is not kept out with it


class Counts(BaseModel, frozen=True):
    frames: int = 0
    pairs: int = 0
    usable: int = 0  # frames that are not blank
    moving: int = 0  # usable pairs with independent motion


def summed(parts: Iterable[Any]) -> dict[str, Any]:
    parts = list(parts)
    return {name: sum(getattr(part, name) for part in parts) for name in COUNTS}


class Receipt(Counts, frozen=True):
    """What came of extracting one piece of a source."""

    piece: int
    outcome: Outcome
    reason: str = ""
    extractor: int = 1  # the version of the decoding code
    serial: int = -1  # of the shard that has its frames


class Source(Row, frozen=True):
    """One video, image or listed pair, stored once under any number of names."""

    place = "sources"

    source_id: str
    source: str  # the name that results show
    names: tuple[str, ...]
    kind: Kind
    content: str = ""  # its key among the contents
    size: int = 0
    duration: float | None = None
    width: int | None = None
    height: int | None = None
    rate: float | None = None
    codec: str | None = None
    timecode: str | None = None  # of its first frame
    first_time: float | None = None  # when that frame is shown. Until it is known, the fields above may be incomplete
    extractor: int = 1  # the oldest among its receipts
    settings: str = ""  # of extraction, as JSON
    key_frames_only: bool = False  # and so its shots are approximate
    spots: str = ""  # then, a digest of a few parts of the file, since `content` is seldom whole
    frames: int = 0
    pairs: int = 0
    usable: int = 0
    moving: int = 0
    pieces: int = 0  # 0 if it could not be opened
    receipts: tuple[Receipt, ...] = ()

    def tally(self) -> Mapping[str, int]:
        counts = {self.kind: int(self.frames > 0), f"extractor {self.extractor}": int(self.frames > 0)}
        counts["probed"] = int(self.frames > 0 and self.first_time is not None)
        if any(receipt.reason == PARTLY_LOST for receipt in self.receipts):
            counts["salvaged"] = 1
        return counts | ({"from key frames": 1, "approximate": int(self.frames > 0)} if self.key_frames_only else {})

    def named(self, names: Iterable[str]) -> Self:
        names = tuple(dict.fromkeys(names))
        return self.model_copy(update={"names": names, "source": names[0]})

    def with_receipts(self, receipts: Iterable[Receipt]) -> Self:
        """Return it with these in place of any earlier ones for the same pieces."""
        by_piece = {receipt.piece: receipt for receipt in (*self.receipts, *receipts)}
        every = tuple(receipt for _, receipt in sorted(by_piece.items()))
        oldest = min((receipt.extractor for receipt in every), default=self.extractor)
        return self.model_copy(update={"receipts": every, "extractor": oldest, **summed(every)})

    @property
    def serials(self) -> set[int]:
        return {receipt.serial for receipt in self.receipts if receipt.frames}

    def piece_at(self, time: float | None) -> int:
        return min(int((time or 0) // PIECE_SECONDS), self.pieces - 1)  # the last can run past its share of time

    def serial_at(self, time: float | None) -> int:
        """Return the serial of the shard that has the frames of that time, or -1."""
        piece = self.piece_at(time)
        return next((receipt.serial for receipt in self.receipts if receipt.piece == piece), -1)

    @property
    def outcome(self) -> Outcome:
        outcomes = {receipt.outcome for receipt in self.receipts}
        if "skipped" in outcomes:
            return "skipped"
        if len(self.receipts) < self.pieces:
            return "unfinished"
        if not self.frames:
            return "quarantined"
        return "done" if outcomes == {"done"} else "partial"

    @property
    def reason(self) -> str:
        receipts = sorted(self.receipts, key=lambda receipt: receipt.outcome != "skipped")
        reasons = (receipt.reason for receipt in receipts if receipt.reason)
        return next(reasons, "no frame could be decoded" if self.outcome == "quarantined" else "")


class Name(Row, frozen=True):
    """A path as it was last seen, so that an unchanged file need not be read."""

    place = "catalogue/names"

    name: str
    kind: Kind = "video"
    version: str = ""
    ctime: int = 0
    partner: str = ""  # the second image of the pair that is stored
    source_id: str = ""
    content: str = ""
    frames: int = 0
    outcome: Outcome = "done"
    reason: str = ""
    extractor: int = 0
    refused: bool = False  # the version is one that could not replace the source, and the outcome is that version's
    banned: bool = False  # whatever it may come to hold
    gone: bool = False

    def tally(self) -> Mapping[str, int]:
        return {"with frames": int(self.frames > 0), "paired": int(self.partner != "")}

    @property
    def is_removed_by_name_only(self) -> bool:
        return self.content.endswith(NAME_ONLY)

    @property
    def removed_content(self) -> str:
        """The key of what a removed name had, if that is known."""
        return self.content.removesuffix(NAME_ONLY) if self.outcome == "removed" else ""

    def of(self, source: Source) -> Self:
        """Return it with what it repeats of its source."""
        fields = [
            "source_id",
            "content",
            "frames",
            *(() if self.refused else ("kind", "outcome", "reason", "extractor")),
        ]
        return self.model_copy(update={field: getattr(source, field) for field in fields})


class Trouble(Name, frozen=True):
    """A copy of each name that `status` lists, so that it need not read the others."""

    place = "catalogue/troubles"


class Content(Row, frozen=True):
    """The bytes of a source, or bytes that are to be kept out. `store.digests` defines the key."""

    place = "catalogue/contents"

    content: str
    source_id: str = ""  # none if it was removed

    @classmethod
    def of(cls, source: Source, *, is_twin: bool = False) -> Self:
        """A twin has the content of an earlier source. A pair that becomes a still can be one."""
        key = f"{source.content}#{source.source_id}" if is_twin else source.content
        return cls(content=key, source_id=source.source_id)

    @property
    def digests(self) -> str:
        return self.content.partition("#")[0]


class Shard(Row, frozen=True):
    """A frames file, and each encoder's file of the same rows.

    Shards are numbered as they arrive. One that is rewritten keeps its serial, and one that is merged has all of its
    parts' serials, so nothing that refers to a serial has to change.
    """

    place = "catalogue/shards"

    last: str  # its highest serial, padded so that it sorts
    first: int
    file: Blob
    memory: int  # the size of its rows once they are read
    frames: int
    pairs: int
    usable: int
    moving: int
    features: dict[str, Blob] = Field(default_factory=dict)  # by the key of the encoder's recipe

    @staticmethod
    def key_of(serial: int) -> str:
        return f"{serial:012d}"

    @property
    def span(self) -> tuple[int, int]:
        return self.first, int(self.last) + 1

    @property
    def files(self) -> dict[str, Blob]:
        return {file.path: file for file in (self.file, *self.features.values())}

    def numbered(self, start: int, stop: int) -> Self:
        return self.model_copy(update={"first": start, "last": self.key_of(stop - 1)})

    def tally(self) -> Mapping[str, int]:
        sizes = {"files": len(self.files), "bytes": sum(file.size for file in self.files.values())}
        return summed([self]) | sizes | dict.fromkeys(self.features, 1) | {"checksum": int(self.file.sha256[:10], 16)}


def serials_of(sources: Iterable[Source]) -> list[int]:
    """Return the serials of the shards that have the sources' frames, in order."""
    return sorted({serial for source in sources for serial in source.serials})


def frame_id(source_id: str, time: float | None) -> str:
    return f"{source_id}-{round((time or 0) * 1e6):013d}"


def source_id_of(frame_id: str) -> str:
    return frame_id.partition("-")[0]


def time_of(frame_id: str) -> float:
    return int(frame_id.partition("-")[2]) / 1e6
