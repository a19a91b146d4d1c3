"""Stores as earlier releases wrote them, from generated footage. Their files must never be made again.

`format-1-full.zip` has a classic and a learned store of the same sources, those sources, the weights, exported models,
and the answers that the first release gave.
"""

import json
import shutil
import signal
from dataclasses import asdict
from pathlib import Path

import faiss
import numpy as np
import pytest

from flobject_scale import load_model, open_store
from flobject_scale.errors import UsageError
from flobject_scale.store import writer
from flobject_scale.store.folder import Outbox
from flobject_scale.store.legacy.indexes import ConvertedBlock
from tests.support.films import scenery, shot, write_video
from tests.support.s3 import proxy, upload
from tests.support.stores import contents, dying_run, rows, traces
from tests.support.streets import street

DATA = "s3://format1/data"


@pytest.fixture(scope="module")
def sample(tmp_path_factory, s3):
    folder = tmp_path_factory.mktemp("format-1")
    shutil.unpack_archive(Path(__file__).with_name("format-1-full.zip"), folder)
    s3.create_bucket(Bucket="format1")
    upload(s3, folder / "data", "format1", "data")
    return folder


def opened(sample, uri, features, **settings):
    weights = {"features.model": str(sample / "model")} if features == "learned" else {}
    return open_store(uri, settings=weights | settings, workers=0, quiet=True)


def copied(sample, tmp_path, features="classic"):
    return opened(sample, shutil.copytree(sample / features, tmp_path / "store"), features)


def assert_answers_as_before(store, sample, features):
    before, status = json.loads((sample / "answers.json").read_text())[features], asdict(store.status())
    assert {name: status[name] for name in before["status"]} == before["status"]
    assert [{key: each[key] for key in each if key != "by"} for each in store.having("road")] == before["having"]
    assert [asdict(each) for each in store.labels()] == before["labels"]
    for by, hits in before["hits"].items():
        assert hits[0]["source"] in [hit.source for hit in store.search(scenery(1), k=3, by=by)]
    assert store.search(scenery(1), rerank=True)[0].source == f"{DATA}/films/clip1.mp4"
    assert store.parse(street(50)[0]).shares().keys() >= {"sky", "road"}
    assert store.detect(street(50)[0], labels="car")
    exported = load_model(sample / f"{features}.npz", store.choices)
    np.testing.assert_array_equal(exported.analyze(scenery(1)).objectness, store.analyze(scenery(1)).objectness)
    assert store.verify() == []


@pytest.mark.parametrize("features", ["classic", "learned"])
def test_format_1_answers_from_a_bucket_that_is_read_only(sample, s3, bucket, features):
    uri = upload(s3, sample / features, bucket, "store")
    with proxy(
        s3.meta.endpoint_url, lambda verb, _: None if verb in ("GET", "HEAD") else (403, "AccessDenied")
    ) as server:
        assert_answers_as_before(opened(sample, uri, features, **{"store.endpoint_url": server.url}), sample, features)


def test_indexes_of_format_1_give_the_same_frames_and_scores(sample):
    store = opened(sample, sample / "classic", "classic")
    for by, hits in json.loads((sample / "answers.json").read_text())["classic"]["hits"].items():
        found = {hit.frame_id: hit.score for hit in store.search(scenery(1), k=3, by=by)}
        assert found == pytest.approx({hit["frame_id"]: hit["score"] for hit in hits}, abs=0.01)


@pytest.mark.parametrize("kind", ["IVF4,SQ8", "PCA8,IVF4,SQ8"])
def test_the_coded_shards_of_a_large_index_give_their_vectors_back(tmp_path, kind):
    random = np.random.default_rng(0)
    vectors = np.float32(random.random((400, 8)) @ random.random((8, 16)) + random.random(16))
    index = faiss.index_factory(16, kind)
    index.train(vectors)
    index.add(vectors)
    folder = open_store(tmp_path).folder
    file = Outbox(folder, 0).put("index/gist", "faiss", faiss.serialize_index(index).tobytes())
    np.testing.assert_allclose(ConvertedBlock(**dict(file), table=file)._vectors(folder), vectors, atol=0.05)


@pytest.mark.parametrize("features", ["classic", "learned"])
def test_the_upgrade_keeps_every_file_of_frames_and_every_answer(sample, place, s3, decoded, features):
    if place.startswith("s3://"):
        upload(s3, sample / features, place.split("/")[2], "place")
    else:
        shutil.copytree(sample / features, place)
    store = opened(sample, place, features)
    kinds = ("frames", "labels", "annotations", "models", *["detector"] * (features == "classic"))
    before = {kind: set(store.folder.paths(kind)) for kind in kinds}
    store.index()
    assert {kind: set(store.folder.paths(kind)) for kind in before} == before
    assert store.annotate("parse").frames == 0
    assert set(decoded) <= {"survey"}
    assert_answers_as_before(store, sample, features)


