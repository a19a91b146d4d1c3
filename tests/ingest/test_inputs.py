import os

import pytest

from flobject_scale.errors import UsageError
from flobject_scale.files.storage import storage_for
from flobject_scale.ingest.listing.csv_list import read_rows
from flobject_scale.ingest.listing.inputs import list_inputs
from flobject_scale.settings import Access

MEDIA = ["A.MOV", "Trip [2020]/a.mp4", "Trip [2020]/b.jpg", "old/a.mp4", "old/deep/c.mkv"]
OTHER = ["a.srt", "._A.MOV", ".cache/d.mp4", "@eaDir/a.mp4/thumb.jpg", "store/report.png"]


@pytest.fixture
def listed(place):
    for name in MEDIA + OTHER:
        storage_for(place, Access()).write(f"{place}/{name}", b"x")

    def listed(*names, exclude=()):
        listing = list_inputs([f"{place}/{name}" for name in names], Access(), store=f"{place}/store", exclude=exclude)
        return sorted(uri.removeprefix(f"{place}/") for uri in listing.inputs)

    return listed


def test_folders_files_and_globs(listed):
    assert listed("") == listed("", "old", "A.MOV") == MEDIA
    assert listed("Trip [2020]") == MEDIA[1:3]
    assert listed("Trip [2020]/*.mp4") == [MEDIA[1]]
    assert listed("**/a.mp4") == [MEDIA[1], MEDIA[3]]
    assert listed("o*") == listed("[no]ld") == MEDIA[3:]


def test_exclusions(listed, place):
    assert listed("", exclude=["old"]) == listed("", exclude=[f"{place}/old/*"]) == MEDIA[:3]
    assert listed("", exclude=["*.mp4", "Trip [2020]", "deep/"]) == ["A.MOV"]
    assert listed("", exclude=["pla*"]) == MEDIA


def test_a_list_starts_from_its_own_folder(listed, place):
    storage_for(place, Access()).write(f"{place}/old/list.CSV", b"path\n../A.MOV\ndeep\\c.mkv\ngone.mp4\n")
    assert listed("old/list.CSV") == ["A.MOV", "old/deep/c.mkv", "old/gone.mp4"]


def test_a_link_up_the_tree_is_not_followed(tmp_path):
    (tmp_path / "films").mkdir()
    (tmp_path / "films/up").symlink_to(tmp_path)
    for name in ("private.mp4", "films/a.mp4"):
        (tmp_path / name).touch()
    assert list(list_inputs([f"{tmp_path}/films"], Access(), store="/s").inputs) == [f"{tmp_path}/films/a.mp4"]


def test_a_glob_over_a_loop_of_links_ends(tmp_path):
    for name, other in ("ab", "ba"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "film.mp4").touch()
        for link in ("one", "two"):
            (tmp_path / name / link).symlink_to(tmp_path / other)
    assert len(list_inputs([f"{tmp_path}/**/*.mp4"], Access()).inputs) == 2


def test_an_unreadable_folder_is_kept_to_be_reported_whatever_its_name(tmp_path, monkeypatch):
    (tmp_path / "2024.01").mkdir()
    scandir = os.scandir

    def forbidding(path):
        if path.endswith("2024.01"):
            raise PermissionError
        return scandir(path)

    monkeypatch.setattr(os, "scandir", forbidding)
    assert list(list_inputs([str(tmp_path)], Access()).inputs) == [f"{tmp_path}/2024.01"]


def read_list(data, uri):
    return [(row.path, row.partner) for row in read_rows(data, uri)]


CLEAN = "image,next_image\nété 1.png,été 2.png\nstill.png,\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("image,next_image", '"Image", "Next Image" ').encode(),
        ("sep=,\nMy pairs, 2020\n\n" + CLEAN.replace("\n", "\n,\n\n")).encode(),
        "next_image,note,IMAGE\nété 2.png,x,été 1.png\n,,still.png".encode(),
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(data):
    assert read_list(data, "/l/a.csv") == [("/l/été 1.png", "/l/été 2.png"), ("/l/still.png", "")]


def test_a_single_column_keeps_its_commas():
    assert read_list(b'path\na, b.mp4\n"c;d.mp4"\n', "/l/a.csv") == [("/l/a, b.mp4", ""), ("/l/c;d.mp4", "")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.mp4\n", "no header"),
        ("path,note\na,b.mp4,x\n", "line 2: more cells"),
        ("path,image\n", "more than one"),
        ('path,note\na.mp4,"5 inch\nb.mp4,x\n', "line 2: .* quotes"),
        ("image,nextimage\n", "name it `next_image`"),
    ],
)
def test_an_ambiguous_list_names_the_cause(text, message):
    with pytest.raises(UsageError, match=message):
        read_list(text.encode(), "/l/a.csv")
