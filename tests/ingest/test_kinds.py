"""What a file is taken for, and the small real files that other tools are reported to fail on."""

import csv

import numpy as np
import pytest
from PIL import Image

from flobject_scale import open_store
from flobject_scale.media import jpeg
from tests.support.films import difference, scenery, shot, write_video
from tests.support.stores import quick_store, rows


def kinds(store):
    return {row["source"].rpartition("/")[2]: row["kind"] for row in rows(store, "sources") if row["frames"]}


def test_content_decides_what_a_file_is(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for seed, (name, kind) in enumerate({"a.mp4": "JPEG", "b.gif": "WEBP", "c.insp": "JPEG", "d.mpo": "MPO"}.items()):
        Image.fromarray(scenery(seed)).save(folder / name, kind)
    for seed, (name, kind) in enumerate({"e.jpg": "mp4", "f.png": "ts", "g.360": "mp4", "h.insv": "mkv"}.items()):
        write_video(tmp_path / f"x.{kind}", shot(seed, 5)).rename(folder / name)
    first, *rest = map(Image.fromarray, shot(9, 5))
    first.save(folder / "i.png", save_all=True, append_images=rest)
    (store := quick_store(tmp_path / "store")).extract(folder)
    assert [kind for _, kind in sorted(kinds(store).items())] == ["image"] * 4 + ["video"] * 5


@pytest.mark.parametrize("name", ["#snapshot", "#recycle", "@Recycle", "@Recently-Snapshot", "$Recycle.Bin"])
def test_a_file_servers_own_folders_are_passed_over(tmp_path, name):
    for seed, path in enumerate((tmp_path / "in" / "a.mp4", tmp_path / "in" / name / "b.mp4")):
        write_video(path, shot(seed, 3))
    (store := quick_store(tmp_path / "store")).extract(tmp_path / "in")
    assert list(kinds(store)) == ["a.mp4"]


@pytest.fixture(scope="module")
def field(real_data, tmp_path_factory):
    """The frames of each case, with each one's mean error against its reference."""
    folder, place = real_data / "field", tmp_path_factory.mktemp("field")
    with open(folder / "index.csv") as index:
        cases = {row["file"]: row["given"] for row in csv.DictReader(index) if row["trial"] == "extract"}
    store = open_store(place, features="classic", settings={"features.words": 20}, workers=0, quiet=True)
    store.extract([folder / name for name in cases])
    frames, found = rows(store), {name: [] for name in cases}
    for source in rows(store, "sources"):
        for path in source["names"]:
            name = path.removeprefix(f"{folder}/").partition("/")[0]
            found[name] += [row | {"source": path} for row in frames if row["frame_id"].startswith(source["source_id"])]
    for name, given in cases.items():
        for row in found[name] if given else ():
            row["error"] = difference(jpeg.decode((folder / given).read_bytes()), jpeg.decode(row["image"]))
    return found


def test_every_case_is_stored_and_not_blank(field):
    assert [name for name, frames in field.items() if not frames or frames[0]["blank"]] == []


@pytest.mark.parametrize(
    ("name", "most"),
    [("panorama-trailer.jpg", 1), ("pq.avif", 5), ("prophoto.jpg", 2), ("hd-untagged.mp4", 1), ("alpha.webm", 2)],
)
def test_colours(field, name, most):
    assert field[name][0]["error"] < most


@pytest.mark.parametrize(
    ("name", "starts"),
    [
        ("animated.webp", [0, 1, 2]),
        ("slideshow.mp4", [0, 3, 6, 9, 12]),
        ("flash.mp4", [0]),
        ("slides.mp4", [0, 2, 4, 6, 8, 10]),
    ],
)
def test_shots(field, name, starts):
    assert sorted({row["shot_start"] for row in field[name]}) == starts


@pytest.mark.parametrize(
    ("name", "bar"),
    [("subtitle-in-bar.mp4", 0.13), ("scope-on-phone.jpg", 0.4), ("black-sky-in-bars.png", 0.13), ("spotlight.mp4", 0)],
)
def test_bars(field, name, bar):
    np.testing.assert_allclose(
        [row["crop"] for row in field[name]], [(0, bar, 1, 1 - bar)] * len(field[name]), atol=0.01
    )


@pytest.mark.parametrize(("name", "width"), [("pixelcrop.mkv", 455), ("clap.mov", 256)])
def test_a_containers_crop(field, name, width):
    assert field[name][0]["width"] == width


def test_a_cctv_recording(field):
    assert [row["time"] for row in field["cctv.dav"]] == pytest.approx([0, 1, 2], abs=0.01)


@pytest.mark.parametrize(("name", "count"), [("insta360", 3), ("synology", 1)])
def test_folders(field, name, count):
    assert len({row["source"] for row in field[name]}) == count
