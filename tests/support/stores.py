"""Running the product, and reading what it made."""

import io
import json
import os
import subprocess
import sys
import time
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flobject_scale import cli, open_store
from flobject_scale.search.index.blocks import IndexBlock
from flobject_scale.store import tables
from flobject_scale.store.entries import frame_id, source_id_of
from flobject_scale.store.index_files import IndexFiles
from tests.support.films import shot, write_video

FLOBJECT = str(Path(sys.executable).with_name("flobject"))
QUICK = {
    "extract.size": 96,
    "extract.every": 0.2,
    "features.set": "classic",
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


def flobject(*arguments, cwd="."):
    """Run a command in this process, which saves a second of imports. The result is like `flobject_process`'s."""
    command = [FLOBJECT, *map(str, arguments)]
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with (
        chdir(cwd),
        patch.object(sys, "argv", command),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        pytest.raises(SystemExit) as ending,
    ):
        cli.main()
    status = ending.value.code or 0
    if isinstance(status, str):  # as the interpreter does with a message
        print(status, file=stderr)
        status = 1
    for stream in (stdout, stderr):
        stream.seek(0)
    return subprocess.CompletedProcess(command, status, stdout.read(), stderr.read())


def flobject_process(*arguments, env=None, cwd=None):
    """Run the installed command, for a test of its environment, its imports, its Ray, or all that it prints."""
    command = [FLOBJECT, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | (env or {}), cwd=cwd, capture_output=True, text=True, timeout=300)


def rows(store, kind="frames"):
    """The rows of every file of one kind that is really there, listed in the log or not."""
    paths = [path for path in store.folder.paths(kind) if path.endswith(".parquet")]
    parts = (pq.read_table(pa.BufferReader(store.folder.read(path))) for path in paths)
    return sorted(
        (row for part in parts for row in part.to_pylist()),
        key=lambda row: (*row.keys(), *row.values())[: len(row) + 1],
    )


def shards(store):
    return list(store.reader.catalogue().shards.rows())


def contents(store):
    """Everything that must not depend on how a store came to be."""
    catalogue = store.reader.catalogue()
    unlisted = ("log/", "damaged/", "report.html", "commits.txt")
    data = {path for path in store.folder.paths(hidden=True) if not path.startswith(unlisted)}
    assert data == {file.path for file in catalogue.files()}
    return {
        "frames": rows(store),
        "features": rows(store, "features"),
        "shots": sorted((row | {"source": ""} for row in rows(store, "shots")), key=lambda row: row["frame_id"]),
        "sources": [(row["source_id"], row["names"], row["content"], row["frames"]) for row in rows(store, "sources")],
        "indexed": indexed_frames(catalogue),
        "model": [file.sha256 for file in catalogue.state.of_kind("models")],
    }


def frames_by_source(store):
    """What a reader finds at one commit: each name's frames, and which of them the index has."""

    def read(catalogue):
        found, indexed = {}, indexed_frames(catalogue)
        for shard in catalogue.shards.rows():
            for row in tables.read_columns(store.folder, shard.file, ["frame_id", "content_hash"]).to_pylist():
                for name in catalogue.sources.get(source_id_of(row["frame_id"])).names:
                    found.setdefault(name, []).append((*row.values(), row["frame_id"] in indexed))
        return {name: sorted(frames) for name, frames in found.items()}

    return store.reader.consistently(read)


def indexed_frames(catalogue):
    files = (file for key in catalogue.state.indexes.values() for file in IndexFiles.of(catalogue.state, key).blocks)
    frames = (row for file in files for row in IndexBlock.read(catalogue.folder, file).frames.tolist() if row[0])
    return sorted(frame_id(key.decode(), np.nan_to_num(time)) for key, time, *_ in frames)


def dying_run(arguments, journal, *, below="", at=-1, side="before", victim="driver", env=None):
    """Run a command that is killed at a store operation. Returns its exit status and the operations that it began."""
    plan = {"journal": str(journal), "below": below, "at": at, "side": side, "victim": victim}
    paths = [str(Path(__file__).with_name("dying")), os.environ.get("PYTHONPATH")]
    hook = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "DYING": json.dumps(plan)}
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
