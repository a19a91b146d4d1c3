"""A worker's part of extraction: some inputs in; shards and receipts out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flobject_scale.errors import BadInputError, UnavailableError
from flobject_scale.files.sparse import Sparse
from flobject_scale.files.storage import Blocks, storage_for
from flobject_scale.ingest import reservation
from flobject_scale.ingest.listing.inputs import Input, kind_by_content
from flobject_scale.media.pieces import READER_VERSION, Extracted, Piece
from flobject_scale.media.sandbox.decoder import Readable, shared_decoder
from flobject_scale.settings import Access, Extract, Settings
from flobject_scale.store import tables
from flobject_scale.store.digests import SMALL_BYTES, Digests, is_whole, new_source_id, read_key, read_spots
from flobject_scale.store.entries import Name, Outcome, Receipt, Shard, Source, frame_id
from flobject_scale.store.folder import Outbox
from flobject_scale.store.shards import put_frames

MAX_TASK_BYTES = 128 * 2**20
MAX_TASK_INPUTS = 512
_FLUSHED_BYTES = 48 * 2**20


class Job(NamedTuple):
    input: Input
    earlier: Name | None = None  # its name's row until now
    content: str = ""  # its key, if it has been read for that
    peers: frozenset[str] | None = frozenset()  # stored keys that it may turn out to have; None if it cannot be told
    source: Source | None = None  # once it is known to be new, or if an earlier run began it
    settled: frozenset[int] = frozenset()  # pieces that an earlier run finished
    pieces: tuple[Piece, ...] = ()  # those to extract; none until it has been surveyed
    memory: int = 0  # the bytes that it needs, once that is known
    key_frames_only: bool = False  # if it is new; a stored source goes on as it began

    @property
    def replaces(self) -> str:
        """The id of the source that its name has had until now."""
        return self.earlier.source_id if self.earlier else ""

    @property
    def may_be_a_copy(self) -> bool:
        """Whether it is yet to be compared with the run's other files of its size."""
        return not (self.source or self.content) and self.input.file.size <= SMALL_BYTES


class Task(NamedTuple):
    outbox: Outbox
    settings: Settings
    jobs: list[Job]
    reserved: int  # the worker's memory


class Advance(NamedTuple):
    """How far a task has brought a source. A receipt's serial is a position among the task's shards."""

    job: Job
    source: Source
    receipts: list[Receipt]
    digests: list[Digests]


@dataclass
class Output:
    shards: list[Shard] = field(default_factory=list)
    advances: list[Advance] = field(default_factory=list)
    copies: list[Job] = field(default_factory=list)  # of known contents, which were not decoded
    unread: list[tuple[Job, str]] = field(default_factory=list)  # each with the reason
    deferred: list[Job] = field(default_factory=list)  # long videos to share out, and inputs that need more memory


def extract_task(task: Task) -> Output:
    extraction = _Extraction(task)
    for job in task.jobs:
        extraction.do(job)
    extraction.flush()
    return extraction.output


def blocks_of(source: Input, access: Access) -> list[Blocks]:
    return [Blocks(file, access) for file in source.files]


def readable(blocks: Blocks, key_frames_only: bool = False) -> Readable:
    return Readable(blocks.file.size, (Sparse(blocks) if key_frames_only else blocks).read)


def check_unchanged(source: Input, access: Access) -> None:
    """Raise if a file is still being copied: it must be neither condemned nor recorded under its earlier version."""
    for file in source.files:
        if storage_for(file.uri, access).stat(file.uri).version != file.version:
            raise UnavailableError(f"{file.uri} changed while it was read")


def image_facts(width: int, height: int) -> dict[str, Any]:
    """Return the fields of `Source` that describe an image. A size of zero is unknown."""
    return {"width": width or None, "height": height or None, "first_time": 0.0}


def video_facts(piece: Piece) -> dict[str, Any]:
    """Return the fields of `Source` that describe a video, from any of its pieces."""
    return {
        "duration": round(piece.last_time + 1 / piece.rate, 6),
        "width": piece.shape[0],
        "height": piece.shape[1],
        "rate": piece.declared_rate,
        "codec": piece.codec,
        "timecode": piece.timecode,
        "first_time": piece.first_time,
    }


