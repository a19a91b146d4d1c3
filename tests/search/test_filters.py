"""Every filter, alone and with others, on every face, against a plain reference."""

import csv
import json
from itertools import combinations
from types import SimpleNamespace

import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest
import requests
from typer.testing import CliRunner

from flobject_scale.api import queries
from flobject_scale.arguments import Filters
from flobject_scale.cli import app
from flobject_scale.shots import paging
from flobject_scale.store.entries import source_id_of
from tests.support.films import handheld, write_video
from tests.support.models import tiny_siglip
from tests.support.serving import served
from tests.support.stores import quick_store, rows
from tests.support.streets import few_negatives, street, write_streets

# Each filter's name in Python, its option, and a value that some shots pass and others fail.
FILTERS = {
    "sources": ("source", ["films/town [1].mp4", "films/copy.mp4", "images/1.png"]),
    "labels": ("label", ["car", "road"]),
    "start": ("start", 1.3),
    "end": ("end", 3.1),
    "min_duration": ("min-duration", 0.9),
    "max_duration": ("max-duration", 1.5),
    "min_motion": ("min-motion", 0.01),
    "max_motion": ("max-motion", 0.3),
    "min_camera_motion": ("min-camera-motion", 0.3),
    "max_camera_motion": ("max-camera-motion", 0.3),
    "min_object_motion": ("min-object-motion", 0.01),
    "max_object_motion": ("max-object-motion", 0.01),
    "flags": ("flag", ["static"]),
    "without_flags": ("no-flag", ["black"]),
    "without_repeats": ("no-repeats", True),
    "where": ("where", "kind == 'image' or duration > 0.7 and 'other' not in source"),
}
BY_KIND_OF_MOTION = {name for name in FILTERS if "camera" in name or "object" in name}  # they work as `motion` does
CHOICES = [
    *combinations(FILTERS, 1),
    *combinations([name for name in FILTERS if name not in {"where", *BY_KIND_OF_MOTION}], 2),
    *((name, "where") for name in ("sources", "labels", "start", "flags", "without_repeats")),  # one of each kind
]
OF_WHOLE_SHOTS = {"min_duration", "max_duration", "min_motion", "max_motion", "flags", "without_flags"}
OF_WHOLE_SHOTS |= BY_KIND_OF_MOTION
ALL = 100  # more hits than the store has shots and stills


def parked(seed, frames, has_car):
    return [street(seed, has_car)[0]] * frames


def panned(seed, frames):
    return [np.roll(street(seed)[0], number, axis=1) for number in range(frames)]


