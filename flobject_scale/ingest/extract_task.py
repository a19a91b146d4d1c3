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
from flobject_scale.store.digests import SMALL_BYTES, Digests, is_whole, new_source_id, read_key, read_sampled_hash
from flobject_scale.store.entries import Name, Outcome, Receipt, Shard, Source, frame_id
from flobject_scale.store.folder import Outbox
from flobject_scale.store.shards import put_frames

MAX_TASK_BYTES = 256 * 2**20
MAX_TASK_INPUTS = 512
_SHARD_BYTES = 64 * 2**20  # a task writes a shard whenever its rows have reached this size
NO_KEYS = frozenset[str]()  # one for all jobs, as each empty set takes 216 bytes
_BULKY_COLUMNS = ("image", "flow", "dense_flow")


class Job(NamedTuple):
    """One input to extract, with what the driver knows about it."""

    input: Input
    earlier: Name | None = None  # its name's row until now
    content: str = ""  # its content key, if it has been read for that
    # The stored keys of its size, for the worker to compare with. None if the driver had to read it, and could not.
    same_size_keys: frozenset[str] | None = NO_KEYS
    source: Source | None = None  # once it is known to be new, or if an earlier run began it
    settled_pieces: frozenset[int] = frozenset()  # that an earlier run finished
    pieces: tuple[Piece, ...] = ()  # those to extract; none until it has been surveyed
    memory: int = 0  # the bytes that it needs, once that is known
    key_frames_only: bool = False  # if it is new; a stored source goes on as it began

    @property
    def old_source_id(self) -> str:
        """The id of the source that its name has had until now, or "" if the name is new."""
        return self.earlier.source_id if self.earlier else ""

    @property
    def may_be_a_copy(self) -> bool:
        """Whether it is a small file that is yet to be compared with the run's other files of its size."""
        return not (self.source or self.content) and self.input.file.size <= SMALL_BYTES


class Task(NamedTuple):
    outbox: Outbox
    settings: Settings
    jobs: list[Job]
    reserved: int  # the bytes of memory that its worker has
    rank: float  # the highest go first


class SourceResult(NamedTuple):
    """What one task did for one source."""

    job: Job
    source: Source
    receipts: list[Receipt]  # their serials are positions among the task's shards
    digests: list[Digests]  # of the blocks that were read, for each of the source's files


@dataclass
class Output:
    """What a task sends back to the driver."""

    shards: list[Shard] = field(default_factory=list)
    results: list[SourceResult] = field(default_factory=list)
    copies: list[Job] = field(default_factory=list)  # of known contents, which were not decoded
    unread: list[tuple[Job, str]] = field(default_factory=list)  # each with the reason
    deferred: list[Job] = field(default_factory=list)  # long videos to share out, and inputs that need more memory
    surveyed_bytes: int = 0  # of the inputs that came without pieces


def extract_task(task: Task) -> Output:
    """Extract a task's jobs on a worker, and write their frames as shards."""
    extraction = _Extraction(task)
    for job in task.jobs:
        extraction.run(job)
    extraction.write_shard()
    extraction.output.surveyed_bytes = sum(job.input.file.size for job in task.jobs if not job.pieces)
    return extraction.output


def blocks_of(given: Input, access: Access) -> list[Blocks]:
    """Return a block reader for an input's file, and for its second image if it is a pair."""
    return [Blocks(file, access) for file in given.files]


def readable(blocks: Blocks, key_frames_only: bool = False) -> Readable:
    """Wrap a file for the decoder. For key frames alone, it is read in small pages instead of whole blocks."""
    reader = Sparse(blocks) if key_frames_only else blocks
    return Readable(blocks.file.size, reader.read)


