"""Huge files, names that are not UTF-8 and full disks end in one line, not in a traceback."""

import json
import os
import re
import resource
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from PIL import Image
from typer.main import get_command

from flobject_scale.cli import app
from flobject_scale.cli.packing import packed
from flobject_scale.cluster.session import session
from flobject_scale.errors import FlobjectError, StorageError, UsageError
from flobject_scale.job import NEEDS
from tests.support.films import scenery
from tests.support.stores import FLOBJECT, quick_store

LATIN = os.fsdecode(b"caf\xe9")
IMPORT = "import-labels notes --images images --store store --workers=0"
COMMANDS = get_command(app).commands


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def annotated(stem, seed=0, *, images="images", notes="notes", labels=("car",)):
    for folder in (images, notes):
        os.makedirs(folder, exist_ok=True)
    Image.fromarray(scenery(seed, 128, 96)).save(f"{images}/{stem}.jpg")
    shapes = [{"label": label, "points": [[10, 10], [60, 50]], "shape_type": "rectangle"} for label in labels]
    Path(f"{notes}/{stem}.json").write_text(json.dumps({"shapes": shapes}))


def sparse(name, size=5 * 10**9):
    with open(name, "wb") as file:
        file.truncate(size)


def stderr_within(gigabytes, command):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (int(gigabytes * 10**9),) * 2)

    env = os.environ | {"OMP_NUM_THREADS": "1"}  # each thread's buffers count toward the cap
    return subprocess.run([FLOBJECT, *command.split()], env=env, preexec_fn=cap, capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("huge.csv", "extract huge.csv --store store --workers=0"),
        ("huge.txt", f"{IMPORT} --classes huge.txt"),
        ("huge.txt", f"{IMPORT} --synonyms huge.txt"),
        ("huge.txt", f"{IMPORT} --only huge.txt"),
        ("huge.csv", "evaluate classify huge.csv"),
        ("huge.toml", "status --store store --config huge.toml"),
        ("huge.json", IMPORT.replace("notes", "huge.json")),
    ],
)
def test_a_huge_file_is_refused_unread(name, command):
    annotated("a")
    sparse(name)
    assert re.fullmatch(rf"error: \S*{name} is over the limit of .*\n", stderr_within(4, command))


def test_a_lack_of_memory_is_one_line():
    sparse("large.csv", 990 * 10**6)
    assert stderr_within(0.95, "extract large.csv --store store --workers=0").startswith("error: out of memory; ")


def test_a_huge_annotation_among_others_is_skipped():
    annotated("a")
    sparse("notes/huge.json")
    [line] = quick_store("store").import_labels("notes", "images").skipped
    assert "huge.json is over the limit of 2,000 MB" in line


@pytest.mark.parametrize("command", ["run huge.csv --store store", f"{IMPORT} --classes huge.csv"])
def test_a_huge_file_is_not_packed_into_a_job(tmp_path, command):
    sparse("huge.csv", 1001 * 10**6)
    with pytest.raises(FlobjectError, match="over the limit"):
        packed(COMMANDS[command.split()[0]], command.split(), tmp_path)


def test_an_image_whose_name_is_not_utf8_is_skipped():
    annotated("a")
    annotated(LATIN, 1)
    result = quick_store("store").import_labels("notes", "images")
    assert result.images == 1
    assert result.skipped == [f"{Path.cwd()}/images/caf\\xe9.jpg: its name is not UTF-8; rename it"]


def test_a_folder_of_images_whose_name_is_not_utf8_is_named():
    annotated("a", images=LATIN)
    with pytest.raises(FlobjectError, match=r"caf\\xe9/a.jpg: its name is not UTF-8"):
        quick_store("store").import_labels("notes", LATIN)


def test_annotations_are_read_whatever_their_path():
    annotated("a", notes=LATIN)
    assert quick_store("store").import_labels(LATIN, "images").objects == 1


def test_an_object_whose_class_is_not_unicode_is_skipped():
    annotated("a", labels=("car", LATIN))
    result = quick_store("store").import_labels("notes", "images")
    assert result.objects == 1
    assert result.skipped[0].endswith("its name is not valid Unicode")


@pytest.mark.parametrize("source", [LATIN, f"{LATIN}/list.csv"], ids=["folder", "list"])
def test_a_name_that_is_not_utf8_is_not_packed_into_a_job(tmp_path, source):
    os.mkdir(LATIN)
    Path(LATIN, "list.csv").write_text("path\na.mp4")
    with pytest.raises(UsageError, match="not UTF-8"):
        packed(COMMANDS["run"], ["run", source, "--store=store"], tmp_path)


def test_a_full_temporary_folder_is_named_when_a_job_is_packed(tmp_path):
    (tmp_path / NEEDS).symlink_to("/dev/full")
    with pytest.raises(StorageError, match=f"{tempfile.gettempdir()} is full; .* TMPDIR"):
        packed(COMMANDS["run"], ["run", "films", "--store=store"], tmp_path)


def test_ray_is_not_started_in_a_nearly_full_folder(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=16_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(StorageError, match=r"is full; .* RAY_TMPDIR"), session(None, 1):
        pass
