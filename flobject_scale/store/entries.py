"""The rows of a store's catalogue: its sources, their names and contents, and the shards that hold their frames."""

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from flobject_scale.media.pieces import PIECE_SECONDS
from flobject_scale.store.digests import head_of
from flobject_scale.store.folder import Blob
from flobject_scale.store.pages import CatalogueRow

Kind = Literal["video", "image"]
Outcome = Literal["done", "partial", "quarantined", "skipped", "unfinished", "removed"]

COUNTS = ("frames", "pairs", "usable", "moving")
LOST = "its frames were in a damaged file"
PARTLY_LOST = "some of its frames were in a damaged file; a run that finds it extracts them again"
NAME_ONLY = "#name only"  # ends the `content` of a removed name whose content is not kept out with it


class Counts(BaseModel, frozen=True):
    """How many frames there are of each kind."""

    frames: int = 0
    pairs: int = 0
    usable: int = 0  # frames that are not blank
    moving: int = 0  # usable pairs with independent motion


def summed(parts: Iterable[Any]) -> dict[str, Any]:
    """Return the sum of each of the `COUNTS` over some receipts or shards."""
    parts = list(parts)
    return {name: sum(map(attrgetter(name), parts)) for name in COUNTS}


class Receipt(Counts, frozen=True):
    """What came of extracting one piece of a source."""

    piece: int
    outcome: Outcome
    reason: str = ""
    extractor: int = 1  # the version of the decoding code
    serial: int = -1  # of the shard that has its frames


