"""Running the product, and reading what it made."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from flobject_scale import open_store
from flobject_scale.search.index_rows import decoded, rows_at
from flobject_scale.store import log, tables
from tests.support.films import shot, write_video

FLOBJECT = str(Path(sys.executable).with_name("flobject"))
QUICK = {
    "extract.size": 96,
    "extract.every": 0.2,
    "features.words": 40,
    "train.sweeps": 6,
    "faults.checkpoint_every": 2,
}
SILENT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
QUICK_OPTIONS = [f"--set={name}={value}" for name, value in QUICK.items()]


def quick_store(uri, workers=0, **settings):
    """Settings are spelled `section__key`."""
    chosen = {name.replace("__", "."): value for name, value in settings.items()}
    return open_store(uri, settings=QUICK | chosen, workers=workers, quiet=True)


def make_corpus(folder, seeds=range(6)):
    for seed in seeds:
        write_video(folder / f"clip{seed}.mp4", shot(seed, 30))
    return folder


def flobject(*arguments, env=None, cwd=None):
    command = [FLOBJECT, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | (env or {}), cwd=cwd, capture_output=True, text=True, timeout=300)


def rows(store, kind="frames"):
    """The rows of every file of one kind that is really there, listed in the log or not."""
    paths = [path for path in store.folder.paths(kind) if path.endswith(".parquet")]
    parts = (pq.read_table(pa.BufferReader(store.folder.read(path))) for path in paths)
    return sorted((row for part in parts for row in part.to_pylist()), key=lambda row: row["frame_id"])


def contents(store):
    """Everything that must not depend on how a store came to be."""
    state = log.load(store.folder)
    data = {
        path
        for path in store.folder.paths(hidden=True)
        if not path.startswith(("log/", "damaged/", "report.html", "commits.txt"))
    }
    assert data == state.files.keys()
    return {
        "frames": rows(store),
        "features": rows(store, "features"),
        "indexed": indexed_frames(store, state),
        "model": [file.sha256 for file in state.of_kind("models")],
    }


def frames_by_source(store):
    """What a reader finds at one commit: each source's frames, and which of them the index has."""

    def read(state):
        found, indexed = {}, indexed_frames(store, state)
        for shard in state.of_kind("frames"):
            for row in tables.read_columns(store.folder, shard, ["source", "frame_id", "content_hash"]).to_pylist():
                frame = row["frame_id"], row["content_hash"], row["frame_id"] in indexed
                found.setdefault(row["source"], []).append(frame)
        return {source: sorted(frames) for source, frames in found.items()}

    return store.reader.consistently(read)


def indexed_frames(store, state):
    files = (store.folder.fetch(file) for file in state.of_kind("index") if file.path.endswith(".arrow"))
    index = [decoded(pa.BufferReader(file)) for file in files]
    return sorted(row["frame_id"] for table in index for row in rows_at(table, list(range(len(table)))))


def dying_run(arguments, journal, *, below="", at=-1, side="before", victim="driver", env=None):
    """Run a command that is killed at a store operation. Returns its exit status and the operations that it began."""
    plan = {"journal": str(journal), "below": below, "at": at, "side": side, "victim": victim}
    hook = {"PYTHONPATH": str(Path(__file__).with_name("dying")), "DYING": json.dumps(plan)}
    status = run_and_outlast(
        psutil.Popen([FLOBJECT, *map(str, arguments)], env=os.environ | hook | (env or {}), **SILENT)
    )
    return status, journal.read_text().splitlines()[1:]


def run_and_outlast(command, look=lambda processes: None):
    """Wait for a command, and assert that all the processes that it started end with it. Returns its exit status."""
    family = set()
    while command.poll() is None:
        with suppress(psutil.NoSuchProcess):
            alive = command.children(recursive=True)
            family.update(alive)
            look([command, *alive])
        time.sleep(0.1)
    for process in psutil.wait_procs(family, timeout=10)[1]:
        with suppress(psutil.NoSuchProcess):
            assert process.status() == psutil.STATUS_ZOMBIE, process.cmdline()
    return command.returncode


def traces(needles, folder):
    """The files below a folder that hold any of these bytes, as they are or inside Parquet's compression."""

    def searchable(path):
        data = [path.read_bytes()]
        with suppress(pa.ArrowException, OSError):
            for column in pq.read_table(pa.BufferReader(data[0])).columns:
                data += [buffer.to_pybytes() for chunk in column.chunks for buffer in chunk.buffers() if buffer]
        return b"".join(data)

    files = {path: searchable(path) for path in Path(folder).rglob("*") if path.is_file()}
    return [path for path, data in files.items() if any(needle in data for needle in needles)]
