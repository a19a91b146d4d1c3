"""`remove` where one content has several names, and its dry run."""

import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from flobject_scale.errors import UsageError
from tests.support.films import shot, write_video
from tests.support.stores import flobject, quick_store, rows


def files_of(store):
    return {path: path.read_bytes() for path in Path(store.folder.uri).rglob("*") if path.is_file()}


def names_in(store):
    return sorted(Path(name).name for row in rows(store, "sources") for name in row["names"])


@pytest.fixture(params=[shutil.copy, os.symlink, os.link], ids=["copy", "symbolic link", "hard link"])
def twins(request, tmp_path):
    """A store of keeper.mp4 and an identical copy.mp4."""
    request.param(write_video(tmp_path / "films/keeper.mp4", shot(1, 10)), tmp_path / "films/copy.mp4")
    store = quick_store(tmp_path / "store")
    store.extract(tmp_path / "films")
    return store


def test_a_name_that_was_not_given_stops_the_removal(twins, tmp_path):
    before = files_of(twins)
    with pytest.raises(UsageError, match=r"keeper\.mp4.*--only-these.*--all-names"):
        twins.remove(tmp_path / "films/copy.mp4")
    assert files_of(twins) == before
    assert len(twins.remove(tmp_path / "films")) == 2


def test_only_these_keeps_the_content_wherever_its_other_name_goes(twins, tmp_path):
    films = tmp_path / "films"
    before = rows(twins)
    assert twins.remove(films / "copy.mp4", only_these=True) == [str(films / "copy.mp4")]
    twins.remove(films / "copy.mp4")  # it is out already
    twins.extract(films)
    assert names_in(twins) == ["keeper.mp4"]
    shutil.copy(films / "keeper.mp4", films / "moved.mp4")
    (films / "keeper.mp4").unlink()
    twins.extract(films)
    assert names_in(twins) == ["moved.mp4"]
    assert rows(twins) == before


def test_a_name_that_was_forgotten_alone_is_let_back_alone(tmp_path):
    films = tmp_path / "films"
    write_video(films / "a.mp4", shot(1, 10))
    for name in ("b.mp4", "c.mp4"):
        shutil.copy(films / "a.mp4", films / name)
    store = quick_store(tmp_path / "store")
    store.extract(films)
    store.remove(films / "[ab].mp4", only_these=True)
    assert store.remove(films / "a.mp4", undo=True) == [str(films / "a.mp4")]
    store.extract(films)
    assert names_in(store) == ["a.mp4", "c.mp4"]
    store.remove(films / "b.mp4", all_names=True)
    assert rows(store) == []


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("clip0.mp4", {}),
        ("clip1.mp4", {"only_these": True}),
        ("clip1.mp4", {"all_names": True}),
        ("", {"gone": True}),
        ("clip3.mp4", {"undo": True}),
    ],
)
def test_a_dry_run_gives_the_same_names_and_writes_nothing(corpus, tmp_path, name, options):
    films = shutil.copytree(corpus, tmp_path / "films", ignore=shutil.ignore_patterns("clip[45].mp4"))
    shutil.copy(films / "clip1.mp4", films / "twin.mp4")
    store = quick_store(tmp_path / "store")
    store.extract(films)
    store.remove(films / "clip3.mp4")
    (films / "clip2.mp4").unlink()
    before = files_of(store)
    names = store.remove(films / name, dry_run=True, **options)
    assert files_of(store) == before
    assert names
    assert store.remove(films / name, **options) == names
    assert files_of(store) != before


def test_the_command_refuses_and_then_says_what_it_would_remove(tmp_path):
    copy = shutil.copy(write_video(tmp_path / "films/keeper.mp4", shot(1, 10)), tmp_path / "films/copy.mp4")
    quick_store(tmp_path / "store").extract(tmp_path / "films")
    command = ["remove", copy, "--store", tmp_path / "store", "--json"]
    assert flobject(*command).returncode == 2
    result = flobject(*command, "--all-names", "--dry-run")
    assert json.loads(result.stdout) == {"would_remove": [str(copy), str(tmp_path / "films/keeper.mp4")]}
    assert "sources to delete: 1" in result.stderr


@pytest.fixture
def pairs(tmp_path):
    """A store of two identical pairs, a1 with b1 and a2 with b2."""
    for letter, picture in zip("ab", shot(1, 2), strict=True):
        for number in "12":
            Image.fromarray(picture).save(tmp_path / f"{letter}{number}.png")
    (tmp_path / "list.csv").write_text("image,next_image\na1.png,b1.png\na2.png,b2.png\n")
    store = quick_store(tmp_path / "store")
    store.extract(tmp_path / "list.csv")
    return store


def test_a_second_image_with_another_name_stops_the_removal(pairs, tmp_path):
    with pytest.raises(UsageError, match=r"b2\.png"):
        pairs.remove(tmp_path / "b1.png")
    pairs.remove(tmp_path / "b1.png", all_names=True)
    pairs.extract(tmp_path / "list.csv")
    assert pairs.status().pairs == 0
    assert names_in(pairs) == ["a1.png", "a2.png"]


def test_only_the_pair_of_the_given_second_image_becomes_a_still(pairs, tmp_path):
    pairs.remove(tmp_path / "b1.png", only_these=True)
    assert pairs.status().pairs == 1
    pairs.extract(tmp_path / "list.csv")
    assert {Path(row["source"]).name: row["pairs"] for row in rows(pairs, "sources")} == {"a1.png": 0, "a2.png": 1}


def test_a_still_that_is_a_pairs_second_image_too_can_go_alone(pairs, tmp_path):
    still = shutil.copy(tmp_path / "b1.png", tmp_path / "still.png")
    pairs.extract(still)
    with pytest.raises(UsageError, match=r"b1\.png, .*b2\.png"):
        pairs.remove(still)
    pairs.remove(still, only_these=True)
    pairs.extract([tmp_path / "list.csv", still])
    assert pairs.status().pairs == 1
    assert names_in(pairs) == ["a1.png", "a2.png"]


def test_relocate_compares_a_pairs_second_image(pairs, tmp_path):
    other = bytearray((tmp_path / "b1.png").read_bytes())
    other[-1] ^= 1
    (tmp_path / "other.png").write_bytes(other)
    with pytest.raises(UsageError, match="none of the 1 files"):
        pairs.relocate(tmp_path / "b1.png", tmp_path / "other.png")
    assert pairs.relocate(tmp_path / "b1.png", shutil.copy(tmp_path / "b1.png", tmp_path / "same.png")).moved == 1