class Source(CatalogueRow, frozen=True):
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
    spots: str = ""  # the sampled hash, for a source with only key frames, whose `content` is seldom whole
    frames: int = 0
    pairs: int = 0
    usable: int = 0
    moving: int = 0
    pieces: int = 0  # 0 if it could not be opened
    receipts: tuple[Receipt, ...] = ()
    arrival: int | None = None  # the serial up to which `duplicates` had compared when it came; None counts as 0
    family: str | None = None  # see `family_key`

    def tally(self) -> Mapping[str, int]:
        """Return what this source adds to the running totals of the sources table, by the name of each total.

        Most totals count only sources that have frames. "probed" counts those whose size, rate and first time are
        known, "salvaged" those that lost some frames to damage, and "approximate" those whose shots come from key
        frames.
        """
        has_frames = int(self.frames > 0)
        counts = {
            self.kind: has_frames,
            f"extractor {self.extractor}": has_frames,
            "probed": has_frames if self.first_time is not None else 0,
        }
        if any(receipt.reason == PARTLY_LOST for receipt in self.receipts):
            counts["salvaged"] = 1
        if self.key_frames_only:
            counts["from key frames"] = 1
            counts["approximate"] = has_frames
        return counts

    def named(self, names: Iterable[str]) -> Self:
        """Return a copy that has these names. The first becomes the one that results show."""
        names = tuple(dict.fromkeys(names))
        return self.model_copy(update={"names": names, "source": names[0]})

    def with_receipts(self, receipts: Iterable[Receipt]) -> Self:
        """Return a copy with these receipts, in place of any earlier ones for their pieces, and with new counts."""
        by_piece = {receipt.piece: receipt for receipt in (*self.receipts, *receipts)}
        in_order = tuple(by_piece[piece] for piece in sorted(by_piece))
        oldest_extractor = min((receipt.extractor for receipt in in_order), default=self.extractor)
        return self.model_copy(update={"receipts": in_order, "extractor": oldest_extractor, **summed(in_order)})

    @property
    def family_key(self) -> str:
        """What a split hashes to find its side: the key of the family that it has joined, or else its own."""
        return self.family or head_of(self.content)

    def in_place_of(self, old: "Source") -> Self:
        """Return a copy with the arrival and family of an earlier extraction of the same file."""
        return self.model_copy(update={"arrival": old.arrival or 0, "family": old.family})

    @property
    def serials(self) -> set[int]:
        """The serials of the shards that have its frames."""
        return {receipt.serial for receipt in self.receipts if receipt.frames}

    def piece_at(self, time: float | None) -> int:
        """Return the number of the piece that has a time, in seconds. A still's time is None."""
        return min(int((time or 0) // PIECE_SECONDS), self.pieces - 1)  # the last can run past its share of time

    def serial_at(self, time: float | None) -> int:
        """Return the serial of the shard that has the frames of that time, or -1."""
        piece = self.piece_at(time)
        return next((receipt.serial for receipt in self.receipts if receipt.piece == piece), -1)

    @property
    def outcome(self) -> Outcome:
        """How its extraction went as a whole, going by its receipts."""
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
        """Why its extraction failed or is partial, or "". A skipped piece's reason comes before any other."""
        if explained := [receipt for receipt in self.receipts if receipt.reason]:
            return min(explained, key=lambda receipt: receipt.outcome != "skipped").reason
        return "no frame could be decoded" if not self.frames and self.outcome == "quarantined" else ""


class Name(CatalogueRow, frozen=True):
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
    refused: bool = False  # the file's new version is unusable: `outcome` is of that, and the source is the old one
    banned: bool = False  # it was removed, and stays out whatever its file comes to hold
    gone: bool = False  # a listing did not find its file

    def tally(self) -> Mapping[str, int]:
        """Return what this name adds to the table's totals."""
        return {"with frames": int(self.frames > 0), "paired": int(self.partner != "")}

    @property
    def is_removed_by_name_only(self) -> bool:
        """Whether `remove --only-these` took this name out, and left its content free to stay under others."""
        return self.content.endswith(NAME_ONLY)

    @property
    def removed_content(self) -> str:
        """The key of what a removed name had, if that is known."""
        return self.content.removesuffix(NAME_ONLY) if self.outcome == "removed" else ""

    def with_source(self, source: Source) -> Self:
        """Return a copy that points at a source, and repeats its fields.

        If the name's file was refused, `outcome` and `reason` describe that file and not the source, so they stay.
        """
        fields = ["source_id", "content", "frames"]
        if not self.refused:
            fields += ["kind", "outcome", "reason", "extractor"]
        return self.model_copy(update={field: getattr(source, field) for field in fields})


class TroubledName(Name, frozen=True):
    """A copy of each name that `status` lists, so that it need not read the others."""

    place = "catalogue/troubles"


class Content(CatalogueRow, frozen=True):
    """A content key, with the source that has it, or with none if it was removed. `store.digests` defines keys."""

    place = "catalogue/contents"

    content: str
    source_id: str = ""  # none if it was removed

    @property
    def is_removed(self) -> bool:
        """Whether a user removed this content, so that a file which has it is kept out of the store."""
        return not self.source_id

    @classmethod
    def of(cls, source: Source, *, is_twin: bool = False) -> Self:
        """Return a source's row of the contents table.

        A twin has the same content key as an earlier source, so its id is appended to keep the row's key unique. That
        can happen when a pair loses its second image, and its first is also stored as a still.
        """
        key = f"{source.content}#{source.source_id}" if is_twin else source.content
        return cls(content=key, source_id=source.source_id)

    @property
    def digests(self) -> str:
        """The content key, without a twin's id."""
        return self.content.partition("#")[0]


class Shard(CatalogueRow, frozen=True):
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
        """Return a serial as a key of the table, padded so that keys sort as numbers do."""
        return f"{serial:012d}"

    @property
    def span(self) -> tuple[int, int]:
        """Its first serial, and one more than its last."""
        return self.first, int(self.last) + 1

    @property
    def files(self) -> dict[str, Blob]:
        """Its frames file and its features files, by path."""
        return {file.path: file for file in (self.file, *self.features.values())}

    def numbered(self, start: int, stop: int) -> Self:
        """Return a copy that has the serials from `start` up to, but not including, `stop`."""
        return self.model_copy(update={"first": start, "last": self.key_of(stop - 1)})

    def tally(self) -> Mapping[str, int]:
        """Return what this shard adds to the running totals of the shards table, by the name of each total."""
        counts = summed([self])
        counts["files"] = len(self.files)
        counts["bytes"] = sum(file.size for file in self.files.values())
        counts |= dict.fromkeys(self.features, 1)  # by recipe key, how many shards have that encoder's output
        counts["checksum"] = int(self.file.sha256[:10], 16)  # summed over all shards, it identifies the corpus
        return counts


def serials_of(sources: Iterable[Source]) -> list[int]:
    """Return the serials of the shards that have the sources' frames, in order."""
    return sorted({serial for source in sources for serial in source.serials})


def frame_id(source_id: str, time: float | None) -> str:
    """Return a frame's id: its source's id, and its time in microseconds, padded so that ids sort by time."""
    return f"{source_id}-{round((time or 0) * 1e6):013d}"


def source_id_of(frame_id: str) -> str:
    return frame_id.partition("-")[0]


def time_of(frame_id: str) -> float:
    """Return the time in a frame's id, in seconds."""
    return int(frame_id.partition("-")[2]) / 1e6
