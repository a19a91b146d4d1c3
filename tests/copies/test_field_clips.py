"""The real data set's cases of duplicates, and two encodings of one camera's frames at different rates."""

import json
from pathlib import Path

import pytest

from tests.support.stores import flobject

KEEPS = ("keep-upscale", "keep-sound", "keep-frame-rate", "keep-dark")
CASES = (*KEEPS, "burst", "pages", "inset", "pal-speed", "faster", "rotated")


def pairs_of(store, *sources):
    options = "--store", store, "--workers=0"
    assert flobject("extract", *sources, *options).returncode == 0
    return [json.loads(line) for line in flobject("duplicates", *options, "--json").stdout.splitlines()]


@pytest.fixture(scope="module")
def found(real_data, tmp_path_factory):
    """Each case's pairs. They share a store, in which pairs between cases are true but not the point."""
    folders = [real_data / "field-clips" / case for case in CASES]
    pairs = pairs_of(tmp_path_factory.mktemp("store"), *folders)
    return {
        folder.name: [pair for pair in pairs if Path(pair["a"]).parent == Path(pair["b"]).parent == folder]
        for folder in folders
    }


def advice(pairs):
    return [tuple(Path(pair[side]).name for side in ("keep", "b")) for pair in pairs if pair["keep"]]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        *((case, [("original.mp4", "copy.mp4")]) for case in KEEPS),
        ("burst", [("1.jpg", "copy.jpg")]),
        ("pages", [("1.png", "copy.jpg")]),
        ("inset", []),
    ],
)
def test_what_is_kept(found, case, expected):
    assert advice(found[case]) == expected


def test_an_inset_is_no_whole_copy(found):
    assert [pair["kind"] for pair in found["inset"]] == ["partial"]


def spans_by_name(pair):
    return {Path(pair[side]).stem: [pair[f"{side}_start"], pair[f"{side}_end"]] for side in "ab"}


@pytest.mark.parametrize(("case", "original", "copy"), [("pal-speed", 30, 28.8), ("faster", 15, 12)])
def test_other_speeds(found, case, original, copy):
    [spans] = map(spans_by_name, found[case])
    assert [*spans["original"], *spans["copy"]] == pytest.approx([0, original, 0, copy], abs=0.2)


def test_quarter_turns(found):
    assert [pair["kind"] for pair in found["rotated"]] == ["whole", "whole"]


def test_the_same_frames_at_60_and_at_25_a_second(real_data, tmp_path):
    videos = real_data / "clips/traffic/lrs-highway.mpg", real_data / "motion-masks/videos/cdnet-highway.mp4"
    [spans] = map(spans_by_name, pairs_of(tmp_path, *videos))
    assert [*spans["lrs-highway"], *spans["cdnet-highway"]] == pytest.approx([469 / 60, 1700 / 60, 0, 49.24], abs=0.2)