def check_unchanged(given: Input, access: Access) -> None:
    """Raise `UnavailableError` if an input has changed since it was listed, as one does while it is being copied."""
    for file in given.files:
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
    """One task in progress: its output so far, and the rows that wait for the next shard."""

    def __init__(self, task: Task) -> None:
        self.output = Output()
        self._task = task
        self._access = task.settings.source
        self._decoder = shared_decoder(task.settings.faults.stall_seconds)
        self._rows: list[dict[str, Any]] = []
        self._row_bytes = 0
        self._seen_keys = set[str]()  # of this task's new sources

    def run(self, job: Job) -> None:
        """Extract one job, and add the result to `output`.

        A copy of a known content is only reported. A job with no `pieces` is surveyed first. If it then has several, or
        needs more memory than this worker has, it is handed back as deferred, for the driver to share out.
        """
        files = blocks_of(job.input, self._access)
        try:
            source = job.source or self._new_source(job, files)
        except UnavailableError as error:
            self.output.unread.append((job, str(error)))
            return
        if source is None:  # a copy
            return
        receipts: list[Receipt] = []
        readables = [readable(blocks, source.key_frames_only) for blocks in files]
        if not job.pieces:
            try:
                job, source = self._survey(job, source, files, readables[0])
            except (BadInputError, UnavailableError) as error:
                due_pieces = [number for number in range(max(source.pieces, 1)) if number not in job.settled_pieces]
                receipts = [_failure_receipt(number, error) for number in due_pieces]
            needs_more_memory = bool(job.pieces) and job.memory > self._task.reserved
            if len(job.pieces) > 1 or needs_more_memory:
                self.output.deferred.append(job._replace(source=source))
                job = job._replace(pieces=())
        receipts += [self._extract_piece(job.input, source, piece, readables) for piece in job.pieces]
        self.output.results.append(SourceResult(job, source, receipts, [blocks.digests for blocks in files]))

    def write_shard(self) -> None:
        """Write the rows that wait as one shard, if there are any."""
        if self._rows:
            self.output.shards.append(put_frames(self._task.outbox, tables.table_of(self._rows, tables.FRAMES)))
            self._rows = []
            self._row_bytes = 0

    def _new_source(self, job: Job, files: list[Blocks]) -> Source | None:
        """Hash an input, and return a new source for it. If its content is known, report a copy and return None.

        A small file is hashed whole, and a large one only by its first block. Raises `UnavailableError` if the file
        cannot be read, or could not be when the driver tried.
        """
        name = job.input.file.uri
        if job.same_size_keys is None:
            # The driver failed to hash this file, so it is not known whether it is a copy, and it must be skipped.
            # It is read here only to raise the real error, for the user to see.
            if not job.content:
                read_key(files, whole=True)
            check_unchanged(job.input, self._access)
            raise UnavailableError(f"{name} could not be read at first")
        is_small = all(blocks.file.size <= SMALL_BYTES for blocks in files)
        key = job.content or read_key(files, whole=is_small and not job.key_frames_only)
        if key in job.same_size_keys or (is_whole(key) and key in self._seen_keys):
            check_unchanged(job.input, self._access)
            self.output.copies.append(job._replace(content=key))
            return None
        self._seen_keys.add(key)
        return Source(
            source_id=new_source_id(key, name, job.old_source_id, job.key_frames_only),
            source=name,
            names=(name,),
            kind=job.input.kind,
            content=key,
            size=job.input.file.size,
            settings=self._extract_settings(job.key_frames_only).model_dump_json(exclude={"frames"}),
            key_frames_only=job.key_frames_only,
            spots=read_sampled_hash(files[0]) if job.key_frames_only and not is_whole(key) else "",
        )

    def _extract_settings(self, key_frames_only: bool) -> Extract:
        """Return the run's settings, with `frames` as one source needs it."""
        return self._task.settings.extract.model_copy(update={"frames": "key" if key_frames_only else "all"})

    def _survey(self, job: Job, source: Source, files: list[Blocks], video: Readable) -> tuple[Job, Source]:
        """Open an input. Return the job with its pieces and memory, and the source with its kind, size and rate."""
        if not source.frames:  # so far, its kind may only be a guess from its name
            source = source.model_copy(update={"kind": kind_by_content(job.input, files[0].open())})
        if source.kind == "image":
            sizes = [reservation.image_size(blocks.open()) for blocks in files]
            memory = max(reservation.for_image(blocks.open(), *size) for blocks, size in zip(files, sizes, strict=True))
            facts = image_facts(*sizes[0]) | {"pieces": 1}
            return job._replace(pieces=(Piece(),), memory=memory), source.model_copy(update=facts)
        with self._checking_unchanged(job.input):
            pieces = self._decoder.survey(video)
        facts = video_facts(pieces[0]) | {"pieces": len(pieces)}
        due_pieces = tuple(piece for piece in pieces if piece.number not in job.settled_pieces)
        memory = reservation.for_video(pieces[0], self._task.settings.extract)
        return job._replace(pieces=due_pieces, memory=memory), source.model_copy(update=facts)

    def _extract_piece(self, given: Input, source: Source, piece: Piece, files: list[Readable]) -> Receipt:
        """Decode one piece, or an image, and keep its rows for the next shard. A failure goes into the receipt."""
        settings = self._extract_settings(source.key_frames_only)
        try:
            with self._checking_unchanged(given):
                if source.kind == "video":
                    extracted = self._decoder.piece(files[0], piece, settings)
                else:
                    extracted = self._decoder.still(files, settings)
        except (BadInputError, UnavailableError) as error:
            return _failure_receipt(piece.number, error)
        receipt = _receipt(piece, extracted, len(self.output.shards))
        for row in extracted.rows:
            self._rows.append(row | {"source": source.source, "frame_id": frame_id(source.source_id, row.get("time"))})
            self._row_bytes += sum(memoryview(row[name]).nbytes for name in _BULKY_COLUMNS if name in row)
        if self._row_bytes >= _SHARD_BYTES:
            self.write_shard()
        return receipt

    @contextmanager
    def _checking_unchanged(self, given: Input) -> Iterator[None]:
        """Raise after the block if the input has changed, so that a half-copied file is neither stored nor blamed."""
        try:
            yield
        except BadInputError:
            check_unchanged(given, self._access)
            raise
        check_unchanged(given, self._access)


def _failure_receipt(piece: int, error: Exception) -> Receipt:
    """Return the receipt of a piece that failed. Bad data is quarantined; anything else is tried again next run."""
    outcome: Outcome = "quarantined" if isinstance(error, BadInputError) else "skipped"
    return Receipt(piece=piece, outcome=outcome, reason=str(error), extractor=READER_VERSION)


def _receipt(piece: Piece, extracted: Extracted, shard_position: int) -> Receipt:
    """Return the receipt of a decoded piece, whose rows go into the task's shard at that position."""
    rows = extracted.rows
    return Receipt(
        piece=piece.number,
        outcome="partial" if extracted.flaw else "done",
        reason=extracted.flaw,
        extractor=READER_VERSION,
        serial=shard_position if rows else -1,
        frames=len(rows),
        pairs=sum("flow" in row for row in rows),
        usable=sum(not row["blank"] for row in rows),
        moving=sum(row["moving"] for row in rows),
    )
