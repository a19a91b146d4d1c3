"""Sources whose rows an earlier release left incomplete."""

import shutil
from fractions import Fraction
from pathlib import Path

import pytest
from PIL import Image

from flobject_scale.errors import UsageError
from flobject_scale.export.shots import encoded_shots
from flobject_scale.ingest.probing import probe_sources
from flobject_scale.store.pages import PagedTable
from flobject_scale.upkeep.opening import working
from tests.support.broadcast import events_of, ffmpeg, two_shots
from tests.support.films import scenery
from tests.support.stores import quick_store

FORMAT_1 = dict.fromkeys(("duration", "width", "height", "rate", "codec", "timecode", "first_time"))
FORMAT_2 = {"first_time": None}


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    folder = tmp_path_factory.mktemp("films")
    film = two_shots(folder / ".a.mp4", Fraction(30_000, 1001))
    sound = ["-f", "lavfi", "-i", "sine=d=2", "-c:a", "pcm_s16le"]
    ffmpeg("-itsoffset", 0.1, "-i", film, *sound, "-c:v", "copy", "-timecode", "01:00:00:00", folder / "late.mkv")
    ffmpeg("-i", two_shots(folder / ".b.mp4", 50, 2), "-c", "copy", "-timecode", "02:00:00:20", folder / "fifty.mov")
    Image.fromarray(scenery(5, 96, 64)).save(folder / "still.png")
    return folder


@pytest.fixture
def folder(films, tmp_path):
    return shutil.copytree(films, tmp_path / "films")


@pytest.fixture
def store(folder, tmp_path):
    store = quick_store(tmp_path / "store")
    store.extract(folder)
    return store


def sources_of(store):
    return {Path(source.source).name: source for source in store.reader.catalogue().sources.rows()}


def forget(store, fields):
    """Leave the rows as an earlier release wrote them."""
    with working(store.folder, {}, store.progress, workers=0) as work:
        work.commit(put=[source.model_copy(update=fields) for source in work.catalogue.sources.rows()])


def probe(store):
    with working(store.folder, {}, store.progress, workers=0) as work:
        probe_sources(work)


def edit_list(store, **filters):
    return b"".join(encoded_shots(store.reader.catalogue(), store.shots(**filters), "edl")).decode()


@pytest.mark.parametrize("fields", [FORMAT_1, FORMAT_2], ids=["format 1", "format 2"])
def test_probing_gives_the_rows_of_a_new_store(store, fields):
    before = sources_of(store)
    forget(store, fields)
    probe(store)
    assert sources_of(store) == before


@pytest.mark.parametrize("command", ["index", "duplicates"])
def test_batch_commands_probe(store, command):
    before = sources_of(store)
    forget(store, FORMAT_1)
    getattr(store, command)()
    assert sources_of(store) == before


def test_without_a_rate_there_is_no_timecode(store):
    forget(store, FORMAT_1)
    assert {shot.start_timecode for shot in store.shots()} == {None}


def test_without_a_rate_there_is_no_edit_list(store):
    forget(store, FORMAT_1)
    with pytest.raises(UsageError, match="flobject index"):
        edit_list(store)


def test_format_2_counts_from_the_first_picture_without_its_file(store, folder):
    forget(store, FORMAT_2)
    (folder / "late.mkv").unlink()
    assert events_of(edit_list(store, sources=folder / "late.mkv"))[0][0] == "01:00:00:00"


def test_a_label_of_format_2_that_may_count_pairs_of_frames_is_read_again(store, folder, decoded):
    forget(store, FORMAT_2)
    with pytest.raises(UsageError, match=r"fifty\.mov"):
        edit_list(store)
    probe(store)
    assert decoded == ["survey"]
    assert events_of(edit_list(store))[0][0] == "02:00:00:20"


def test_a_source_waits_until_its_own_file_is_back(store, folder, tmp_path):
    forget(store, FORMAT_1)
    (folder / "fifty.mov").rename(tmp_path / "away")
    shutil.copy(folder / "late.mkv", folder / "fifty.mov")
    probe(store)
    assert [name for name, source in sources_of(store).items() if not source.width] == ["fifty.mov"]
    (tmp_path / "away").rename(folder / "fifty.mov")
    probe(store)
    assert sources_of(store)["fifty.mov"].rate == 50


def test_a_complete_store_is_not_read(store, monkeypatch):
    with working(store.folder, {}, store.progress, workers=0) as work:
        monkeypatch.delattr(PagedTable, "_stored_page")
        probe_sources(work)
        monkeypatch.undo()


def test_a_file_that_declares_no_rate_gets_no_timecode(tmp_path):
    film = two_shots(tmp_path / "a.mp4", 2000)
    store = quick_store(tmp_path / "store")
    store.extract(film)
    with pytest.raises(UsageError, match="declares no frame rate"):
        edit_list(store)
