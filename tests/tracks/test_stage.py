"""`flobject track` as a batch stage: what it decodes, and what comes of sources that are not as they should be."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from flobject_scale.errors import BadInputError
from flobject_scale.media.sandbox.decoder import Decoder
from flobject_scale.media.video.handle import Video
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.tracks import following, joining, tracklet_table
from flobject_scale.tracks.windows import window_spans
from tests.support.films import write_video
from tests.support.s3 import upload
from tests.support.stores import flobject, quick_store, rows, traces
from tests.support.traffic import RATE, SIDE, THINGS, WIDTH, Thing, road, write_road

SHORT = (Thing(0.5, 2.5, 0, 120, 50),)


@pytest.fixture
def store(tracked, tmp_path):
    return quick_store(shutil.copytree(tracked.folder.uri, tmp_path / "store"))


@pytest.fixture
def film(store, tmp_path):
    """A second film, which the store has extracted and not tracked."""
    path = write_road(tmp_path / "second.mp4", SHORT, seconds=3, seed=1)
    store.extract(path)
    return path


@pytest.fixture
def spans(monkeypatch):
    """The start and end of each window that is decoded."""
    asked = []
    footage = Video.footage
    monkeypatch.setattr(Video, "footage", lambda self, *given: asked.append(given[:2]) or footage(self, *given))
    return asked


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([(10, 12)], [(9, 13)]),
        ([(0.6, 2), (58, 60)], [(0.5, 3), (57, 59.5)]),
        ([(10, 12), (16, 17)], [(9, 18)]),
        ([(10, 29)], [(9, 16), (16, 23), (23, 30)]),
    ],
    ids=["margins", "bounds", "a pause", "even parts"],
)
def test_windows(events, expected):
    assert list(window_spans(events, (0.5, 59.5))) == expected


def test_a_second_run_decodes_and_writes_nothing(store, decoded):
    commits = store.reader.state().length
    assert store.track().windows == 0
    assert decoded == []
    assert store.reader.state().length == commits


def test_only_the_named_source_is_tracked_and_only_once(store, film, tmp_path):
    store.extract(write_road(tmp_path / "third.mp4", SHORT, seconds=2, seed=2))
    assert store.track(film).windows == 1
    assert len(store.tracks(sources=film)) == 1
    assert store.track(film).windows == 0
    assert store.track().windows == 1


def test_a_dry_run_needs_no_model(tmp_path):
    store = quick_store(tmp_path / "store")
    store.extract(write_road(tmp_path / "road.mp4", SHORT, seconds=3))
    done = flobject("track", "--store", store.folder.uri, "--dry-run", "--json")
    assert json.loads(done.stdout)["windows"] == 1
    assert "on one core" in done.stderr
    assert "a model is trained first" in done.stderr
    assert store.status().models == {}


def test_a_store_without_a_moving_pair_is_tracked_all_the_same(tmp_path, monkeypatch):
    total = Catalogue.total
    monkeypatch.setattr(Catalogue, "total", lambda self, count: 0 if count == "moving" else total(self, count))
    store = quick_store(tmp_path / "store")
    store.extract(write_road(tmp_path / "road.mp4", SHORT, seconds=3))
    store.track()
    assert len(store.tracks()) == 1
    assert store.status().models.keys() == {"without-flow"}


def test_a_store_in_which_nothing_moves_needs_no_model(tmp_path):
    store = quick_store(tmp_path / "store")
    store.extract(write_road(tmp_path / "empty.mp4", (), seconds=2))
    assert store.track().failed == []
    assert store.tracks() == []
    assert store.status().models == {}


@pytest.mark.parametrize("fate", ["gone", "changed"])
def test_a_source_that_is_not_at_hand_is_reported_and_stays_due(store, film, fate):
    data = film.read_bytes()
    film.unlink()
    if fate == "changed":
        film.write_bytes(data[::-1])
    done = flobject("track", "--store", store.folder.uri, "--workers=0")
    assert done.returncode == 0
    assert f"not tracked: {film}: its file" in done.stdout
    assert fate in done.stdout.partition("its file")[2]
    assert flobject("track", film, "--store", store.folder.uri, "--workers=0").returncode == 1
    film.write_bytes(data)
    store.track()
    assert len(store.tracks(sources=film)) == 1


def test_a_video_that_cannot_be_decoded_costs_only_itself(store, tmp_path, monkeypatch):
    films = [write_road(tmp_path / f"{seed}.mp4", SHORT, seconds=3, seed=seed) for seed in (2, 1)]
    store.extract(films)
    decode_span = Decoder.decode_span

    def failing(self, output, video, *rest):
        if video.size == films[0].stat().st_size:
            raise BadInputError("it is broken")
        return decode_span(self, output, video, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "decode_span", failing)
        [failure] = store.track().failed
    assert (failure.source, failure.reason) == (str(films[0]), "it is broken")
    assert len(store.tracks(sources=films[1])) == 1
    assert store.track().windows == 1


def test_key_frames_are_not_enough(store, tmp_path):
    film = write_road(tmp_path / "keys.mp4", SHORT, seconds=3, seed=1)
    quick_store(store.folder.uri, extract__frames="key").extract(film)
    [failure] = store.track().failed
    assert "key frames" in failure.reason
    quick_store(store.folder.uri, extract__frames="all").extract(film)
    store.track()
    assert len(store.tracks(sources=film)) == 1


def test_boxes_are_in_the_pixels_that_a_player_shows(store, tmp_path, monkeypatch):
    monkeypatch.setattr(tracklet_table, "MOST_LINES", 108)
    lying = (np.ascontiguousarray(np.rot90(picture, -1)) for picture in road(SHORT, 3, seed=1))
    film = write_video(
        tmp_path / "turned.mp4", lying, rate=RATE, prepare=lambda stream: stream.set_display_rotation(90)
    )
    store.extract(film)
    store.track()
    [track] = store.tracks(sources=film)
    np.testing.assert_allclose(track.box, SHORT[0].box_at(track.time), atol=SIDE / 2)


def test_a_changed_file_loses_its_tracks(store, film):
    store.track()
    [old] = store.tracks(sources=film)
    store.extract(write_road(film, SHORT, seconds=3, seed=2))
    assert traces([old.track_id.encode()], store.folder.uri) == []
    assert not store.status().tables["tracks"].is_complete


def test_a_removed_source_leaves_no_portrait(store, film):
    before = rows(store, "tracklets")
    store.track()
    portraits = [row["portrait"] for row in rows(store, "tracklets") if row not in before]
    assert traces(portraits, store.folder.uri)
    store.remove(film)
    assert traces(portraits, store.folder.uri) == []


def test_a_new_way_to_join_decodes_nothing(store, decoded, monkeypatch):
    [old] = store.reader.state().of_kind("tracks")
    monkeypatch.setattr(joining, "VERSION", joining.VERSION + 1)
    store.track()
    assert decoded == []
    assert old.recipe not in {file.recipe for file in store.reader.state().of_kind("tracks")}
    assert len(store.tracks()) == len(THINGS)


def test_old_tracks_and_their_tracklets_stay_until_new_ones_are_made(store, monkeypatch):
    old = rows(store, "tracks")
    old_ids = {row["tracklet_id"] for row in rows(store, "tracklets")}
    monkeypatch.setattr(following, "VERSION", following.VERSION + 1)
    with monkeypatch.context() as patch:
        patch.setattr(joining, "joined", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            store.track()
    assert rows(store, "tracks") == old
    assert old_ids < {row["tracklet_id"] for row in rows(store, "tracklets")}
    store.track()
    assert old_ids.isdisjoint(row["tracklet_id"] for row in rows(store, "tracklets"))
    assert len(store.tracks()) == len(THINGS)


def test_a_long_film_is_decoded_only_around_its_events_and_joined_across_pieces(tmp_path, spans, decoded):
    thing = Thing(114, 126, 0, WIDTH - SIDE, 50)
    times = [*range(112), *np.arange(112, 128, 1 / RATE), *range(128, 140)]
    film = write_video(tmp_path / "long.mp4", road([thing], times=times, seed=1), rate=RATE, times=times)
    store = quick_store(tmp_path / "store", extract__every=4)
    store.extract(film)
    decoded.clear()
    store.track()
    assert decoded.count("survey") == 1
    assert len(spans) == 2
    assert np.abs(np.array(spans) - 120).max() < 9
    [track] = store.tracks(sources=film)
    assert (track.start, track.end) == pytest.approx(thing[:2], abs=0.5)


def test_a_film_that_gains_a_piece_is_tracked_again(tmp_path, monkeypatch):
    thing = Thing(116, 124, 0, WIDTH - SIDE, 50)
    times = [*range(0, 114, 2), *np.arange(114, 126, 1 / RATE)]
    film = write_video(tmp_path / "long.mp4", road([thing], times=times, seed=1), rate=RATE, times=times)
    store = quick_store(tmp_path / "store", extract__every=2)
    extract_piece = Decoder.piece

    def failing(self, video, piece, settings):
        if piece.number:
            raise BadInputError("it is broken")
        return extract_piece(self, video, piece, settings)

    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "piece", failing)
        store.extract(film)
    store.track()
    assert store.tracks(sources=film)[0].end <= 120
    store.extract(film, retry_failed=True)
    assert store.track().failed == []
    [track] = store.tracks(sources=film)
    assert (track.start, track.end) == pytest.approx(thing[:2], abs=0.5)


def test_a_store_and_sources_in_s3_give_the_same_tracks(tracked, s3, bucket, tmp_path):
    write_road(tmp_path / "films/road.mp4")
    store = quick_store(f"s3://{bucket}/store")
    store.extract(upload(s3, tmp_path / "films", bucket, "films"))
    store.track()
    assert [row["boxes"] for row in rows(store, "tracks")] == [row["boxes"] for row in rows(tracked, "tracks")]


@pytest.mark.parametrize("kind", ["frames", "tracklets"])
def test_tracks_come_back_after_damage(store, tracked, kind):
    Path(store.folder.uri, next(store.folder.paths(kind))).write_bytes(b"")
    store.verify()
    store.run(tracked.tracks()[0].source)
    assert flobject("tracks", "--store", store.folder.uri).returncode == 1
    store.track()
    assert [row["boxes"] for row in rows(store, "tracks")] == [row["boxes"] for row in rows(tracked, "tracks")]


def test_a_run_with_nothing_to_do_says_so_and_announces_no_training(store):
    done = flobject("track", "--store", store.folder.uri, "--workers=0")
    assert "no footage was due" in done.stdout
    assert "trained" not in done.stderr
