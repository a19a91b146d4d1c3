"""Tracks in groups and in searches. The benchmarks judge how well real things are found."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import requests

from flobject_scale import open_store
from flobject_scale.encoders.text import Text
from flobject_scale.errors import NotFoundError
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.objects.groups import save_groups
from flobject_scale.search.index.blocks import IndexBlock
from flobject_scale.store.object_tables import stored_groups
from flobject_scale.tracks import joining
from flobject_scale.vision.boxes import overlaps
from tests.shots.test_clips import manifest
from tests.support.models import tiny_siglip
from tests.support.serving import served
from tests.support.stores import flobject, quick_store, rows, traces
from tests.support.traffic import RATE, THINGS, Thing, road, write_road

OTHER = (Thing(0.5, 2.5, 0, 120, 50),)


def copy_of(store, folder):
    return open_store(shutil.copytree(store.folder.uri, folder / "store"), workers=0, quiet=True)


@pytest.fixture
def store(tracked, tmp_path):
    return quick_store(shutil.copytree(tracked.folder.uri, tmp_path / "store"))


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("siglip")
    tiny_siglip(folder)
    return str(folder)


@pytest.fixture(scope="module")
def indexed(tracked, siglip, tmp_path_factory):
    """A tracked store that has then been indexed by text, with a model of random weights."""
    store = quick_store(copy_of(tracked, tmp_path_factory.mktemp("indexed")).folder.uri, features__text_model=siglip)
    store.index("text")
    return store


@pytest.fixture
def worded(indexed, tmp_path):
    return quick_store(shutil.copytree(indexed.folder.uri, tmp_path / "store"))


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """The same film, tracked with the real model."""
    folder = tmp_path_factory.mktemp("learned")
    store = open_store(folder / "store", workers=0, quiet=True, settings={"train.sweeps": 10, "features.words": 50})
    store.extract(write_road(folder / "road.mp4"))
    store.track()
    return store


def track_hits(store, **options):
    hits = store.search(**{"text": "a square", "min_score": 0, "k": 20} | options)
    return [hit for hit in hits if hasattr(hit, "track_id")]


def ids(tracks):
    return sorted(track.track_id for track in tracks)


def test_every_track_has_a_group_without_discover(store):
    groups = store.groups()
    assert sorted(key for group in groups for key in group.examples) == ids(store.tracks())
    assert sum(group.tracks for group in groups) == len(THINGS)
    assert "track" in Path(store.report()).read_text().split("Groups of objects")[1]


def test_discover_keeps_the_groups_of_tracks(store):
    before = [track.group for track in store.tracks()]
    store.discover()
    assert [track.group for track in store.tracks()] == before


def test_a_named_group_labels_every_part_that_its_tracks_are_in(store, tmp_path):
    film = write_road(tmp_path / "long.mp4", [Thing(15, 18, 0, 200, 20)], seconds=33)  # its parts meet at 16.5 s
    store.extract(film)
    store.track()
    store.edit_groups([track.group for track in store.tracks(sources=film)], name="square")
    places = [place for place in store.having("square") if place["source"] == str(film)]
    assert [(place["start"], place["by"]) for place in places] == [(0, ["track"]), (16.5, ["track"])]


def test_a_group_of_tracks_ends_with_their_video(store, tmp_path):
    store.edit_groups(store.groups()[0].id, name="square")
    store.extract(write_road(tmp_path / "empty.mp4", (), seconds=1, seed=1))
    store.remove(store.tracks()[0].source)
    assert {(row["name"], len(row["centre"])) for row in rows(store, "groups")} == {("", 0)}


def test_a_text_finds_each_track_of_a_shot_with_its_own_span(indexed):
    hits = sorted(track_hits(indexed), key=lambda hit: hit.start)
    tracks = indexed.tracks()
    assert [hit.track_id for hit in hits] == [track.track_id for track in tracks]
    found = [(hit.start, hit.end, hit.time) for hit in hits]
    assert np.allclose(found, [(track.start, track.end, track.time) for track in tracks])
    assert np.allclose([hit.box for hit in hits], [track.box for track in tracks], atol=0.6)


def test_a_track_passes_a_filter_on_time_if_it_overlaps_it(indexed):
    first, second = indexed.tracks()
    assert ids(track_hits(indexed, start=1.4, end=1.5)) == [first.track_id]
    assert ids(track_hits(indexed, start=5.6)) == [second.track_id]


def test_a_large_store_filters_tracks_by_their_shots(indexed, monkeypatch):
    monkeypatch.setattr("flobject_scale.api.queries._FEW_FRAMES", 0)
    assert ids(track_hits(indexed, min_duration=5)) == ids(indexed.tracks())
    assert track_hits(indexed, min_duration=50) == []


def test_hidden_tracks_are_not_found(worded):
    hidden = worded.tracks()[0]
    worded.edit_groups(hidden.group, hidden=True)
    assert hidden.track_id not in ids(track_hits(worded))


def test_only_new_tracks_go_through_the_model(worded, tmp_path, monkeypatch):
    worded.extract(write_road(tmp_path / "second.mp4", OTHER, seconds=3, seed=1))
    worded.index("text")
    encoded = []
    encode = Text.encode
    monkeypatch.setattr(Text, "encode", lambda self, pictures: encoded.extend(pictures) or encode(self, pictures))
    monkeypatch.setattr("flobject_scale.objects.guesses._crops", lambda *_: [])
    worded.track()
    assert len(encoded) == len(OTHER)
    assert ids(track_hits(worded)) == ids(worded.tracks())
    commits = worded.reader.state().length
    worded.track()
    assert worded.reader.state().length == commits


def test_tracks_that_are_joined_again_replace_their_rows_in_the_index(worded, monkeypatch):
    joined = joining.joined
    monkeypatch.setattr(joining, "VERSION", joining.VERSION + 1)
    monkeypatch.setattr(joining, "joined", lambda *given: joined(*given)[1:])
    worded.track()
    blocks = [file for file in worded.reader.state().of_kind("index") if file.path.startswith("index/portraits")]
    indexed_starts = [start for file in blocks for start in IndexBlock.read(worded.folder, file).frames["first"]]
    assert indexed_starts == pytest.approx([track.start for track in worded.tracks()])


def test_removal_reaches_the_index_of_tracks(worded, tmp_path):
    worded.extract(write_road(tmp_path / "empty.mp4", (), seconds=1, seed=1))
    worded.index("text")
    track = worded.tracks()[0]
    worded.remove(track.source)
    assert traces([track.track_id.encode()], worded.folder.uri) == []
    assert worded.verify() == []


def test_dropping_the_index_by_text_drops_the_tracks_vectors(worded):
    worded.index("text", drop=True)
    assert [path for path in worded.folder.paths() if "portraits" in path] == []
    assert {row["text_vector"] for row in rows(worded, "tracks")} == {None}


def test_exports_of_hits_have_the_tracks(indexed, tmp_path):
    query = ["--text", "a square", "--min-score", 0, "--store", indexed.folder.uri]
    flobject("export", "hits", *query, "--out", tmp_path / "hits.csv")
    with (tmp_path / "hits.csv").open(encoding="utf-8-sig") as file:
        assert {row["track_id"] for row in csv.DictReader(file)} - {""} == set(ids(indexed.tracks()))
    done = flobject("export", "clips", *query, "--out", tmp_path / "clips", "--json")
    assert json.loads(done.stdout)["written"] == len(indexed.search(text="a square", min_score=0))


def test_a_clips_row_names_the_groups_that_show_in_it(store, tmp_path):
    track = store.tracks()[0]
    with store._editing() as work:
        save_groups(work, [row | {"guess": "ball"} for row in stored_groups(work.catalogue).to_pylist()])
    store.edit_groups(track.group, name="mine")
    store.export_clips(tmp_path / "out", window=0.5, size=32, fps=2)
    tracks = [track for track in store.tracks() if track.score >= LIKELY_SCORE]
    for row in manifest(tmp_path / "out"):
        names = {track.name for track in tracks if track.start < row["end"] and row["start"] < track.end}
        assert (row["groups"], row["guessed_groups"]) == (sorted(names - {""}), ["ball"] if "" in names else [])

    store.edit_groups([group.id for group in store.groups()], hidden=True)
    store.export_clips(tmp_path / "out", window=0.5, size=32, fps=2)
    assert not any(row["groups"] or row["guessed_groups"] for row in manifest(tmp_path / "out"))


def test_http_shows_and_exports_a_track(indexed):
    with served(indexed.folder.uri) as server:

        def get(path, **parameters):
            return requests.get(server.url.rstrip("/") + path, parameters)

        hits = get("/api/search", text="a square", min_score=0).json()["hits"]
        hit = next(hit for hit in hits if "track_id" in hit)
        assert get(hit["thumbnail"]).headers["content-type"] == "image/jpeg"
        assert get(f"/api/frames/{hit['track_id']}").json()["end"] == hit["end"]
        sheet = get("/api/export", frame_id=hit["track_id"], format="csv")
        assert sheet.text.splitlines()[1].endswith(f"{hit['start']},{hit['end']}")


def test_a_box_finds_its_own_track_first_and_only_once(learned):
    picture = list(road())[3 * RATE]
    for thing, track in zip(THINGS, learned.tracks(), strict=True):
        hits = learned.search(picture, box=thing.box_at(3))
        assert hits[0].track_id == track.track_id
        assert [getattr(hit, "track_id", "") for hit in hits].count(track.track_id) == 1
        assert overlaps(np.array([hits[0].box]), np.array([thing.box_at(hits[0].time)])) > 0.5


def test_a_track_is_a_query_and_never_its_own_hit(learned):
    first, second = learned.tracks()
    assert [hit.track_id for hit in learned.search(object_id=first.track_id)] == [second.track_id]
    with pytest.raises(NotFoundError, match="no such track"):
        learned.search(object_id=f"{first.track_id}9")


def test_a_box_does_not_find_a_hidden_track_in_its_shots_frame(learned, tmp_path):
    store = copy_of(learned, tmp_path)
    store.edit_groups({track.group for track in store.tracks()}, hidden=True)
    assert track_hits(store, text=None, image=list(road())[3 * RATE], box=THINGS[0].box_at(3)) == []


def test_a_classic_track_is_a_query_for_learned_features(tracked, tmp_path):
    store = open_store(shutil.copytree(tracked.folder.uri, tmp_path / "store"), workers=0, quiet=True)
    store.index("learned")
    first = store.tracks()[0]
    assert first.track_id not in [getattr(hit, "track_id", "") for hit in store.search(object_id=first.track_id)]
