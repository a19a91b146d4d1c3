"""Exports into a folder that already has files: stale ones, damaged ones, and other people's."""

import gzip
import json
import os
import random
import shutil
import subprocess
from itertools import chain
from pathlib import Path

import cv2
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from flobject_scale.api.clips import export_selection
from flobject_scale.arguments import checked_filters
from flobject_scale.cli import app
from flobject_scale.errors import StoreBusyError, UsageError
from flobject_scale.export.clip_options import ClipOptions
from flobject_scale.export.lock import locked
from flobject_scale.export.selection import select_hits
from flobject_scale.progress import Progress
from flobject_scale.settings import Access
from flobject_scale.store import lease
from flobject_scale.store.folder import Folder
from tests.support.films import scenery, shot, transition, write_video
from tests.support.stores import FLOBJECT, dying_run, flobject, quick_store


def film(path, seed):
    """Two shots, of 0.4 and 0.8 s."""
    return write_video(path, chain(shot(2 * seed, 10, 96, 64, 1), shot(2 * seed + 1, 20, 96, 64, 1)))


def files(folder):
    """The bytes of each file that a user sees, and True for each folder."""
    paths = (path for path in Path(folder).rglob("*") if ".flobject" not in path.parts)
    return {str(path.relative_to(folder)): path.is_dir() or path.read_bytes() for path in paths}


def manifest(folder):
    return pq.read_table(folder / "manifest.parquet").to_pylist()


def stems(folder):
    return sorted(path.name.partition("_")[0] for path in folder.glob("*.mp4"))


def as_last_release_left_it(folder):
    shutil.rmtree(folder / ".flobject")


@pytest.fixture
def films(tmp_path):
    for seed, name in enumerate("ab"):
        film(tmp_path / f"films/{name}.mp4", seed)
    return tmp_path / "films"


@pytest.fixture
def store(films, tmp_path):
    store = quick_store(tmp_path / "store", extract__keep_pairs=True)
    store.extract(films)
    return store


@pytest.fixture
def out(store, tmp_path):
    """A folder with all four clips."""
    store.export_clips(tmp_path / "out")
    return tmp_path / "out"


