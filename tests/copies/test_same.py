"""Whether a search's hit is the query's very picture, and when."""

import json
from itertools import chain
from pathlib import Path

import cv2
import numpy as np
import pytest

from benchmarks.alterations import frames_of
from flobject_scale import open_store
from flobject_scale.cli.show import show_hits
from flobject_scale.media import jpeg
from flobject_scale.media.video.handle import Video
from flobject_scale.store.entries import time_of
from tests.support.films import fixed_camera, handheld, scenery, slide, write_video
from tests.support.stores import quick_store, rows


def churning(seed, frames, waves=1):
    """One layout whose detail is all new every fifth frame, as in rough water."""
    layout = cv2.GaussianBlur(scenery(seed), (0, 0), 12).astype(np.float32)
    noise = np.random.default_rng(waves).normal(0, 25, (frames // 5 + 2, 30, 54, 1)).astype(np.float32)
    for number in range(frames):
        step, rest = divmod(number, 5)
        detail = noise[step] * (1 - rest / 5) + noise[step + 1] * rest / 5
        yield (
            (layout + cv2.resize(detail, (320, 180), interpolation=cv2.INTER_CUBIC)[..., None])
            .clip(0, 255)
            .astype("u1")
        )


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    folder = tmp_path_factory.mktemp("films")
    write_video(folder / "fast.mp4", churning(1, 100))
    write_video(folder / "edited.mp4", chain(handheld(2, 60), handheld(3, 50)))
    write_video(folder / "camera.mp4", fixed_camera(4, 1, 200))
    write_video(folder / "empty.mp4", [scenery(5)] * 75)
    return folder


@pytest.fixture(scope="module")
def archive(films, tmp_path_factory):
    store = quick_store(tmp_path_factory.mktemp("archive"), extract__size=180, extract__every=1)
    store.extract(films)
    store.index()
    return store


def frame_at(path, time):
    _, picture = next(frames_of(path, time))
    return jpeg.encode(picture, 90)


def same(hits):
    return [(Path(hit.source).name, round(hit.time, 3), hit.ambiguous) for hit in hits if hit.same]


@pytest.mark.parametrize(("name", "time"), [("fast.mp4", 2.52), ("camera.mp4", 5.48), ("edited.mp4", 0.6)])
def test_the_same_picture_comes_first_at_the_time_that_match_gives(archive, films, name, time):
    picture = frame_at(films / name, time)
    hits = archive.search(picture)
    assert same(hits) == same(hits[:1]) == [(name, time, False)]
    assert [(match.start, match.frame_id) for match in archive.match(picture)] == [(time, hits[0].frame_id)]
    assert len({(hit.source, hit.start) for hit in hits}) == len(hits)


def test_a_moment_before_a_cut_has_the_shot_and_a_stored_frame_before_it(archive, films):
    [hit] = archive.search(frame_at(films / "edited.mp4", 2.36), 1)
    assert (hit.start, hit.end) == (0, 2.4)
    assert time_of(hit.frame_id) == 2


def test_a_view_in_which_nothing_moves_is_ambiguous(archive, films, capsys):
    hits = archive.search(frame_at(films / "empty.mp4", 1.4), 1)
    show_hits("q.jpg", hits, "picture", as_json=True)
    assert [(hit["same"], hit["ambiguous"]) for hit in json.loads(capsys.readouterr().out)["hits"]] == [(True, True)]
    show_hits("q.jpg", hits, "picture", as_json=False)
    assert " ?0:0" in capsys.readouterr().out


def test_a_fixed_camera_at_another_hour_has_no_sure_time(archive):
    assert all(hit.ambiguous for hit in archive.search(next(fixed_camera(4, 2, 1))) if hit.same)


@pytest.mark.parametrize(("name", "time"), [("camera.mp4", 5.48), ("empty.mp4", 1.4)])
@pytest.mark.parametrize(("start", "end"), [(0, 0.5), (1.9, 5.3), (2, 8)])
def test_times_still_filter(archive, films, name, time, start, end):
    hits = archive.search(frame_at(films / name, time), start=start, end=end)
    assert all(start <= hit.time <= end for hit in hits)
    assert hits[0].same == (name == "empty.mp4" or start <= time <= end)


def test_sources_and_scores_still_filter(archive, films):
    picture = frame_at(films / "fast.mp4", 2.52)
    assert same(archive.search(picture, sources=films / "camera.mp4")) == []
    assert archive.search(picture, min_score=1) == []


def test_a_shot_that_is_not_the_nearest_keeps_its_score(tmp_path):
    """The other video has the layout and the contrast of the query's moment, and other waves."""
    pictures = list(churning(1, 50))
    query = pictures[12]
    store = quick_store(tmp_path / "store", extract__size=180, extract__every=1)
    other = list(churning(1, 50, waves=2))[2:]
    store.extract([write_video(tmp_path / "a.mp4", pictures), write_video(tmp_path / "b.mp4", other)])
    store.index()
    first, second = store.search(query, 2)
    assert first.same
    assert first.score < second.score
    assert store.search(query, 1) == [first]


def test_no_video_is_decoded_for_a_stranger_or_a_stored_frame(archive, monkeypatch):
    monkeypatch.setattr(Video, "proxy", lambda *_: pytest.fail("a video was decoded"))
    assert [same(archive.search(slide(seed))) for seed in range(3)] == [[]] * 3
    row = next(row for row in rows(archive) if row["source"].endswith("camera.mp4") and row["time"] == 3)
    assert same(archive.search(row["image"])) == [("camera.mp4", 3, False)]


def test_a_source_that_is_gone_from_s3_leaves_the_stored_frames(s3, bucket, films, tmp_path):
    s3.upload_file(str(films / "edited.mp4"), bucket, "edited.mp4")
    store = quick_store(tmp_path, extract__size=180, extract__every=1)
    store.extract(f"s3://{bucket}/edited.mp4")
    store.index()
    picture = frame_at(films / "edited.mp4", 1.08)
    assert same(store.search(picture)) == [("edited.mp4", 1.08, False)]
    s3.delete_object(Bucket=bucket, Key="edited.mp4")
    assert same(store.search(picture)) == [("edited.mp4", 1, True)]


def test_a_real_fixed_camera_is_placed_by_its_traffic(real_data, tmp_path):
    highway = real_data / "clips/traffic/lrs-highway.mpg"
    store = open_store(tmp_path, features="learned", workers=0, quiet=True)
    store.extract(highway)
    store.index()
    assert same(store.search(frame_at(highway, 19.3))) == [("lrs-highway.mpg", pytest.approx(19.3, abs=0.05), False)]
