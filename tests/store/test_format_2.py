"""A store as commit 53aa164 wrote it, with every derived table. `format-2.zip` must never be made again.

It has the store, its generated sources, and the answers that it gave then.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from flobject_scale import open_store
from flobject_scale.copies.duplicates.listing import listed_pairs
from tests.support.films import scenery
from tests.support.s3 import upload
from tests.support.stores import rows

FILMS = "s3://format2/data/films"


@pytest.fixture(scope="module")
def sample(tmp_path_factory, s3):
    folder = tmp_path_factory.mktemp("format-2")
    shutil.unpack_archive(Path(__file__).with_name("format-2.zip"), folder)
    s3.create_bucket(Bucket="format2")
    upload(s3, folder / "data", "format2", "data")
    return folder


@pytest.fixture
def before(sample):
    return json.loads((sample / "answers.json").read_text())


@pytest.fixture
def store(sample, tmp_path):
    return open_store(shutil.copytree(sample / "store", tmp_path / "store"), workers=0, quiet=True)


def pairs_in(store):
    return list(listed_pairs(store.reader.catalogue(), (), (), store.settings().source))


def assert_answers_as_before(store, before):
    status = asdict(store.status())
    assert {name: status[name] for name in before["status"]} == before["status"]
    assert [[shot.source, shot.start, shot.end, shot.frame_id] for shot in store.shots()] == before["shots"]
    assert [asdict(label) for label in store.labels()] == before["labels"]
    assert [asdict(group) for group in store.groups()] == [group | {"tracks": 0} for group in before["groups"]]
    assert store.having("thing") == before["having"]
    assert [[pair.a, pair.b, pair.kind] for pair in pairs_in(store)] == before["pairs"]
    scores = {hit.source: hit.score for hit in store.search(scenery(1), 3)}
    assert scores == pytest.approx(dict(before["hits"]), abs=0.01)
    assert store.verify() == []


def test_it_answers_as_before_with_no_upgrade(store, before):
    assert_answers_as_before(store, before)
    assert [pair.keep for pair in pairs_in(store)] == [None]


def test_batch_commands_redo_only_the_duplicates_and_shots(store, before):
    kept = {kind: rows(store, kind) for kind in ("frames", "objects", "annotations")}
    assert store.run(FILMS).processed == 0
    assert store.discover(FILMS, every_frame=True).frames == 0
    assert store.annotate("parse").frames == 0
    store.compact()
    assert {kind: rows(store, kind) for kind in kept} == kept
    assert_answers_as_before(store, before)
    assert [pair.keep for pair in pairs_in(store)] == [f"{FILMS}/master.mp4"]


def test_a_source_can_be_removed_before_anything_else(store):
    [source_id] = store.reader.catalogue().source_ids([f"{FILMS}/proxy.mp4"])
    store.remove(f"{FILMS}/proxy.mp4")
    assert pairs_in(store) == []
    for kind in ("shots", "objects", "annotations", "links"):
        assert source_id not in repr(rows(store, kind))


def test_a_remembered_index_type_of_auto_is_compact(store):
    assert store.settings().index.type == store.status().settings["index.type"] == "compact"


def test_its_videos_can_be_tracked(store):
    assert store.track().failed == []
    assert store.tracks()
