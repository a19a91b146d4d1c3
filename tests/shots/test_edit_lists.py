"""EDLs, as OpenTimelineIO reads them."""

import re
from dataclasses import replace
from fractions import Fraction
from itertools import chain
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flobject_scale.errors import UsageError
from flobject_scale.export.edit_list import Event, edit_lists
from flobject_scale.export.shots import encoded_edit_list, write_shots
from flobject_scale.media.video.timecode import Timecode
from flobject_scale.store.folder import Folder
from tests.support.broadcast import events_of, ffmpeg, two_shots
from tests.support.editor import imported
from tests.support.films import scenery
from tests.support.serving import served
from tests.support.stores import flobject, quick_store

NTSC = 1000 / 1001
HOUR = 3600
DAY = 24 * HOUR


def texts_of(events, by_rate=True):
    return [edit_list.text("Shots") for edit_list in edit_lists(events, by_rate=by_rate)]


def frames_of(clip):
    return clip.source_range.start_time.to_frames(), clip.source_range.duration.to_frames()


def seconds_of(label, base):
    hours, minutes, seconds, frames = map(int, re.split("[:;]", label))
    return HOUR * hours + 60 * minutes + seconds + Fraction(frames, base)


@st.composite
def events(draw):
    rate = draw(st.sampled_from([24 * NTSC, 24, 25, 30 * NTSC, 50, 60 * NTSC, 12, 12.5, 100, 120 * NTSC]))
    hour = draw(st.sampled_from(["00:00", "10:00", "23:59"]))
    mark = draw(st.sampled_from(":;"))
    timecode = Timecode.of(rate, f"{hour}:50{mark}07")
    first = draw(st.integers(0, 1000))
    length = draw(st.integers(5, 1000))
    return Event(f"/films/{rate}.mov", timecode, first / timecode.rate, (first + length) / timecode.rate)


@given(st.lists(events(), min_size=1, max_size=6))
def test_any_events_are_read_back_within_their_shots(chosen):
    [text] = texts_of(chosen, by_rate=False)
    for event, clip, (source_in, source_out, *_) in zip(chosen, imported(text), events_of(text), strict=True):
        base = round(clip.source_range.duration.rate)
        start, end = (seconds_of(event.timecode.at(time), event.timecode.base) for time in (event.start, event.end))
        assert clip.media_reference.target_url == event.source
        assert (seconds_of(source_in, base) - start) % DAY < Fraction(1, base)
        assert (end - seconds_of(source_out, base)) % DAY < Fraction(1, base)


@given(st.lists(events().filter(lambda event: 23 < event.timecode.rate < 61), max_size=6))
def test_lists_by_rate_are_exact_to_the_frame(chosen):
    def frames_in(event):
        first = event.timecode.count(event.start)
        return first % event.timecode.frames_a_day, event.timecode.count(event.end) - first

    clips = chain.from_iterable(map(imported, texts_of(chosen)))
    assert sorted(map(frames_of, clips)) == sorted(map(frames_in, chosen))


@pytest.mark.parametrize(("rate", "mark", "length"), [(25, ":", 50), (30 * NTSC, ";", 60)])
def test_an_event_may_run_past_midnight(rate, mark, length):
    [text] = texts_of([Event("/a.mov", Timecode.of(rate, f"23:59:59{mark}00"), 0, 2)])
    assert events_of(text)[0][:2] == [f"23:59:59{mark}00", f"00:00:01{mark}00"]
    assert frames_of(imported(text)[0])[1] == length


def test_a_list_ends_before_24_hours():
    texts = texts_of([Event("/a.mov", Timecode.of(25), 0, 8 * HOUR)] * 5)
    assert [len(imported(text)) for text in texts] == [2, 2, 1]


@pytest.mark.parametrize(("start", "end"), [(DAY, DAY + 5), (0, DAY)])
def test_a_time_that_timecode_cannot_name_is_refused(start, end):
    with pytest.raises(UsageError, match="over 24 hours"):
        texts_of([Event("/a.mov", Timecode.of(25), start, end)])


def test_a_name_cannot_add_an_event():
    [text] = texts_of([Event("/a\n002  AX V C 1 2 3 4\u2028003.mov", Timecode.of(25), 0, 1)])
    assert len(imported(text)) == 1


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for seed, (name, rate) in enumerate({"a": 25, "b": Fraction(30_000, 1001), "c": 25}.items()):
        film = two_shots(folder / ".film.mp4", rate, 2 * seed)
        ffmpeg("-i", film, "-c", "copy", "-timecode", "14:09:42:00", folder / f"{name}.mov")
    store = quick_store(folder / ".store")
    store.run(folder)
    return store


def written(store, shots, folder):
    write_shots(store.reader.catalogue(), shots, "edl", Folder(str(folder), store.folder.access), "cut.edl")
    return {path.name: imported(path.read_text()) for path in folder.iterdir()}


def test_each_rate_has_a_file(store, tmp_path):
    said = flobject("shots", "--store", store.folder.uri, "--out", tmp_path / "cut.edl").stdout
    assert said.splitlines() == [f"wrote {tmp_path}/cut.edl", f"wrote {tmp_path}/cut.part2.edl"]
    assert {path.name: [clip.name for clip in imported(path.read_text())] for path in tmp_path.iterdir()} == {
        "cut.edl": ["a.mov", "a.mov", "c.mov", "c.mov"],
        "cut.part2.edl": ["b.mov", "b.mov"],
    }


def test_a_thousand_shots_take_two_files_until_fewer_are_written(store, tmp_path):
    files = written(store, store.shots()[:2] * 500, tmp_path)
    assert {name: len(clips) for name, clips in files.items()} == {"cut.edl": 999, "cut.part2.edl": 1}
    assert written(store, store.shots()[:2], tmp_path).keys() == {"cut.edl"}


def test_a_part_does_not_replace_another_file(store, tmp_path):
    (tmp_path / "cut.part2.edl").write_text("TITLE: Mine\n")
    with pytest.raises(UsageError, match=r"cut\.part2\.edl"):
        written(store, store.shots(), tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"cut.part2.edl": "TITLE: Mine\n"}


def test_one_list_of_a_thousand_shots_is_refused(store):
    with pytest.raises(UsageError, match="--out"):
        encoded_edit_list(store.reader.catalogue(), store.shots()[:2] * 500, "Shots")


def test_hits_keep_their_order_and_stills_are_left_out(store):
    hits = store.search(scenery(2, 96, 64), k=6)
    still = replace(hits[0], time=None, start=None, end=None)
    text = b"".join(encoded_edit_list(store.reader.catalogue(), [still, *hits], "Hits")).decode()
    assert [clip.media_reference.target_url for clip in imported(text)] == [hit.source for hit in hits]


def test_the_pages_download_of_several_rates_is_one_list(store):
    shots = store.shots()[1:3]
    query = urlencode({"format": "edl", "frame_id": [shot.frame_id for shot in shots]}, doseq=True)
    with served(store.folder.uri) as server, urlopen(f"{server.url.rstrip('/')}/api/export?{query}") as answer:
        text = answer.read().decode()
    assert [event[:2] for event in events_of(text)] == [["14:09:42:24", "14:09:44:00"], ["14:09:42:00", "14:09:42:20"]]
    assert [clip.media_reference.target_url for clip in imported(text)] == [shot.source for shot in shots]
