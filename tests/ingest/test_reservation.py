"""Extraction stays within what its workers reserve."""

from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest
from PIL import Image

from flobject_scale.cluster.pool import LocalPool
from flobject_scale.ingest import reservation
from flobject_scale.media.video.timeline import survey
from flobject_scale.settings import Extract
from tests.support.films import shot, write_video
from tests.support.stores import FLOBJECT, SILENT, quick_store, run_and_outlast

USUAL = 700_000_000


def test_only_inputs_that_need_more_memory_get_it(tmp_path, monkeypatch):
    write_video(tmp_path / "in/small.mp4", shot(1, 5))
    write_video(tmp_path / "in/8k.mp4", [np.zeros((4320, 7680, 3), np.uint8)], options={"preset": "ultrafast"})
    Image.new("L", (10_000, 10_000)).save(tmp_path / "in/large.png", compress_level=1)
    store, stored_before = quick_store(tmp_path / "store"), {}

    @contextmanager
    def reserving(pool, size):
        stored_before[size] = store.status().frames
        yield

    monkeypatch.setattr(LocalPool, "reservation", USUAL)
    monkeypatch.setattr(LocalPool, "reserving", reserving)
    store.extract(tmp_path / "in")
    assert stored_before == {USUAL: 0, 1_500_000_000: 1}
    assert store.status().frames == 3


def test_the_estimate_covers_dense_pairs(tmp_path):
    film, settings = write_video(tmp_path / "film.mp4", shot(1, 150)), {"keep_pairs": True, "every": 0.04}
    options = ["--features=classic", *(f"--set=extract.{name}={value}" for name, value in settings.items())]
    command, peaks = [FLOBJECT, "extract", film, "--store", tmp_path / "store", "--workers=0", *options], [0]

    def look(processes):
        with suppress(psutil.Error):
            peaks.append(sum(process.memory_info().rss for process in processes))

    run_and_outlast(psutil.Popen([*command, "--set=features.words=8"], **SILENT), look)
    with film.open("rb") as file:
        estimate = reservation.for_video(survey(file)[0], Extract(**settings))
    assert max(peaks) == pytest.approx(0.7 * estimate, abs=0.3 * estimate)
