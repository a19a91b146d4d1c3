"""Bad inputs, failing storage and damaged stores."""

import errno
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from flobject_scale.errors import FlobjectError, StorageError
from flobject_scale.ingest import extract_task
from tests.support.films import shot, write_video
from tests.support.s3 import proxy, upload
from tests.support.stores import contents, make_corpus, quick_store, rows


def reasons(troubles):
    return {Path(trouble.source).name: trouble.reason for trouble in troubles}


def test_bad_files_are_quarantined_once(store, tmp_path):
    folder = tmp_path / "films"
    whole = write_video(folder / "cut.mkv", shot(9, 100)).read_bytes()
    for name, data in {
        "cut.mkv": whole[: len(whole) * 2 // 3],
        "empty.mp4": b"",
        "junk.avi": b"junk" * 999,
        "a.jpg": b"?",
    }.items():
        (folder / name).write_bytes(data)
    assert store.run(folder).failed == 3
    status = store.status()
    assert reasons(status.quarantined).keys() == {"empty.mp4", "junk.avi", "a.jpg"}
    assert "cut short" in reasons(status.partial)["cut.mkv"]
    assert store.run(folder).processed == 0
    assert store.run(folder, retry_failed=True).processed == 3
    write_video(folder / "empty.mp4", shot(10, 5))
    store.run(folder)
    assert store.status().videos == status.videos + 1


def test_a_crashing_input_spares_its_shard_mates(tmp_path, monkeypatch):
    folder, store = make_corpus(tmp_path / "films", range(12)), quick_store(tmp_path / "store")
    readable, crashes = extract_task.readable, []

    def crash(*_):
        decoders = [child for child in psutil.Process().children() if "decoder_process" in " ".join(child.cmdline())]
        crashes.append(max(decoders, key=lambda process: (process.create_time(), process.pid)))
        crashes[-1].send_signal(signal.SIGSEGV)
        return b""

    with monkeypatch.context() as patch:
        patch.setattr(
            extract_task,
            "readable",
            lambda blocks, *more: readable(blocks, *more)._replace(
                **{"read": crash} if "clip1." in blocks.file.uri else {}
            ),
        )
        store.extract(folder)
    assert len(set(crashes)) == 2
    assert store.status().videos == 11
    assert "crashed" in reasons(store.status().quarantined)["clip1.mp4"]
    store.extract(folder, retry_failed=True)
    assert store.status().videos == 12
    assert store.status().quarantined == []


def test_a_run_that_mostly_fails_stops_early(tmp_path):
    for number in range(300):
        (tmp_path / f"{number}.mp4").write_text("junk" * (number + 1))
    store = quick_store(tmp_path / "store")
    with pytest.raises(FlobjectError, match="of the first"):
        store.run(tmp_path)
    assert len(store.status().quarantined) < 150


def test_a_name_that_is_not_unicode_is_reported(store, corpus, tmp_path):
    folder = make_corpus(tmp_path / "films", [9])
    shutil.copy(corpus / "clip0.mp4", folder / os.fsdecode(b"caf\xe9.mp4"))
    store.run(folder)
    assert list(reasons(store.status().skipped).values()) == ["its name is not UTF-8; rename it"]


def test_a_full_disk_stops_the_run_and_condemns_nothing(corpus, expected, tmp_path, monkeypatch):
    store, room = quick_store(tmp_path / "store"), iter(range(14))

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(StorageError, match="free some space"):
            store.run(corpus)
    assert not store.status().quarantined
    store.run(corpus)
    assert contents(store) == expected


def test_unreachable_objects_are_skipped_and_tried_again(s3, bucket, corpus, tmp_path):
    source = upload(s3, corpus, bucket, "films")
    faults = {
        "clip1.mp4": (403, "AccessDenied"),
        "clip2.mp4": (403, "InvalidObjectState"),
        "clip3.mp4": (404, "NoSuchKey"),
    }
    with proxy(s3.meta.endpoint_url, lambda _, path: faults.get(path.rpartition("/")[2])) as server:
        store = quick_store(tmp_path / "store", source__endpoint_url=server.url, source__retry_seconds=0.1)
        store.extract(source)
        skipped = reasons(store.status().skipped)
        assert "denied" in skipped["clip1.mp4"]
        assert "archived" in skipped["clip2.mp4"]
        assert len(skipped) == 3

        faults = {"clip1.mp4": (500, "InternalError")}
        with pytest.raises(StorageError, match="S3 failed"):
            store.extract(source)
        faults = {}
        store.extract(source)
    status = store.status()
    assert status.videos == 6
    assert status.skipped == []
    assert status.quarantined == []
    assert {method for method, *_ in server.requests} == {"GET", "HEAD"}


@pytest.mark.parametrize(
    "kind", ["frames", "sources", "catalogue/shards", "catalogue/spare", "vocabulary", "features", "index", "models"]
)
@pytest.mark.parametrize("problem", ["missing", "cut short", "altered"])
def test_verify_finds_damage_and_run_mends_it(store, corpus, expected, kind, problem):
    victim = sorted(store.folder.paths(kind))[-(problem == "missing")]
    path = Path(store.folder.uri, victim)
    data = path.read_bytes()
    path.unlink()
    if problem != "missing":
        path.write_bytes(data[:-1] if problem == "cut short" else data[:99] + bytes([data[99] ^ 1]) + data[100:])
    assert [(damage.path, damage.problem) for damage in store.verify()] == [(victim, problem)]
    store.run(corpus / "clip0.mp4")
    assert store.verify() == []
    assert contents(store) == expected
    assert store.status().videos == 6


def test_a_damaged_shard_whose_video_is_gone_is_set_aside(tmp_path):
    folder, store = make_corpus(tmp_path / "films", [0, 1]), quick_store(tmp_path / "store")
    store.run(folder)
    shard = next(Path(store.folder.uri).glob("frames/*"))
    shard.write_bytes(damaged := shard.read_bytes()[:-99])
    shutil.rmtree(folder)
    store.verify()
    store.run(make_corpus(tmp_path / "others", [2]))
    assert [path.read_bytes() for path in Path(store.folder.uri).glob("damaged/*.parquet")] == [damaged]
    assert len(store.status().skipped) == 2
    assert len(rows(store)) == 6
