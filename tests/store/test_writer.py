import json
import time

import pytest

from flobject_scale.errors import FlobjectError, StoreBusyError, UsageError
from flobject_scale.settings import Access
from flobject_scale.store import lease, log
from flobject_scale.store.folder import Folder
from flobject_scale.store.reader import Reader
from flobject_scale.store.writer import Writer


@pytest.fixture
def folder(place):
    return Folder(place, Access())


def put(writer, data=b"data"):
    return writer.outbox.put("labels", "parquet", data)


def test_only_the_stores_own_unlisted_files_are_deleted(folder):
    with Writer(folder) as writer:
        kept, dropped, _uncommitted = put(writer), put(writer), put(writer)
        writer.commit([kept, dropped])
        writer.commit(drop=[dropped])
        folder.write("labels/notes.txt", b"a user's")
        folder.write(f"labels/.{kept.path.rpartition('/')[2]}.1234.tmp", b"half written")
        for copy in ("backup/", "labels/nested/"):
            folder.write(copy + dropped.path, b"somebody's copy")
    assert folder.read(f"backup/{dropped.path}")
    assert set(folder.paths("labels", hidden=True)) == {kept.path, "labels/notes.txt", f"labels/nested/{dropped.path}"}


def test_a_second_writer_waits_for_a_live_one(folder):
    with Writer(folder) as first:
        first.commit([put(first)])
        with pytest.raises(StoreBusyError, match="is writing"):
            Writer(folder)
    assert len(Writer(folder).state.files) == 1


def test_the_loser_of_a_race_to_claim_touches_nothing(folder):
    loser = Writer(folder)
    with Writer(folder) as winner:
        file = put(winner)
        with pytest.raises(StoreBusyError), loser:
            put(loser)
        winner.commit([file])
    assert folder.fetch(file) == b"data"


def test_a_paused_writer_is_overtaken_and_then_stops_without_harm(folder, monkeypatch):
    paused = Writer(folder)
    paused.commit([early := put(paused)])
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 60)
    with Writer(folder) as later:
        theirs = put(later)
        with pytest.raises(StoreBusyError, match="taken over"), paused:
            paused.commit([put(paused)], drop=[early])
        later.commit([theirs])
    assert set(folder.paths("labels")) == log.load(folder).files.keys() == {early.path, theirs.path}


def test_a_writer_elsewhere_lives_by_its_heartbeat(folder, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.02)
    claim = lease.new_claim(0).model_copy(update={"machine": "another", "time": time.time() - 60})
    assert not lease.is_alive(folder, claim)
    with lease.beating(folder, claim):
        while not list(folder.paths("lease")):
            time.sleep(0.02)
    assert lease.is_alive(folder, claim)


def test_a_transaction_is_all_or_nothing(folder):
    with Writer(folder) as writer:
        with pytest.raises(ZeroDivisionError), writer.transaction():
            writer.commit([put(writer)]) or 1 / 0
        with writer.transaction():
            writer.commit([first := put(writer)])
            writer.commit([second := put(writer)], drop=[first])
            assert not log.load(folder).files
    assert list(log.load(folder).files) == list(folder.paths("labels")) == [second.path]


def test_a_reader_follows_a_file_that_was_replaced(folder):
    with Writer(folder) as writer:
        writer.commit([old := put(writer, b"old")])

    def read(catalogue):
        state = catalogue.state
        if old.path in state.files:
            with Writer(folder) as writer:
                writer.commit([put(writer, b"new")], [old])
        return folder.fetch(state.newest("labels"))

    assert Reader(folder).consistently(read) == b"new"


def test_a_folder_that_is_not_a_store_is_refused(folder):
    folder.write("labels/thesis.parquet", b"years of work")
    with pytest.raises(UsageError, match="not a store"):
        Writer(folder)
    assert list(folder.paths()) == ["labels/thesis.parquet"]


def commit_thrice(folder):
    for _ in range(3):
        with Writer(folder) as writer:
            writer.commit([put(writer)])


def test_the_log_is_pruned_and_a_damaged_snapshot_costs_nothing(folder):
    commit_thrice(folder)
    paths, files = sorted(folder.paths("log")), log.load(folder).files
    assert len(paths) == 3 + 2  # the last writer's records, and the snapshots before and after them
    folder.write(paths[-1], folder.read(paths[-1])[:-9])
    assert log.load(folder).files == files


def test_a_writer_that_slept_through_pruning_cannot_claim(folder):
    commit_thrice(folder)
    sleeper = Writer(folder)
    commit_thrice(folder)
    with pytest.raises(StoreBusyError), sleeper:
        sleeper.commit([put(sleeper)])
    assert len(log.load(folder).files) == len(list(folder.paths("labels"))) == 6


def test_an_overtaken_writer_is_still_stopped_after_pruning(folder, monkeypatch):
    paused = Writer(folder)
    paused.commit([put(paused)])
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 60)
    commit_thrice(folder)
    with pytest.raises(StoreBusyError, match="taken over"), paused:
        paused.commit([put(paused)])
    assert len(log.load(folder).files) == len(list(folder.paths("labels"))) == 4


def test_a_reader_catches_up_after_pruning(folder):
    commit_thrice(folder)
    reader = Reader(folder)
    reader.state()
    commit_thrice(folder)
    assert len(reader.state().files) == 6


def test_a_large_store_is_searched_for_leftovers_only_after_a_failure(folder, monkeypatch):
    monkeypatch.setattr("flobject_scale.store.writer._LISTED_ALWAYS", -1)
    with pytest.raises(ZeroDivisionError), Writer(folder) as writer:
        put(writer) and 1 / 0
    with Writer(folder):
        pass
    assert list(folder.paths("labels")) == []
    folder.write(f"labels/c{0:010d}-{0:016x}.parquet", b"left over")
    commit_thrice(folder)
    assert len(list(folder.paths("labels"))) == 4


def test_a_newer_format_is_refused(store):
    store.folder.write(log.record_path(log.load(store.folder).length), json.dumps({"format": 99, "new": 1}).encode())
    with pytest.raises(FlobjectError, match="upgrade"):
        store.status()
