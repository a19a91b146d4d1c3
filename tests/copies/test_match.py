"""Where a clip or a picture is from."""

import json
from itertools import chain, islice

import cv2
import numpy as np
import pytest

from benchmarks.alterations import CHANGES, altered_clip, frames_of, on_page, over_blur
from flobject_scale import open_store
from flobject_scale.errors import BadInputError, MissingInputError
from flobject_scale.media import jpeg
from flobject_scale.vision.picture import turned
from tests.support.films import fixed_camera, handheld, scenery, slide, write_video
from tests.support.stores import flobject, quick_store

SIZE = {"extract__size": 180, "extract__every": 1}


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    folder = tmp_path_factory.mktemp("films")
    write_video(folder / "edited.mp4", chain(handheld(1, 110), handheld(2, 90)))
    write_video(folder / "other.mp4", handheld(3, 150))
    write_video(folder / "camera.mp4", fixed_camera(4, 1, 400))
    write_video(folder / "empty.mp4", [scenery(5)] * 200)
    write_video(folder / "talk.mp4", chain.from_iterable([slide(seed)] * 15 for seed in range(3)), rate=5)
    write_video(folder / "black.mp4", [np.zeros((180, 320, 3), np.uint8)] * 75)
    (folder / "photo.jpg").write_bytes(jpeg.encode(scenery(6), 90))
    return folder


@pytest.fixture(scope="module")
def archive(films, tmp_path_factory):
    store = quick_store(tmp_path_factory.mktemp("archive"), **SIZE)
    store.extract(films)
    store.index()
    return store


def excerpt(path, start, end, changes, target):
    altered_clip(list(frames_of(path, start, end)), changes, np.random.default_rng(0), target)
    return target


def places(matches):
    return [(each.source.rpartition("/")[2], each.start, each.end, each.query_start) for each in matches]


def near(name, *times):
    return (name, *(pytest.approx(time, abs=0.09) for time in times))


@pytest.mark.parametrize("change", CHANGES)
def test_an_altered_excerpt_is_placed(archive, films, tmp_path, change):
    found = archive.match(excerpt(films / "edited.mp4", 2.4, 6, [change], tmp_path / "q.mp4"))
    assert places(found) == [near("edited.mp4", 2.4, 6, 0)]


def test_a_montage_has_a_match_for_each_part(archive, films, tmp_path):
    parts = [("other.mp4", 3.2, 5.6), ("edited.mp4", 5, 7.2), ("other.mp4", 0.4, 2.8)]
    pictures = [picture for name, start, end in parts for _, picture in frames_of(films / name, start, end)]
    found = archive.match(write_video(tmp_path / "q.mp4", [*handheld(9, 25), *pictures]))
    assert sorted(places(found), key=lambda each: each[3]) == [
        near(name, start, end, at) for (name, start, end), at in zip(parts, (1, 3.4, 5.6), strict=True)
    ]


@pytest.mark.parametrize("quarters", [1, 2, 3])
def test_a_turned_clip_and_a_turned_picture_are_placed(archive, films, tmp_path, quarters):
    pictures = [turned(picture, quarters) for _, picture in frames_of(films / "other.mp4", 1.2, 4.4)]
    assert places(archive.match(write_video(tmp_path / "q.mp4", pictures))) == [near("other.mp4", 1.2, 4.4, 0)]
    assert places(archive.match(pictures[10])) == [near("other.mp4", 1.6, 1.6, 0)]


@pytest.mark.parametrize("rate", [20, 26, 50])
def test_a_clip_at_another_speed_is_placed_whole(archive, films, tmp_path, rate):
    pictures = [picture for _, picture in frames_of(films / "camera.mp4", 1, 15)]
    found = archive.match(write_video(tmp_path / "q.mp4", pictures, rate=rate))
    assert places(found) == [near("camera.mp4", 1, 15, 0)]
    assert found[0].query_end == pytest.approx(len(pictures) / rate, abs=0.09)


def test_a_fixed_camera_is_placed_by_what_moves(archive, films, tmp_path):
    found = archive.match(excerpt(films / "camera.mp4", 9.6, 12.8, ["logo and caption"], tmp_path / "q.mp4"))
    assert places(found) == [near("camera.mp4", 9.6, 12.8, 0)]
    assert not found[0].ambiguous


def test_the_same_camera_at_another_time_is_not_placed(archive, tmp_path):
    assert [
        each for each in archive.match(write_video(tmp_path / "q.mp4", fixed_camera(4, 2, 100))) if not each.ambiguous
    ] == []


def test_a_view_in_which_nothing_moves_is_ambiguous(archive, films, tmp_path):
    assert [each.ambiguous for each in archive.match(excerpt(films / "empty.mp4", 2, 5, [], tmp_path / "q.mp4"))] == [
        True
    ]