def elsewhere(seed, frames):
    return [cv2.resize(picture, (128, 96), interpolation=cv2.INTER_AREA) for picture in handheld(seed, frames)]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A store with labelled stills, annotated films, a copy, and an index by text; and its plain tables."""
    folder = write_streets(tmp_path_factory.mktemp("filters"))
    black = [np.zeros((96, 128, 3), np.uint8)] * 15
    shared = elsewhere(1, 100)
    write_video(folder / "films/town [1].mp4", [*parked(40, 20, True), *black, *panned(41, 25), *shared])
    write_video(folder / "films/other.mp4", [*parked(42, 25, False), *elsewhere(2, 20), *parked(43, 45, True), *black])
    write_video(folder / "films/copy.mp4", shared, options={"crf": "26"})
    (folder / "few.txt").write_text("\n".join(map(str, range(6))))
    tiny_siglip(folder / "siglip")
    store = quick_store(folder / "store", features__text_model=str(folder / "siglip"), extract__every=0.4)
    store.extract(folder / "films")
    with few_negatives():
        store.import_labels(
            folder / "masks", folder / "images", classes=folder / "classes.txt", only=folder / "few.txt"
        )
    store.annotate("parse")
    store.index("text")
    return SimpleNamespace(
        folder=folder,
        store=store,
        repeats=store.duplicates(folder / "films"),
        shots=store.shots(),
        frames=[row for row in rows(store) if not row["blank"]],
        labelled=[*rows(store, "annotations"), *rows(store, "labels")],
    )


@pytest.fixture(scope="module")
def url(world):
    with served(world.store.folder.uri) as server:
        yield server.url


def filters_of(world, names):
    filters = {name: FILTERS[name][1] for name in names}
    if "sources" in filters:
        filters["sources"] = [str(world.folder / name) for name in filters["sources"]]
    return filters


def shot_passes(world, shot, filters):
    duration = round(shot.end - shot.start, 4)
    checks = {
        "sources": lambda names: shot.source in names,
        "labels": lambda wanted: any(
            row["source"] == shot.source and shot.start <= row["time"] < shot.end and {*wanted} <= {*row["labels"]}
            for row in world.labelled
        ),
        "start": lambda start: shot.end > start,
        "end": lambda end: shot.start <= end,
        "min_duration": lambda least: duration >= least,
        "max_duration": lambda most: duration <= most,
        "min_motion": lambda least: shot.motion >= least,
        "max_motion": lambda most: shot.motion <= most,
        "min_camera_motion": lambda least: shot.camera_motion >= least,
        "max_camera_motion": lambda most: shot.camera_motion <= most,
        "min_object_motion": lambda least: shot.object_motion >= least,
        "max_object_motion": lambda most: shot.object_motion <= most,
        "flags": lambda flags: {*flags} <= {*shot.flags},
        "without_flags": lambda flags: not {*flags} & {*shot.flags},
        "without_repeats": lambda _: not is_repeat(world, shot.source, (shot.start + shot.end) / 2),
        "where": lambda _: duration > 0.7 and "other" not in shot.source,
    }
    return all(checks[name](value) for name, value in filters.items())


def is_repeat(world, source, time):
    return any(pair.b == source and pair.b_start <= time < pair.b_end for pair in world.repeats)


def frame_passes(world, frame, filters):
    source = frame["source"]
    time = frame["time"]
    if time is None:
        [labels] = (row["labels"] for row in world.labelled if row["source"] == source)
        return (
            not filters.keys() & {"start", "end", *OF_WHOLE_SHOTS}
            and source in filters.get("sources", [source])
            and {*filters.get("labels", ())} <= {*labels}
        )
    [shot] = (shot for shot in world.shots if shot.source == source and shot.start <= time < shot.end)
    return shot_passes(world, shot, filters) and filters.get("start", 0) <= time <= filters.get("end", np.inf)


def expected_shots(world, filters):
    return [(shot.source, shot.start) for shot in world.shots if shot_passes(world, shot, filters)]


def expected_frames(world, filters):
    return [frame for frame in world.frames if frame_passes(world, frame, filters)]


def check_hits(world, hits, filters):
    """Check that there is one hit for each shot with a frame that passes, and that it is such a frame."""
    passing = {frame["frame_id"]: (frame["source"], frame["shot_start"]) for frame in expected_frames(world, filters)}
    assert {hit["frame_id"] for hit in hits} <= passing.keys(), filters
    assert sorted(passing[hit["frame_id"]] for hit in hits) == sorted(set(passing.values())), filters


def command(world, filters, *arguments):
    """Run a command in this process, and return the objects that it prints."""
    options = []
    for name, value in filters.items():
        option = f"--{FILTERS[name][0]}"
        if value is True:
            options.append(option)
        else:
            options += [f"{option}={item}" for item in (value if isinstance(value, list) else [value])]
    result = CliRunner().invoke(
        app, [*map(str, arguments), *options, "--store", world.store.folder.uri, "--json"], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def over_http(world, address, filters, **parameters):
    parameters |= {FILTERS[name][0].replace("-", "_"): value for name, value in filters.items()}
    ids = {frame["source"]: source_id_of(frame["frame_id"]) for frame in world.frames}
    parameters["source_id"] = [ids[name] for name in parameters.pop("source", ())]
    response = requests.get(address, parameters)
    assert response.status_code == 200, filters
    return response.json()


def test_no_filter_is_left_out_of_these_tests():
    assert FILTERS.keys() == Filters.__annotations__.keys()


@pytest.mark.parametrize("name", FILTERS)
def test_each_filter_divides_the_shots(world, name):
    assert 0 < len(expected_shots(world, filters_of(world, [name]))) < len(world.shots)


def test_shots(world, url):
    for names in CHOICES:
        filters = filters_of(world, names)
        faces = {
            "Python": map(vars, world.store.shots(**filters)),
            "command": command(world, filters, "shots"),
            "HTTP": over_http(world, f"{url}/api/shots", filters)["shots"],
        }
        for face, shots in faces.items():
            assert [(shot["source"], shot["start"]) for shot in shots] == expected_shots(world, filters), (face, names)


def test_search_by_a_picture(world):
    for names in CHOICES:
        filters = filters_of(world, names)
        hits = world.store.search(street(99)[0], ALL, **filters)
        check_hits(world, list(map(vars, hits)), filters)


def test_search_by_text(world, url, tmp_path):
    asked = ["--text=a car", "--min-score=0", "-k", ALL]
    for names in CHOICES:
        filters = filters_of(world, names)
        hits = world.store.search(text="a car", k=ALL, min_score=0, **filters)
        check_hits(world, list(map(vars, hits)), filters)
        check_hits(world, command(world, filters, "search", *asked)[0]["hits"], filters)
        answer = over_http(world, f"{url}/api/search", filters, text="a car", k=ALL, min_score=0)
        check_hits(world, answer["hits"], filters)
        command(world, filters, "export", "hits", *asked, "--out", tmp_path / "hits.csv")
        with (tmp_path / "hits.csv").open(encoding="utf-8-sig") as file:
            check_hits(world, list(csv.DictReader(file)), filters)


def test_samples(world):
    for names in CHOICES:
        filters = filters_of(world, names)
        found = sorted(sample["frame_id"] for sample in world.store.samples((8, 8), **filters))
        assert found == sorted(frame["frame_id"] for frame in expected_frames(world, filters)), names


def test_datasets(world):
    for names in combinations(FILTERS, 1):
        filters = filters_of(world, names)
        frames = world.store.dataset("frames", **filters).to_arrow()
        assert sorted(frames["frame_id"].to_pylist()) == [row["frame_id"] for row in expected_frames(world, filters)]
        shots = world.store.dataset("shots", **filters).to_arrow().to_pylist()
        assert [(shot["source"], shot["start"]) for shot in shots] == expected_shots(world, filters), names


@pytest.mark.parametrize("k", [1, 3, ALL])
def test_a_large_store_filters_only_its_best_hits_and_gives_the_same(world, monkeypatch, k):
    def answers():
        for name in (*sorted(OF_WHOLE_SHOTS), "where"):
            filters = filters_of(world, [name, "sources"] if k == 3 else [name])
            yield world.store.search(text="a car", k=k, min_score=0, **filters)
        yield world.store.search(street(99)[0], k, **filters)

    expected = list(answers())
    monkeypatch.setattr(queries, "_FEW_FRAMES", 0)
    assert list(answers()) == expected


@pytest.mark.parametrize("names", [(), ("sources",), ("where",), ("flags",)])
def test_pages_of_shots_follow_each_other(world, url, monkeypatch, names):
    monkeypatch.setattr(paging, "_NAMES_A_STEP", (1, 1))
    filters = filters_of(world, names)
    page = over_http(world, f"{url}/api/shots", filters, limit=1)
    shots = page["shots"]
    while page["more"]:
        page = over_http(world, f"{url}/api/shots", filters, limit=1, after=shots[-1]["frame_id"])
        shots += page["shots"]
    assert [(shot["source"], shot["start"]) for shot in shots] == expected_shots(world, filters)


@pytest.mark.parametrize(
    "names",
    [
        ("labels",),
        ("labels", "sources", "start", "end", "min_duration", "max_duration", "min_motion", "without_flags"),
        ("labels", "max_motion", "flags", "without_repeats", "where"),
    ],
)
def test_exported_clips(world, tmp_path, names):
    filters = filters_of(world, names)
    command(world, filters, "export", "clips", "--out", tmp_path, "--workers=0")
    clips = pq.read_table(tmp_path / "manifest.parquet").to_pylist()
    assert clips
    assert sorted((clip["source"], clip["start"]) for clip in clips) == expected_shots(world, filters)


@pytest.mark.parametrize("name", ["sources", "labels", "flags", "without_flags"])
def test_a_list_may_be_an_iterator(world, name):
    filters = filters_of(world, [name, "min_duration"]) | {"min_duration": 0}
    shots = world.store.shots(**filters | {name: iter(filters[name])})
    assert [(shot.source, shot.start) for shot in shots] == expected_shots(world, filters)
    hits = world.store.search(street(99)[0], ALL, **filters | {name: iter(filters[name])})
    check_hits(world, list(map(vars, hits)), filters)