class _Extraction:
    def __init__(self, task: Task) -> None:
        self._task, self._access, self.output = task, task.settings.source, Output()
        self._decoder = shared_decoder(task.settings.faults.stall_seconds)
        self._rows: list[dict[str, Any]] = []
        self._bytes, self._seen = 0, set[str]()

    def do(self, job: Job) -> None:
        files = blocks_of(job.input, self._access)
        try:
            source = job.source or self._new_source(job, files)
        except UnavailableError as error:
            self.output.unread.append((job, str(error)))
            return
        if source is None:
            return
        receipts: list[Receipt] = []
        readables = [readable(blocks, source.key_frames_only) for blocks in files]
        try:
            if not job.pieces:
                job, source = self._surveyed(job, source, files, readables[0])
                if len(job.pieces) > 1 or (job.pieces and job.memory > self._task.reserved):
                    self.output.deferred.append(job._replace(source=source))
                    job = job._replace(pieces=())
        except (BadInputError, UnavailableError) as error:
            receipts = [_failure(n, error) for n in range(max(source.pieces, 1)) if n not in job.settled]
        receipts += [self._extract(job.input, source, piece, readables) for piece in job.pieces]
        self.output.advances.append(Advance(job, source, receipts, [blocks.digests for blocks in files]))

    def flush(self) -> None:
        if self._rows:
            self.output.shards.append(put_frames(self._task.outbox, tables.table_of(self._rows, tables.FRAMES)))
            self._rows, self._bytes = [], 0

    def _new_source(self, job: Job, files: list[Blocks]) -> Source | None:
        """Return the source that an input is to be, unless it is a copy of another."""
        is_small, name = all(blocks.file.size <= SMALL_BYTES for blocks in files), job.input.file.uri
        key = job.content or read_key(files, whole=(is_small and not job.key_frames_only) or job.peers is None)
        if job.peers is None or key in job.peers or (is_whole(key) and key in self._seen):
            check_unchanged(job.input, self._access)
            if job.peers is None:  # it could not be read a moment ago, when all that it might be a copy of was known
                raise UnavailableError(f"{name} could not be read at first")
            self.output.copies.append(job._replace(content=key))
            return None
        self._seen.add(key)
        return Source(
            source_id=new_source_id(key, name, job.replaces, job.key_frames_only),
            source=name,
            names=(name,),
            kind=job.input.kind,
            content=key,
            size=job.input.file.size,
            settings=self._settings(job.key_frames_only).model_dump_json(exclude={"frames"}),
            key_frames_only=job.key_frames_only,
            spots=read_spots(files[0]) if job.key_frames_only and not is_whole(key) else "",
        )

    def _settings(self, key_frames_only: bool) -> Extract:
        return self._task.settings.extract.model_copy(update={"frames": "key" if key_frames_only else "all"})

    def _surveyed(self, job: Job, source: Source, files: list[Blocks], video: Readable) -> tuple[Job, Source]:
        if not source.frames:  # it is new, or an earlier release may have taken it for the other kind
            source = source.model_copy(update={"kind": kind_by_content(job.input, files[0].open())})
        if source.kind == "image":
            (width, height), *_ = sizes = [reservation.image_size(blocks.open()) for blocks in files]
            need = max(reservation.for_image(blocks.open(), *size) for blocks, size in zip(files, sizes, strict=True))
            facts = image_facts(width, height) | {"pieces": 1}
            return job._replace(pieces=(Piece(),), memory=need), source.model_copy(update=facts)
        with self._unchanged(job.input):
            first, *_ = every = self._decoder.survey(video)
        facts = video_facts(first) | {"pieces": len(every)}
        pieces = tuple(piece for piece in every if piece.number not in job.settled)
        need = reservation.for_video(first, self._task.settings.extract)
        return job._replace(pieces=pieces, memory=need), source.model_copy(update=facts)

    def _extract(self, given: Input, source: Source, piece: Piece, files: list[Readable]) -> Receipt:
        settings = self._settings(source.key_frames_only)
        try:
            with self._unchanged(given):
                if source.kind == "video":
                    extracted = self._decoder.piece(files[0], piece, settings)
                else:
                    extracted = self._decoder.still(files, settings)
        except (BadInputError, UnavailableError) as error:
            return _failure(piece.number, error)
        receipt = _receipt(piece, extracted, len(self.output.shards))
        for row in extracted.rows:
            self._rows.append(row | {"source": source.source, "frame_id": frame_id(source.source_id, row.get("time"))})
            self._bytes += sum(memoryview(row[name]).nbytes for name in ("image", "flow", "dense_flow") if name in row)
        if self._bytes >= _FLUSHED_BYTES:
            self.flush()
        return receipt

    @contextmanager
    def _unchanged(self, source: Input) -> Iterator[None]:
        try:
            yield
        except BadInputError:
            check_unchanged(source, self._access)
            raise
        check_unchanged(source, self._access)


def _failure(piece: int, error: Exception) -> Receipt:
    outcome: Outcome = "quarantined" if isinstance(error, BadInputError) else "skipped"
    return Receipt(piece=piece, outcome=outcome, reason=str(error), extractor=READER_VERSION)


def _receipt(piece: Piece, extracted: Extracted, shard: int) -> Receipt:
    rows = extracted.rows
    return Receipt(
        piece=piece.number,
        outcome="partial" if extracted.flaw else "done",
        reason=extracted.flaw,
        extractor=READER_VERSION,
        serial=shard if rows else -1,
        frames=len(rows),
        pairs=sum("flow" in row for row in rows),
        usable=sum(not row["blank"] for row in rows),
        moving=sum(row["moving"] for row in rows),
    )