@pytest.mark.parametrize(
    "pictures",
    [lambda: handheld(9, 60), lambda: [np.zeros((180, 320, 3), np.uint8)] * 60, lambda: [slide(8)] * 60],
    ids=["a stranger", "black", "another slide"],
)
def test_what_matches_nothing(archive, tmp_path, pictures):
    assert archive.match(write_video(tmp_path / "q.mp4", pictures())) == []
    assert archive.match(next(iter(pictures()))) == []


def test_a_slide_matches_itself_and_no_other_of_its_template(archive):
    assert [seed for seed in range(12) if archive.match(jpeg.encode(slide(seed), 70))] == [0, 1, 2]


@pytest.mark.parametrize("way", [None, on_page, over_blur], ids=["plain", "on a page", "over a blur"])
@pytest.mark.parametrize(("name", "time"), [("edited.mp4", 5.84), ("camera.mp4", 7.52)])
def test_a_screenshot_is_placed_to_the_frame(archive, films, name, time, way):
    _, picture = next(frames_of(films / name, time))
    picture = way(np.random.default_rng(0), 180, 320)(picture) if way else picture
    assert [(each.source, each.start) for each in archive.match(jpeg.encode(picture, 85))] == [
        (str(films / name), time)
    ]


def test_without_its_source_a_screenshot_gets_a_stored_frame(tmp_path):
    film, store = write_video(tmp_path / "a.mp4", handheld(1, 100)), quick_store(tmp_path / "store", **SIZE)
    store.run(film)
    _, picture = next(frames_of(film, 2.12))
    film.unlink()
    assert [(match.start, match.ambiguous) for match in store.match(picture)] == [(2, True)]
    assert [(hit.time, hit.ambiguous) for hit in store.search(picture) if hit.same] == [(2, True)]


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    """A store of 40 encodings of one clip, which has a moving shot and then a still one."""
    folder = tmp_path_factory.mktemp("crowd")
    pictures = [cv2.resize(picture, (160, 90)) for picture in [*islice(handheld(1, 60), 0, 60, 2), *[scenery(2)] * 25]]
    for number in range(40):
        write_video(folder / f"films/{number}.mp4", pictures, rate=10, options={"crf": str(14 + number / 4)})
    store = quick_store(folder / "store", extract__size=90, extract__every=1)
    store.extract(folder / "films")
    store.index()
    return store, pictures


@pytest.mark.parametrize("part", [slice(0, 30), slice(30, None)], ids=["moving", "still"])
def test_every_source_of_a_clip_is_listed(crowd, tmp_path, part):
    store, pictures = crowd
    found = store.match(write_video(tmp_path / "q.mp4", pictures[part], rate=10))
    assert len({match.source for match in found}) == len(found) == 40


def test_every_source_of_a_picture_is_listed(crowd):
    store, pictures = crowd
    assert [match.start for match in store.match(pictures[14])] == [1.4] * 40


def test_a_search_has_as_many_sources_of_a_picture_as_it_asks_for(crowd):
    store, pictures = crowd
    assert [(hit.same, hit.time) for hit in store.search(pictures[14], 5)] == [(True, 1.4)] * 5


def test_a_still_is_matched_without_times(archive):
    assert places(archive.match(scenery(6)[20:150, 40:280, :][:, ::-1])) == [("photo.jpg", None, None, 0)]


@pytest.mark.parametrize(
    ("query", "error"), [(b"words", BadInputError), (b"", BadInputError), ("no.mp4", MissingInputError)]
)
def test_a_bad_query_is_refused(archive, query, error):
    with pytest.raises(error):
        archive.match(query)


def test_the_command_takes_a_folder(archive, films, tmp_path):
    excerpt(films / "other.mp4", 1.6, 4, [], tmp_path / "a.mp4")
    (tmp_path / "b.jpg").write_bytes(jpeg.encode(scenery(9), 90))
    lines = flobject("match", tmp_path, "--store", archive.folder.uri, "--json").stdout.splitlines()
    assert [[each["start"] for each in json.loads(line)["matches"]] for line in lines] == [[1.6], []]


def test_a_least_score(archive):
    assert [hit.source.rpartition("/")[2] for hit in archive.search(scenery(6), min_score=0.9)] == ["photo.jpg"]


@pytest.mark.parametrize("features", ["classic", "learned"])
def test_search_finds_the_picture_inside_a_real_screenshot(real_data, tmp_path, features):
    store = open_store(tmp_path, features=features, settings={"features.words": 20}, workers=0, quiet=True)
    store.extract(real_data / "field/references")
    store.index()
    scores = {
        name: store.search(real_data / "field" / name)[0].score for name in ("phone-page.jpg", "blur-portrait.jpg")
    }
    assert min(scores.values()) >= 0.85, scores  # the whole screenshot gets under 0.5


def test_a_photograph_is_not_taken_for_a_screenshot(archive):
    picture = scenery(6)
    assert archive.search(cv2.GaussianBlur(picture, (0, 0), 0.5))[0].score > 0.9
