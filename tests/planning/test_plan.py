"""The estimates of the stages after `run`, against what those stages find to do in a real store."""

import pytest
from PIL import Image

from flobject_scale import plan
from flobject_scale.encoders.few_frames import chosen_rows
from flobject_scale.files.s3 import S3
from flobject_scale.planning.trial import try_extraction
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.tracks.windows import windows_of
from tests.support.films import scenery
from tests.support.s3 import upload
from tests.support.stores import QUICK, flobject, shards


def totals_of(sources, settings):
    return try_extraction(list(map(str, sources)), [], settings, 8, Progress(quiet=True)).totals


def test_a_trial_counts_the_frames_that_later_stages_take(corpus, store):
    totals = totals_of([corpus], store.settings())
    assert totals.discovered_frames == store.discover(dry_run=True).frames
    assert totals.text_frames == sum(
        len(chosen_rows(store.folder, shard, range(shard.frames))) for shard in shards(store)
    )


def test_a_trial_finds_the_windows_that_are_tracked(tracked):
    catalogue = tracked.reader.catalogue()
    [video] = catalogue.sources.rows()
    [windows] = windows_of(catalogue, [video.source_id]).values()
    totals = totals_of([video.source], tracked.settings())
    assert totals.windows == len(windows)
    assert totals.tracked_seconds == pytest.approx(sum(window.end - window.start for window in windows))


def test_a_trial_counts_its_reads_of_a_bucket(corpus, s3, bucket, monkeypatch):
    sources = upload(s3, corpus, bucket, "films")
    reads = []
    read = S3.read
    monkeypatch.setattr(S3, "read", lambda *arguments: reads.append(arguments) or read(*arguments))
    assert totals_of([sources], Settings.of(QUICK)).source_reads == len(reads)


def test_stills_cost_nothing_to_track(tmp_path):
    Image.fromarray(scenery(0)).save(tmp_path / "still.png")
    stages = plan(tmp_path, settings=QUICK, quiet=True).stages
    assert (stages["track"].core_hours, stages["track"].bytes) == (0, 0)
    assert stages["discover"].bytes > 0


def test_the_table_has_a_line_for_every_stage(corpus):
    lines = flobject("plan", corpus / "clip0.mp4", "--features=classic").stdout.splitlines()
    stages = [line[17:].split()[0] for line in lines[-10:-1]]
    assert stages == ["extract", "features", "index", "shots", "train", "discover", "track", "duplicates", "text"]
