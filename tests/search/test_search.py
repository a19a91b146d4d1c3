from pathlib import Path

import numpy as np
import pytest

from flobject_scale import gist, open_store
from flobject_scale.errors import BadInputError
from flobject_scale.media import jpeg
from flobject_scale.media.extraction.rows import working_still
from flobject_scale.settings import Extract
from flobject_scale.vision.gist import scene_vectors
from tests.support.films import scenery
from tests.support.s3 import proxy, s3_server, upload
from tests.support.stores import QUICK_OPTIONS, flobject_process, quick_store, rows


def test_hits_are_the_best_frame_of_each_nearest_shot(reference, expected):
    query = scene_vectors(gist(working_still(scenery(3), Extract(size=96))[0]))
    gists = np.array([row["gist"] for row in expected["features"] if "gist" in row])
    distances = np.linalg.norm(scene_vectors(gists) - query, axis=1)
    best = {}
    for row in np.argsort(distances):
        best.setdefault(expected["frames"][row]["source"], expected["frames"][row]["frame_id"])
    hits = reference.search(scenery(3), k=4)
    assert [hit.frame_id for hit in hits] == list(best.values())[:4]
    assert Path(hits[0].source).name == "clip3.mp4"
    assert hits[0].start == 0
    assert hits[0].end == 1.2
    assert len(reference.search(scenery(3), k=1000)) == 6


def test_a_query_loses_its_bars(reference):
    [plain], [barred] = (reference.search(np.pad(scenery(4), ((n, n), (0, 0), (0, 0))), k=1) for n in (0, 70))
    assert barred.source == plain.source
    assert barred.score == pytest.approx(plain.score, abs=0.1)


@pytest.mark.parametrize("workers", [None, 2])
def test_a_batch_gives_what_single_queries_do_in_their_order(reference, tmp_path, workers):
    pictures = [scenery(seed) for seed in range(9)]  # enough for threads
    pictures.insert(4, np.zeros((90, 90, 3), np.uint8))
    for number, picture in enumerate(pictures):
        (tmp_path / f"{number}.jpg").write_bytes(jpeg.encode(picture, 90))
    paths = sorted(tmp_path.iterdir())
    store = open_store(reference.folder.uri, workers=workers, quiet=True)
    answers = list(store.search_many(({"image": path} for path in paths), k=3))
    assert isinstance(answers.pop(4), BadInputError)
    assert answers == [reference.search(path, k=3) for path in paths if path.stem != "4"]


def test_a_blank_query_is_refused(reference):
    with pytest.raises(BadInputError, match="blank"):
        reference.search(np.zeros((90, 90, 3), np.uint8))


def test_source_and_store_on_different_servers_give_the_same_hits(s3, bucket, corpus, reference, tmp_path):
    keys = "[films]\naws_access_key_id = other-user\naws_secret_access_key = other-password\n"
    (tmp_path / "credentials").write_text(keys)
    with s3_server(tmp_path, "other-user", "other-password") as other, proxy(other.meta.endpoint_url) as watched:
        other.create_bucket(Bucket="films")
        options = ["--set=source.profile=films", f"--set=source.endpoint_url={watched.url}", *QUICK_OPTIONS]
        arguments = ["run", upload(other, corpus, "films", "a b"), "--store", f"s3://{bucket}", "--workers=0", *options]
        assert (
            flobject_process(*arguments, env={"AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials")}).returncode
            == 0
        )
    assert all(part for method, path, part, _ in watched.requests if method == "GET" and path.endswith(".mp4"))

    def anonymous(hits):
        """An exact time would need the video, and its server has stopped."""
        return [(Path(hit.source).name, hit.start, hit.end, hit.score, hit.same) for hit in hits]

    assert anonymous(quick_store(f"s3://{bucket}").search(scenery(2))) == anonymous(reference.search(scenery(2)))


def test_real_awkward_files(real_data, tmp_path):
    store = open_store(tmp_path / "store", settings={"features.words": 20}, workers=0, quiet=True)
    store.extract(real_data / "awkward", exclude=["*av1*", "editlist-positive*", "vfr-screen*"])
    store.index()
    status = store.status()
    assert status.videos == 20
    assert len(status.quarantined) == 2
    assert status.partial == []
    for row in rows(store):
        if "rotat" in row["source"]:
            assert (row["height"] > row["width"]) == ("180" not in row["source"])
            assert store.search(jpeg.decode(row["image"]), k=1)[0].frame_id == row["frame_id"]