@pytest.mark.parametrize("limit", ["_SNAPSHOT_EVERY", "_LISTED_ALWAYS"], ids=["a long run", "a large store"])
def test_an_upgrade_deletes_no_frame_in(sample, tmp_path, monkeypatch, limit):
    monkeypatch.setattr(writer, limit, 1)
    store = copied(sample, tmp_path)
    before = rows(store)
    store.index()
    assert rows(store) == before
    assert store.verify() == []


def test_a_learned_store_keeps_its_scene_vectors_until_smaller_pictures_are_chosen(sample, tmp_path):
    def vectors():
        return [row["learned"] for row in rows(store, "features") if "learned" in row]

    store = copied(sample, tmp_path, "learned")
    before = vectors()
    store.run(DATA + "/films")
    assert vectors() == before
    opened(sample, store.folder.uri, "learned", **{"features.scene_patches": 20}).index()
    assert vectors() != before
    assert store.search(scenery(1))[0].source == f"{DATA}/films/clip1.mp4"


def test_an_upgrade_that_is_killed_ends_as_one_that_is_not(sample, tmp_path):
    clean = copied(sample, tmp_path / "clean")
    _, operations = dying_run(["index", "--store", clean.folder.uri, "--workers=0"], tmp_path / "journal")
    commits = [at for at, line in enumerate(operations) if line.startswith("create")]
    for at in (commits[1], commits[2], commits[-1] - 1):
        store = copied(sample, tmp_path / str(at))
        status, _ = dying_run(["index", "--store", store.folder.uri, "--workers=0"], tmp_path / f"{at}.journal", at=at)
        assert status == -signal.SIGKILL
        assert store.search(scenery(1))[0].source == f"{DATA}/films/clip1.mp4"
        store.index()
        assert contents(store) == contents(clean)


def test_the_upgrade_learns_sizes_and_rates_from_the_files(sample, tmp_path):
    store = copied(sample, tmp_path)
    assert {shot.start_timecode for shot in store.shots()} == {None}
    store.index()
    sources = [source for source in store.reader.catalogue().sources.rows() if source.frames]
    assert all(source.width for source in sources)
    assert {(source.rate, source.codec) for source in sources if source.kind == "video"} == {(25, "h264")}
    assert store.shots()[0].start_timecode == "00:00:00:00"


def test_a_copy_of_its_sources_is_recognised_and_its_removals_hold(sample, tmp_path):
    store = copied(sample, tmp_path)
    before = rows(store)
    store.run(DATA + "/films")
    intake = store.run(sample / "data/films")
    assert intake.recognised == 5
    assert intake.excluded == 1
    assert rows(store) == before


def test_sources_that_moved_before_the_upgrade_are_recognised(sample, tmp_path, s3, bucket, decoded):
    store = copied(sample, tmp_path)
    s3.delete_object(Bucket="format1", Key="data/images/3.jpg")
    s3.put_object(Bucket=bucket, Key="moved/3.jpg", Body=(sample / "data/images/3.jpg").read_bytes())
    store.run(f"s3://{bucket}/moved")
    s3.put_object(Bucket="format1", Key="data/images/3.jpg", Body=(sample / "data/images/3.jpg").read_bytes())
    assert set(decoded) <= {"survey"}
    assert f"s3://{bucket}/moved/3.jpg" in [each["source"] for each in store.having("car")]


def test_removal_from_format_1_leaves_no_picture_or_vector(sample, tmp_path):
    store = copied(sample, tmp_path)
    frames = [row for row in rows(store) if row["source"].endswith("clip1.mp4")]
    ids = {row["frame_id"] for row in frames}
    gists = [np.float32(row["gist"]).tobytes() for row in rows(store, "features") if row["frame_id"] in ids]
    assert traces(gists, store.folder.uri)
    store.remove(f"{DATA}/films/clip1.mp4")
    assert traces([*gists, *(row["image"] for row in frames)], store.folder.uri) == []


def test_format_1_with_a_damaged_ledger_is_mended(sample, tmp_path):
    store = copied(sample, tmp_path)
    videos = store.status().videos
    next(Path(store.folder.uri).glob("ledger/*")).write_bytes(b"")
    assert [damage.problem for damage in store.verify()] == ["cut short"]
    store.index()
    assert store.status().videos == videos
    assert store.verify() == []