class History:
    """Random changes to some films, their store and a folder of exports."""

    def __init__(self, root, seed):
        self.root = root
        self.random = random.Random(seed)
        self.numbers = iter(range(100 * seed, 100 * seed + 100))
        self.films = root / "films"
        self.out = root / "out"
        self.uri = root / "store"
        self.settings = {"extract__keep_pairs": True, "clips__copy_packets": False}
        self.add()
        self.add()

    @property
    def store(self):
        return quick_store(self.uri, **self.settings)

    def some_film(self):
        return self.random.choice(sorted(self.films.iterdir()))

    def new_path(self):
        return self.films / f"film{next(self.numbers)}.mp4"

    def add(self):
        film(self.new_path(), next(self.numbers))
        self.store.extract(self.films)

    def add_by_key_frames(self):
        quick_store(self.uri, extract__frames="key").extract(film(self.new_path(), next(self.numbers)))

    def rename(self):
        self.some_film().rename(self.new_path())
        self.store.extract(self.films)

    def replace(self):
        film(self.some_film(), next(self.numbers))
        self.store.extract(self.films)

    def touch(self):
        os.utime(self.some_film())

    def remove(self):
        path = self.some_film()
        self.store.remove(path)
        path.unlink()
        self.add()

    def forget(self):
        path = self.some_film()
        self.add()
        path.unlink()
        self.store.remove(path, gone=True)

    def move_store(self):
        self.uri = self.uri.rename(self.root / f"store{next(self.numbers)}")

    def change_settings(self):
        self.settings["clips__crf"] = self.random.randint(19, 40)

    def damage(self):
        for path in self.random.sample(clips := sorted(self.out.glob("*.mp4")), min(len(clips), 2)):
            data = path.read_bytes()
            path.write_bytes(self.random.choice([data[: len(data) // 2], data[:-50] + bytes(50), b""]))

    def export(self, out):
        assert not self.store.export_clips(out, min_duration=0.5).failed
        assert not self.store.export_clips(out, end=0.1).failed
        self.store.export_pairs(out)


@pytest.mark.parametrize("seed", range(2))
def test_after_any_history_the_folder_equals_a_fresh_export(tmp_path, seed):
    history = History(tmp_path, seed)
    steps = [
        *(history.add, history.add_by_key_frames, history.rename, history.replace, history.touch),
        *(history.remove, history.forget, history.move_store, history.change_settings, history.damage),
    ]
    history.random.shuffle(steps)
    history.export(history.out)
    for number, step in enumerate(steps):
        step()
        if step is steps[-1] or history.random.random() < 0.4:
            history.export(history.out)
            history.export(tmp_path / f"fresh{number}")
            assert files(history.out) == files(tmp_path / f"fresh{number}"), [s.__name__ for s in steps[: number + 1]]


def test_an_unchanged_folder_is_not_written_again_even_as_a_copy(store, out, tmp_path):
    done = store.export_clips(shutil.copytree(out, tmp_path / "copy"))
    assert (done.written, done.kept, done.removed) == (0, 4, 0)


def test_selections_add_up(store, films, tmp_path):
    store.export_clips(tmp_path / "out", sources=films / "a.mp4")
    done = store.export_clips(tmp_path / "out", sources=films / "b.mp4")
    assert done.others == 2
    assert [Path(row["source"]).stem for row in manifest(tmp_path / "out")] == ["a", "a", "b", "b"]


def test_other_selections_follow_renames_and_removals(store, films, out):
    (films / "a.mp4").rename(films / "c.mp4")
    store.extract(films)
    store.remove(films / "b.mp4")
    done = store.export_clips(out, min_duration=60)
    assert (done.written, done.removed) == (0, 2)
    assert stems(out) == ["c", "c"]
    assert {row["source"] for row in manifest(out)} == {str(films / "c.mp4")}


def test_a_rename_that_changes_only_the_case(store, films, out):
    (films / "a.mp4").rename(films / "A.mp4")
    store.extract(films)
    assert store.export_clips(out).written == 0
    assert stems(out) == ["A", "A", "b", "b"]


def test_a_new_repeat_leaves_the_folder(tmp_path):
    store = quick_store(tmp_path / "store")
    for name, size, crf in (("small", (192, 108), "30"), ("large", (320, 180), "16")):
        pictures = (cv2.resize(picture, size, interpolation=cv2.INTER_AREA) for picture in shot(1, 75))
        store.run(write_video(tmp_path / f"{name}.mp4", pictures, options={"crf": crf}))
        store.duplicates()
        store.export_clips(tmp_path / "out", without_repeats=True)
        assert stems(tmp_path / "out") == [name]


def test_a_search_replaces_its_hits_unless_a_query_failed(reference, tmp_path):
    def export_hits(seed, is_complete):
        hits = reference.search(scenery(seed), 1)
        selection = select_hits(hits, {"like": "q.png"}, is_complete=is_complete)
        export_selection(reference, tmp_path, selection, checked_filters({}), ClipOptions())
        return stems(tmp_path)

    assert export_hits(1, True) == ["clip1"]
    assert export_hits(2, False) == ["clip1", "clip2"]
    assert export_hits(3, True) == ["clip3"]


def test_clean_clips_keep_to_the_durations_and_replace_whole_ones(tmp_path):
    store = quick_store(tmp_path / "store")
    store.extract(write_video(tmp_path / "a.mp4", transition("dissolve", shot(1, 60), shot(2, 90), 24)))
    short, long = store.shots()
    assert short.clean_end - short.clean_start < 1.7 < short.end - short.start
    store.export_clips(tmp_path / "out", min_duration=1.7)
    flobject("export", "clips", "--store=store", "--out=out", "--clean", "--min-duration=1.7", cwd=tmp_path)
    assert [(row["start"], row["end"]) for row in manifest(tmp_path / "out")] == [(long.clean_start, long.clean_end)]
    store.export_clips(tmp_path / "short", clean=True, max_duration=1.7)
    assert [row["end"] for row in manifest(tmp_path / "short")] == [short.clean_end]

    (tmp_path / "a.mp4").unlink()
    before = files(tmp_path / "out")
    assert store.export_clips(tmp_path / "out", min_duration=1.7).failed
    assert files(tmp_path / "out") == before


def test_good_clips_outlast_a_source_that_is_out_of_reach(store, films, out):
    before = files(out)
    films.rename(films.with_name("unmounted"))
    assert not store.export_clips(out).failed
    assert len(quick_store(store.folder.uri, clips__crf=30).export_clips(out).failed) == 2
    assert files(out) == before


def test_a_damaged_clip_that_cannot_be_mended_leaves_the_manifest(store, films, out):
    os.truncate(out / manifest(out)[0]["file"], 900)
    (films / "a.mp4").unlink()
    assert [failure.clips for failure in store.export_clips(out).failed] == [1]
    assert len(manifest(out)) == 3


@pytest.mark.parametrize("other", ["elsewhere", "a copy", "in its place"])
def test_another_stores_clips_stay(store, films, out, tmp_path, other):
    before = {name: data for name, data in files(out).items() if name.endswith(".mp4")}
    uri = store.folder.uri if other == "in its place" else tmp_path / "other"
    if other == "a copy":
        shutil.copytree(store.folder.uri, uri)
    elif other == "in its place":
        shutil.rmtree(uri)
    second = quick_store(uri, clips__crf=40, clips__copy_packets=False)
    second.extract(film(films / "a.mp4", 7))
    if other != "in its place":
        second.extract(films / "b.mp4")
        second.export_clips(out)
        second.remove(films / "b.mp4")
    second.export_clips(out)
    assert files(out).items() >= before.items()
    assert len(manifest(out)) == 6


def test_a_users_files_stay(store, films, out):
    first, _, third, fourth = (out / row["file"] for row in manifest(out))
    shutil.copy(first, out / first.name.replace("a_", "favourite_"))
    shutil.copy(films / "a.mp4", first)  # as if edited
    shutil.copy(films / "a.mp4", third)
    (out / "notes.txt").write_text("mine")
    own = {name: data for name, data in files(out).items() if name.startswith(("fav", "notes", first.name, third.name))}
    store.remove(films / "b.mp4")
    [failure] = store.export_clips(out).failed
    assert f"{first.name} is in the way" in failure.reason
    assert files(out).items() >= own.items()
    assert not fourth.exists()
    assert len(manifest(out)) == 1


def test_neither_list_can_name_a_file_outside_the_folder(store, films, out):
    table = pq.read_table(out / "manifest.parquet")
    rows = [row | {"file": "../films/b.mp4", "source_id": "0" * 32} for row in table.to_pylist()]
    pq.write_table(pa.Table.from_pylist(rows, table.schema), out / "manifest.parquet")
    (out / ".flobject/clips.json.gz").write_bytes(
        gzip.compress(json.dumps({"entries": {"../films/a.mp4": {}}}).encode())
    )
    store.export_clips(out)
    assert len(list(films.iterdir())) == 2


def test_a_folder_without_a_ledger_is_taken_up(store, films, out, tmp_path):
    other = quick_store(tmp_path / "other")
    other.extract(film(tmp_path / "theirs.mp4", 9))
    other.export_clips(out)
    store.export_pairs(out)
    store.export_pairs(tmp_path / "one", films / "b.mp4")
    shutil.copy(tmp_path / "one/pairs.csv", out)  # a second export replaced the list, and left the files
    as_last_release_left_it(out)
    (films / "a.mp4").rename(films / "c.mp4")
    film(films / "b.mp4", 5)
    store.extract(films)
    for folder in (out, tmp_path / "fresh"):
        store.export_clips(folder)
        store.export_pairs(folder)
    other.export_clips(tmp_path / "fresh")
    assert files(out) == files(tmp_path / "fresh")


def test_two_exports_at_once_lose_nothing(reference, corpus, place):
    command = [FLOBJECT, "export", "clips", "--store", reference.folder.uri, "--out", place, "--workers=0"]
    folder = Folder(place, Access())
    with locked(Folder(f"{place}/.flobject", Access()), Progress()):  # so that they start together
        exports = [
            subprocess.Popen([*command, f"--source={corpus}/clip{digits}.mp4"], stderr=subprocess.PIPE, text=True)
            for digits in ("[012]", "[345]")
        ]
        for process in exports:
            assert "waiting" in process.stderr.readline()
    for process in exports:
        process.communicate()
        assert process.returncode == 0
    listed = pq.read_table(pa.BufferReader(folder.read("manifest.parquet")))["file"].to_pylist()
    assert len(listed) == 6
    assert sorted(folder.paths()) == [*listed, "manifest.parquet"]


def test_a_silent_export_on_another_machine_is_overtaken(tmp_path):
    folder = Folder(str(tmp_path), Access())
    with locked(folder, Progress()) as check:
        claim = json.loads((tmp_path / "lease/1.json").read_text())
        silent = claim | {"machine": "another", "time": claim["time"] - lease.LAPSE_SECONDS}
        (tmp_path / "lease/1.json").write_text(json.dumps(silent))
        with locked(folder, Progress()), pytest.raises(StoreBusyError):
            check()
    assert list(folder.paths()) == []


def test_a_killed_export_blocks_nothing_and_leaves_nothing(store, films, out, tmp_path):
    (films / "a.mp4").rename(films / "c.mp4")
    film(films / "b.mp4", 5)
    store.extract(films)
    command = ["export", "clips", "--store", store.folder.uri, "--out", out, "--workers=0"]
    status, _ = dying_run(command, tmp_path / "journal", at=5, side="after")
    assert status == -9
    (out / f".{manifest(out)[0]['file']}.0a1b2c3d.tmp").write_bytes(b"half a clip")
    store.remove(films / "b.mp4")
    store.export_clips(out)
    store.export_clips(tmp_path / "fresh")
    assert files(out) == files(tmp_path / "fresh")


@pytest.mark.parametrize("method", ["export_clips", "export_pairs"])
def test_no_export_goes_into_a_store(store, reference, tmp_path, method):
    (tmp_path / "link").symlink_to(store.folder.uri)
    for place in (store.folder.uri, tmp_path / "link/a/b", f"{reference.folder.uri}/frames"):
        with pytest.raises(UsageError, match="is in the store"):
            getattr(store, method)(place)


@pytest.mark.parametrize(("method", "index"), [("export_clips", "manifest.parquet"), ("export_pairs", "pairs.csv")])
def test_a_strangers_index_is_refused(store, tmp_path, method, index):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / index).write_text("image,next_image\n")
    with pytest.raises(UsageError, match="is not from an export"):
        getattr(store, method)(tmp_path / "out")
    assert os.listdir(tmp_path / "out") == [index]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["export", "hits", "q.png"], "a.csv"),
        (["export", "model"], "a.npz"),
        *((["shots"], f"a.{suffix}") for suffix in ("csv", "edl", "json", "txt")),
    ],
)
def test_a_file_replaces_only_an_earlier_export(reference, tmp_path, monkeypatch, command, name):
    def write(path):
        CliRunner().invoke(app, [*command, f"--store={reference.folder.uri}", f"--out={path}"], catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    cv2.imwrite("q.png", scenery(1))
    write(name)
    exported = Path(name).read_bytes()
    Path(name).write_bytes(exported[:-1])
    write(name)
    assert len(Path(name).read_bytes()) == len(exported)
    Path(name).write_text("source,start,my notes")
    with pytest.raises(UsageError, match="did not write it"):
        write(name)
    with pytest.raises(UsageError, match="is in the store"):
        write(f"{reference.folder.uri}/{name}")
