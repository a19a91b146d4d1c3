"""A worker's part of extraction: some inputs in; frames shards and receipts out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, cast

from flobject_scale.errors import BadInputError, UnavailableError
from flobject_scale.files.storage import Info, RangeFile, cached_ranges, storage_for
from flobject_scale.ingest import reservation
from flobject_scale.ingest.inputs import Input
from flobject_scale.media.decoder import Readable, shared_decoder
from flobject_scale.media.pieces import READER_VERSION, Extracted, Piece
from flobject_scale.settings import Access, Settings
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Outbox
from flobject_scale.store.ledger import Outcome, Receipt, frame_id, put_frames

SHARD_BYTES = 48 * 2**20


class Job(NamedTuple):
    input: Input
    settled: frozenset[int] = frozenset()  # pieces that an earlier run finished
    pieces: tuple[Piece, ...] = ()  # those to extract; none until the video has been surveyed
    replaces: bool = False  # the store has frames of another version
    memory: int = 0  # the bytes that it needs, once that is known

    @property
    def first_open(self) -> int:
        """The piece under which a failure to open the source is recorded."""
        return min(set(range(len(self.settled) + 1)) - self.settled)


class Task(NamedTuple):
    outbox: Outbox
    settings: Settings
    jobs: list[Job]
    reserved: int  # the worker's memory


@dataclass
class Harvest:
    shards: list[File] = field(default_factory=list)
    receipts: list[Receipt] = field(default_factory=list)
    films: list[Job] = field(default_factory=list)  # long videos to share out, and inputs that need more memory


def extract_task(task: Task) -> Harvest:
    harvest = Harvest()
    rows: list[dict[str, Any]] = []
    receipts: list[Receipt] = []
    size = 0

    def flush() -> None:
        nonlocal size
        shard, filed = put_frames(task.outbox, tables.table_of(rows, tables.FRAMES), receipts)
        harvest.shards.append(shard)
        harvest.receipts += filed
        del rows[:], receipts[:]
        size = 0

    for job in task.jobs:
        for receipt, new_rows in _pieces_of(job, task, harvest.films):
            (receipts if new_rows else harvest.receipts).append(receipt)
            rows += new_rows
            size += sum(
                memoryview(row[name]).nbytes
                for row in new_rows
                for name in ("image", "flow", "dense_flow")
                if name in row
            )
            if size >= SHARD_BYTES:
                flush()
    if rows:
        flush()
    return harvest


def receipt_for(source: Input, piece: Piece, outcome: Outcome, reason: str = "") -> Receipt:
    partner = source.partner.uri if source.partner else ""
    place = piece.number, piece.total
    return Receipt(
        source.file.uri, source.version, source.kind, partner, *place, outcome, reason, reader=READER_VERSION
    )


def _pieces_of(job: Job, task: Task, films: list[Job]) -> Iterator[tuple[Receipt, list[dict[str, Any]]]]:
    source, settings = job.input, task.settings
    decoder = shared_decoder(settings.faults.stall_seconds)
    files = [_readable(file, settings.source) for file in (source.file, source.partner) if file]
    pieces = job.pieces or (Piece(),)
    if not job.pieces:
        try:
            if source.kind == "video":
                with _unchanged(source, settings.source):
                    surveyed = decoder.survey(files[0])
                pieces = tuple(piece for piece in surveyed if piece.number not in job.settled)
                need = reservation.for_video(surveyed[0], settings.extract)
            else:
                need = max(reservation.for_image(cast(IO[bytes], RangeFile(file.read, file.size))) for file in files)
        except (BadInputError, UnavailableError) as error:
            yield _failure(source, Piece(job.first_open, total=0), error), []
            return
        if len(pieces) > 1 or (pieces and need > task.reserved):
            films.append(job._replace(pieces=pieces, memory=need))
            return

    for piece in pieces:
        try:
            with _unchanged(source, settings.source):
                if source.kind == "video":
                    extracted = decoder.piece(files[0], piece, settings.extract)
                else:
                    extracted = decoder.still(files, settings.extract)
        except (BadInputError, UnavailableError) as error:
            yield _failure(source, piece, error), []
        else:
            yield _filed(source, piece, extracted)


def _failure(source: Input, piece: Piece, error: Exception) -> Receipt:
    outcome: Outcome = "quarantined" if isinstance(error, BadInputError) else "skipped"
    return receipt_for(source, piece, outcome, str(error))


def _filed(source: Input, piece: Piece, extracted: Extracted) -> tuple[Receipt, list[dict[str, Any]]]:
    receipt = receipt_for(source, piece, "partial" if extracted.flaw else "done", extracted.flaw)
    uri, identity = source.file.uri, receipt.identity
    rows: list[dict[str, Any]] = [
        row | {"source": uri, "frame_id": frame_id(identity, row.get("time"))} for row in extracted.rows
    ]
    receipt = receipt._replace(
        frames=len(rows),
        pairs=sum("flow" in row for row in rows),
        usable=sum(not row["blank"] for row in rows),
        moving=sum(row["moving"] for row in rows),
    )
    return receipt, rows


def _readable(file: Info, access: Access) -> Readable:
    return Readable(file.size, cached_ranges(file, access))


@contextmanager
def _unchanged(source: Input, access: Access) -> Iterator[None]:
    """A file that is still being copied must be neither condemned nor recorded under its earlier version."""

    def check() -> None:
        for file in (source.file, source.partner):
            if file and storage_for(file.uri, access).stat(file.uri).version != file.version:
                raise UnavailableError(f"{file.uri} changed while it was read")

    try:
        yield
    except BadInputError:
        check()
        raise
    check()
