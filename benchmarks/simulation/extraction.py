"""Stand-ins for the tasks of `run`, up to its index's blocks."""

import hashlib
import math
import pickle
from functools import partial

from benchmarks.simulation.stand_ins import StandIn
from flobject_scale.encoders import encoding
from flobject_scale.files.storage import BLOCK
from flobject_scale.ingest import extract_task
from flobject_scale.media.pieces import PIECE_SECONDS, READER_VERSION, Piece
from flobject_scale.store.digests import SMALL_BYTES, content_key, new_source_id
from flobject_scale.store.entries import COUNTS, Receipt, Shard, Source, summed
from flobject_scale.store.folder import Blob
from flobject_scale.store.shards import Rewrite

EXTRACT = "extract_task.extract_task"


def pieces_in(world, shard):
    """The source id, piece number, number of pieces, and frames of each piece that a made-up shard holds."""
    return pickle.loads(world.contents[shard.file.path])


def _made_up_shard(world, outbox, pieces, counts):
    frames = counts["frames"]
    file = world.file(outbox, "frames", "parquet", frames * world.calibration.ratio(EXTRACT, "bytes", "frames"))
    world.contents[file.path] = pickle.dumps(pieces)  # a fraction of the objects' size
    memory = round(frames * world.calibration.ratio(EXTRACT, "memory", "frames"))
    return Shard(last="", first=0, file=Blob.of(file), memory=memory, **counts)


def _digests(uri, blocks):
    return {number: hashlib.sha256(f"{uri} {number}".encode()).digest() for number in blocks}


def _piece_seconds(source, number):
    return source.duration - number * PIECE_SECONDS if number == source.pieces - 1 else PIECE_SECONDS


class Extraction(StandIn):
    name = EXTRACT
    work = ("jobs", "video_seconds")

    def amounts(self, function, task, result):
        seconds = sum(_piece_seconds(one.source, receipt.piece) for one in result.results for receipt in one.receipts)
        return summed(result.shards) | {
            "jobs": len(task.jobs),
            "video_seconds": seconds,
            "bytes": sum(shard.file.size for shard in result.shards),
            "memory": sum(shard.memory for shard in result.shards),
        }

    def result(self, world, function, task):
        output = extract_task.Output()
        rates = {name: world.calibration.ratio(EXTRACT, name, "video_seconds") for name in (*COUNTS, "bytes")}
        waiting = []  # the sources and receipts of the next shard

        def write_shard():
            pieces = [(source.source_id, receipt.piece, source.pieces, receipt.frames) for source, receipt in waiting]
            output.shards.append(_made_up_shard(world, task.outbox, pieces, summed(receipt for _, receipt in waiting)))
            waiting.clear()

        for job in task.jobs:
            source = job.source
            file = job.input.file
            blocks = math.ceil(file.size / BLOCK)
            read = []
            if not job.pieces:
                read = range(blocks if file.size <= SMALL_BYTES else 1)
                job, source = self._surveyed(world, task, job, _digests(file.uri, read))
                if len(job.pieces) > 1:
                    output.deferred.append(job._replace(source=source))
                    job = job._replace(pieces=())
            receipts = []
            for piece in job.pieces:
                seconds = _piece_seconds(source, piece.number)
                counts = {name: max(round(seconds * rates[name]), 1) for name in COUNTS}
                position = len(output.shards)
                receipt = Receipt(
                    piece=piece.number, outcome="done", extractor=READER_VERSION, serial=position, **counts
                )
                receipts.append(receipt)
                waiting.append((source, receipt))
                read = [*read, *range(blocks * piece.number // piece.total, blocks * (piece.number + 1) // piece.total)]
            output.results.append(extract_task.SourceResult(job, source, receipts, [_digests(file.uri, read)]))
        if waiting:
            write_shard()
        output.surveyed_bytes = sum(job.input.file.size for job in task.jobs if not job.pieces)
        return output

    def _surveyed(self, world, task, job, digests):
        file = job.input.file
        seconds = float(world.corpus.seconds[world.corpus.number_of(file.uri)])
        total = math.ceil(seconds / PIECE_SECONDS)
        facts = {"last_time": seconds - 0.04, "shape": (1280, 720), "codec": "h264", "declared_rate": 25.0}
        pieces = tuple(Piece(number, total, **facts) for number in range(total))
        key = job.content or content_key([file.size], [digests])
        source = Source(
            source_id=new_source_id(key, file.uri, ""),
            source=file.uri,
            names=(file.uri,),
            kind="video",
            content=key,
            size=file.size,
            settings=task.settings.extract.model_dump_json(exclude={"frames"}),
            pieces=total,
            **extract_task.video_facts(pieces[0]),
        )
        return job._replace(pieces=pieces, memory=10**8), source


class Hashing(StandIn):
    """Large files of equal size are told apart by their first blocks. That costs what a survey does."""

    name = "identifying._hash_task"
    work = ("files",)

    def amounts(self, function, task, result):
        return {"files": len(task)}

    def result(self, world, function, task):
        _, is_whole = function.args
        keys = {}
        for hashing in task:
            file = hashing.input.file
            blocks = range(math.ceil(file.size / BLOCK) if is_whole else 1)
            keys[file.uri] = content_key([file.size], [_digests(file.uri, blocks)])
        return keys

    def trials(self, work):
        from flobject_scale.ingest.identity.identifying import _hash_task, _Hashing
        from flobject_scale.ingest.listing.inputs import current_inputs

        hashings = [_Hashing(given) for given in current_inputs(work.catalogue.names.rows(), work.settings.source)]
        return [(partial(_hash_task, work.settings.source, False), [hashings[:count] for count in (1, 2, 4, 8)])]


class Merging(StandIn):
    name = "shards.rewrite"
    work = ("files", "frames")

    def amounts(self, function, task, result):
        return {"files": len(task.shards), "frames": sum(shard.frames for shard in task.shards)}

    def result(self, world, function, task):
        pieces = sorted(piece for shard in task.shards for piece in pieces_in(world, shard))
        merged = _made_up_shard(world, task.outbox, pieces, summed(task.shards))
        return task, merged.numbered(task.shards[0].first, task.shards[-1].span[1])

    def trials(self, work):
        from flobject_scale.store.shards import rewrite

        shard = next(work.catalogue.shards.rows()).model_copy(update={"features": {}})
        return [(rewrite, [Rewrite(work.outbox, [shard] * count) for count in (1, 1, 2, 4)])]


class Features(StandIn):
    name = "encoding._encode"
    work = ("frames",)

    def amounts(self, function, task, result):
        is_written = isinstance(result.output, Shard)
        written = sum(file.size for file in result.output.features.values()) if is_written else 0
        return {"frames": len(task.rows), "bytes": written, "written_frames": len(task.rows) * is_written}

    def result(self, world, function, task):
        """Each part of a shard pretends to have written the whole, and the driver takes the first at its word."""
        size = task.shard.frames * world.calibration.ratio(self.name, "bytes", "written_frames")
        files = dict(task.shard.features)
        for encoder in task.encoders:
            files[encoder.recipe.key] = Blob.of(
                world.file(task.outbox, f"features/{encoder.recipe.key}", "parquet", size)
            )
            if task.rows.start:
                world.bytes_written -= round(size)
        return encoding._Result(task.shard, task.rows, task.shard.model_copy(update={"features": files}))

    def trials(self, work):
        shard = next(work.catalogue.shards.rows())
        encoder = encoding.index_encoder(work, work.indexes[0])
        whole = shard.model_copy(update={"features": {}})
        return [(encoding._encode, [encoding._Task(work.outbox, [encoder], whole, range(shard.frames), [])])]