@pytest.mark.usefixtures("s3")  # a run looks for the sources, in a bucket that is not there
def test_format_1_can_grow(tmp_path, corpus):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    store, (picture, mask, _) = open_store(tmp_path, workers=0, quiet=True), street(50)
    assert store.status().frames == 15
    assert store.search(scenery(1))[0].source == "s3://sample/data/films/clip1.mp4"
    assert (store.parse(picture).classes == mask).mean() > 0.9
    assert store.detect(picture, labels="car")[0].score > 0.3
    assert store.annotate("detect").frames == 0
    store.run(corpus / "clip2.mp4")
    assert [Path(store.search(scenery(seed))[0].source).name for seed in (0, 2)] == ["clip0.mp4", "clip2.mp4"]


@pytest.mark.parametrize("name", ["clip0.mp4", "twin.mp4"])
def test_files_that_format_1_stored_twice_move_apart_and_are_removed_together(sample, tmp_path, name):
    store = copied(sample, tmp_path)
    store.run(DATA + "/films")
    before, films = rows(store), shutil.copytree(sample / "data/films", tmp_path / "films")
    for _ in range(2):
        for film in films.iterdir():
            film.touch()
        store.run(films)
    assert rows(store) == before
    assert {str(films / "clip0.mp4"), str(films / "twin.mp4")} < set(store.remove(films / name, all_names=True))
    assert [row for row in rows(store) if row["source"].endswith(("clip0.mp4", "twin.mp4"))] == []


def test_a_twin_without_a_digest_stops_a_removal_and_can_be_kept(sample, tmp_path):
    store = copied(sample, tmp_path)
    length = store.reader.state().length
    with pytest.raises(UsageError, match=r"clip0\.mp4"):
        store.remove(f"{DATA}/films/twin.mp4")
    assert store.reader.state().length == length
    store.remove(f"{DATA}/films/twin.mp4", only_these=True)
    store.run(f"{DATA}/films")
    assert store.search(scenery(0))[0].source == f"{DATA}/films/clip0.mp4"
    assert [row for row in rows(store) if row["source"].endswith("twin.mp4")] == []


def test_relocate_compares_with_the_old_place_or_asks(sample, tmp_path):
    films = shutil.copytree(sample / "data/films", tmp_path / "films")
    (films / "clip1.mp4").write_bytes((films / "clip1.mp4").read_bytes()[:-1] + b"?")
    assert copied(sample, tmp_path).relocate(f"{DATA}/films", films).different == [f"{DATA}/films/clip1.mp4"]

    store = copied(sample, tmp_path / "unchecked")
    store.relocate(f"{DATA}/films", films, check=False)
    moved = films.rename(tmp_path / "moved")
    for film in moved.iterdir():
        film.touch()
    with pytest.raises(UsageError, match="--no-check"):
        store.relocate(films / "clip0.mp4", moved / "clip0.mp4")


def without_twins(place):
    return str(place).replace("twin.mp4", "clip0.mp4")


@pytest.mark.parametrize("features", ["classic", "learned"])
def test_a_refresh_keeps_labels_and_annotations(sample, tmp_path, features, quick_detectors):
    store = copied(sample, tmp_path, features)
    before, status = store.having("road"), store.status()
    assert status.outdated == status.videos + status.images
    store.run(refresh=True)
    assert store.status().outdated == 0
    assert store.status().videos == status.videos - 1  # two were copies
    assert sorted(map(without_twins, store.having("road"))) == sorted(set(map(without_twins, before)))
    assert store.search(scenery(1))[0].source == f"{DATA}/films/clip1.mp4"
    assert set(contents(store)["indexed"]) == {row["frame_id"] for row in rows(store) if not row["blank"]}


def test_a_refresh_keeps_to_the_sources_that_it_is_given(sample, tmp_path):
    store = copied(sample, tmp_path)
    outdated = store.status().outdated
    store.run(f"{DATA}/films/clip1.mp4", refresh=True)
    assert store.status().outdated == outdated - 1


def test_old_and_new_frames_merge(sample, tmp_path):
    store = copied(sample, tmp_path)
    store.run(write_video(tmp_path / "new.mp4", shot(77, 10)))
    before = store.shots()
    store.compact()
    assert store.shots() == before


def test_the_videos_of_format_1_can_be_tracked(sample, tmp_path):
    store = copied(sample, tmp_path)
    tracked = store.track(f"{DATA}/films/clip1.mp4")
    assert tracked.windows == 1
    assert tracked.failed == []
