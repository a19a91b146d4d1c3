"""Stores as earlier releases wrote them, from generated footage. Their files must never be made again."""

import shutil
from pathlib import Path

from flobject_scale import open_store
from tests.support.films import scenery
from tests.support.streets import street


def test_format_1_opens_whole_and_can_grow(tmp_path, corpus):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    store, (picture, mask, _) = open_store(tmp_path, workers=0, quiet=True), street(50)
    status = store.status()
    assert (status.videos, status.images, status.frames, len(status.quarantined), store.verify()) == (2, 9, 15, 1, [])
    assert store.search(scenery(1))[0].source == "s3://sample/data/films/clip1.mp4"
    assert store.analyze(scenery(1)).objectness.shape == (180, 320)
    assert (store.parse(picture).classes == mask).mean() > 0.9
    assert store.detect(picture, labels="car")[0].score > 0.3
    assert store.annotate("detect").frames == 0
    store.run(corpus / "clip2.mp4")
    assert [Path(store.search(scenery(seed))[0].source).name for seed in (0, 2)] == ["clip0.mp4", "clip2.mp4"]
