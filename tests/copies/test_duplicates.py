"""The spans that sources share, and leaving repeats out."""

import json
import shutil
from itertools import chain, combinations
from pathlib import Path

import duckdb
import numpy as np
import pytest

from benchmarks.alterations import altered_clip, frames_of
from flobject_scale import open_store
from flobject_scale.copies.duplicates import batches, comparing, evidence, finding, measuring, pairs
from flobject_scale.copies.duplicates.evidence import Evidence, Link
from flobject_scale.copies.duplicates.listing import listed_pairs
from flobject_scale.copies.duplicates.merit import Merit
from flobject_scale.copies.duplicates.spans import SharedSpan
from flobject_scale.errors import FlobjectError
from flobject_scale.media import jpeg
from flobject_scale.media.comparison.alignment import TimeMap
from flobject_scale.store import originals
from flobject_scale.store.copy_tables import stored_pairs
from flobject_scale.store.entries import Source
from tests.support.films import fixed_camera, handheld, scenery, write_video
from tests.support.stores import flobject, quick_store, rows, traces

SIZE = {"extract__size": 180, "extract__every": 1}


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("films"), np.random.default_rng(0)
    film = write_video(folder / "train/film.mp4", chain(handheld(1, 110), handheld(2, 115)))
    altered_clip(list(frames_of(film)), ["half the size"], random, folder / "train/small.mp4")
    altered_clip(list(frames_of(film, 0.52, 3.8)), ["mirror"], random, folder / "test/excerpt.mp4")
    for number in range(3):
        write_video(folder / f"train/episode{number}.mp4", chain(handheld(3, 60), handheld(10 + number, 100)))
        write_video(folder / f"train/camera{number}.mp4", fixed_camera(4, number, 100))
    shutil.copy(folder / "train/camera0.mp4", folder / "test/again.mp4")
    for name, picture in {"photo.jpg": scenery(6), "thumb.jpg": scenery(6)[::2, ::2], "other.jpg": scenery(7)}.items():
        (folder / "train" / name).write_bytes(jpeg.encode(picture, 90))
    return folder


@pytest.fixture(scope="module")
def compared(films, tmp_path_factory):
    store = quick_store(tmp_path_factory.mktemp("compared"), **SIZE)
    store.run(films)
    store.duplicates()
    return store


@pytest.fixture
def copy(compared, tmp_path):
    return quick_store(shutil.copytree(compared.folder.uri, tmp_path / "store"), **SIZE)


@pytest.fixture
def linked(monkeypatch):
    """The name of each source of which a piece is compared with the corpus."""
    names = []
    links_of = finding.links_of

    def noted(searcher, source, rows):
        names.append(Path(source.source).stem)
        return links_of(searcher, source, rows)

    monkeypatch.setattr(finding, "links_of", noted)
    return names


def named(found):
    return {tuple(sorted((Path(each.a).stem, Path(each.b).stem))): each for each in found}


def test_every_pair_and_no_other(compared):
    assert {names: each.kind for names, each in named(compared.duplicates()).items()} == {
        ("film", "small"): "whole",
        ("excerpt", "film"): "contained",
        ("excerpt", "small"): "contained",
        ("again", "camera0"): "identical",
        ("photo", "thumb"): "whole",
        **dict.fromkeys(combinations(("episode0", "episode1", "episode2"), 2), "partial"),
    }


@pytest.mark.parametrize(
    ("names", "spans"),
    [
        (("excerpt", "film"), (0.52, 3.8, 0, 3.28)),
        (("episode0", "episode2"), (0, 2.4, 0, 2.4)),
        (("film", "small"), (0, 9, 0, 9)),
    ],
    ids=str,
)
def test_spans(compared, names, spans):
    pair = named(compared.duplicates())[names]
    assert (pair.a_start, pair.a_end, pair.b_start, pair.b_end) == pytest.approx(spans, abs=0.05)


def test_the_larger_copy_is_the_one_to_keep(compared):
    found = named(compared.duplicates())
    assert [Path(found[names].keep).stem for names in (("film", "small"), ("photo", "thumb"))] == ["film", "photo"]


def test_leaks_between_two_sets(compared, films):
    assert set(named(compared.duplicates(films / "test", against=films / "train/[fc]*"))) == {
        ("excerpt", "film"),
        ("again", "camera0"),
    }


def test_a_later_run_compares_only_what_is_new(copy, tmp_path, linked):
    copy.run(write_video(tmp_path / "new.mp4", chain(handheld(20, 40), handheld(3, 60))))
    assert [shot.start for shot in copy.shots(sources=tmp_path / "new.mp4")] == [0, 1.6]
    intros = [shot for shot in copy.shots(without_repeats=True) if shot.end - shot.start == pytest.approx(2.4)]
    assert len(intros) == 1
    assert {names for names in named(copy.duplicates()) if "new" in names} == {(f"episode{n}", "new") for n in range(3)}
    assert linked == ["new"]


def test_a_run_with_nothing_new_commits_nothing(copy, films):
    copy.run(films)
    commits = copy.reader.state().length
    copy.run(films)
    assert copy.reader.state().length == commits


def test_adding_and_removing_look_only_at_related_sources(copy, compared, tmp_path, monkeypatch):
    looked_at = set()
    merits_of = evidence.merits_of

    def noted(catalogue, sources, *more):
        looked_at.update(Path(source.source).stem for source in sources)
        return merits_of(catalogue, sources, *more)

    monkeypatch.setattr(evidence, "merits_of", noted)
    (tmp_path / "new.jpg").write_bytes(jpeg.encode(scenery(6), 40))
    copy.run(tmp_path / "new.jpg")
    assert ("new", "photo") in named(listed_pairs(copy.reader.catalogue(), (), (), copy.settings().source))
    copy.remove(tmp_path / "new.jpg")
    assert looked_at == {"new", "photo", "thumb"}
    assert copy.duplicates() == compared.duplicates()


def test_batches_in_one_queue_give_the_same_pairs(copy, compared, monkeypatch):
    monkeypatch.setattr(batches, "_ROWS_A_BATCH", 1)
    monkeypatch.setattr(comparing, "_FEW_BATCHES", 0)
    with copy._editing() as work:
        work.commit(drop=[*work.state.of_kind("comparisons"), *work.state.of_kind("duplicates")])
    copy.duplicates()
    assert len(batches.linked_batches(copy.reader.catalogue(), ())) == 3
    assert stored_pairs(copy.reader.catalogue()) == stored_pairs(compared.reader.catalogue())


def test_a_file_that_only_a_worker_misses_is_still_kept(copy, monkeypatch):
    run_task = comparing._run_task
    stat = originals._stat

    def on_a_node_without_the_film(*given):
        with monkeypatch.context() as patch:
            patch.setattr(originals, "_stat", lambda uri, access: None if "film.mp4" in uri else stat(uri, access))
            return run_task(*given)

    monkeypatch.setattr(comparing, "_FEW_BATCHES", 0)
    monkeypatch.setattr(comparing, "_run_task", on_a_node_without_the_film)
    assert Path(named(copy.duplicates())["film", "small"].keep).name == "film.mp4"


def test_a_comparison_in_steps_gives_the_same_verdict(copy, monkeypatch):
    monkeypatch.setattr(measuring, "_SPAN_SECONDS", 5)
    verdicts = []
    for task_seconds in (0, 1000):
        monkeypatch.setattr(comparing, "_TASK_SECONDS", (task_seconds, task_seconds))
        with copy._editing() as work:
            work.commit(drop=work.state.of_kind("comparisons"))
        copy.duplicates()
        verdicts.append(sorted(rows(copy, "comparisons"), key=repr))
    assert verdicts[0] == verdicts[1] != []


def test_workers_find_the_same_pairs(compared, films, tmp_path):
    quick_store(tmp_path, **SIZE).extract(films)
    assert open_store(tmp_path, workers=2, quiet=True).duplicates() == compared.duplicates()


def test_a_removed_source_leaves_no_trace(copy, films):
    copy.remove(films / "train/film.mp4")
    assert traces([b"film.mp4"], Path(copy.folder.uri, "duplicates")) == []
    assert named(copy.duplicates())["excerpt", "small"].kind == "contained"


def test_copies_that_met_through_a_removed_source_are_compared_again(copy, films, linked):
    copy.remove(films / "train/film.mp4")
    copy.duplicates()
    assert sorted(linked) == ["excerpt", "small"]


def store_of(folder, *videos):
    store = quick_store(folder / "store", **SIZE)
    store.extract([shutil.copy(video, folder) if video.parent != folder else video for video in videos])
    return store


def test_a_file_that_has_gone_is_never_the_one_to_keep(films, tmp_path):
    store = store_of(tmp_path, films / "train/film.mp4", films / "train/small.mp4")
    store.duplicates()
    (tmp_path / "film.mp4").unlink()
    assert {Path(shot.source).stem for shot in store.shots(without_repeats=True)} == {"small"}
    assert [pair.keep for pair in listed_pairs(store.reader.catalogue(), (), (), store.settings().source)] == [None]
    assert [Path(pair.keep).stem for pair in store.duplicates()] == ["small"]
    assert {Path(shot.source).stem for shot in store.shots(without_repeats=True)} == {"small"}


def test_borders_do_not_make_a_copy_the_better(films, tmp_path):
    small = (picture for _, picture in frames_of(films / "train/small.mp4"))
    boxed = write_video(tmp_path / "boxed.mp4", (np.pad(each, ((150, 150), (150, 150), (0, 0))) for each in small))
    assert [Path(pair.keep).stem for pair in store_of(tmp_path, films / "train/film.mp4", boxed).duplicates()] == [
        "film"
    ]


def test_a_trimmed_copy_is_no_whole_one(films, tmp_path):
    trimmed = write_video(tmp_path / "trimmed.mp4", (each for _, each in frames_of(films / "train/film.mp4", 0, 8.2)))
    store = store_of(tmp_path, films / "train/small.mp4", trimmed)
    assert [(pair.kind, pair.keep) for pair in store.duplicates()] == [("contained", None)]
    assert max(shot.end for shot in store.shots(without_repeats=True)) == pytest.approx(9)


def test_a_source_that_could_not_be_read_is_compared_again(films, tmp_path):
    (here := tmp_path / "here").mkdir()
    store = quick_store(tmp_path / "store", **SIZE)
    store.extract([shutil.copy(films / name, here) for name in ("train/film.mp4", "test/excerpt.mp4")])
    away = here.rename(tmp_path / "away")
    assert store.duplicates() == []
    away.rename(here)
    assert [pair.kind for pair in store.duplicates()] == ["contained"]


def test_a_repeat_of_a_source_outside_the_filter_stays(compared, films):
    assert len(compared.shots(sources=films / "train/small.mp4", without_repeats=True)) == 2


def test_repeats_can_be_left_out_of_shots(compared):
    left = [(Path(shot.source).stem.rstrip("012"), shot.start) for shot in compared.shots(without_repeats=True)]
    assert [name for name, _ in left if name in ("film", "small", "excerpt")] == ["film", "film"]
    assert sorted(start for name, start in left if name == "episode") == [0, 2.4, 2.4, 2.4]


@pytest.mark.parametrize(("seed", "name"), [(6, "photo"), (1, "film")])
def test_repeats_can_be_left_out_of_a_search(compared, seed, name):
    query = scenery(6) if name == "photo" else next(handheld(seed, 1))
    assert [Path(hit.source).stem for hit in compared.search(query, without_repeats=True) if hit.same] == [name]


def test_repeats_must_be_found_first(reference):
    with pytest.raises(FlobjectError, match="flobject duplicates"):
        reference.shots(without_repeats=True)


def test_training_counts_a_copy_once(copy):
    before = copy.status().models["default"]["pairs"]
    copy.train()
    assert copy.status().models["default"]["pairs"] < before


def test_the_command_and_the_table_agree(compared):
    lines = map(json.loads, flobject("duplicates", "--store", compared.folder.uri, "--json").stdout.splitlines())
    table = duckdb.sql(f"SELECT a, b, a_start FROM '{compared.folder.uri}/duplicates/*.parquet'").fetchall()
    assert [(each["a"], each["b"], each["a_start"]) for each in lines if each["kind"] != "identical"] == table


def chained(number):
    """Sources of a minute, each linked to the next by its first ten seconds."""
    sources = {
        key: Source(source_id=key, source=key, names=(key,), kind="video", duration=60)
        for key in map(str, range(number))
    }
    links = [Link(str(n), SharedSpan(0, 10, str(n + 1), TimeMap(), 1), np.eye(3)) for n in range(number - 1)]
    return pairs.pairs_of(Evidence(links, sources, dict.fromkeys(sources, Merit())))


def test_sources_that_are_linked_through_others_are_a_pair():
    assert len(chained(20)) == 20 * 19 / 2


def test_a_crowd_is_listed_against_one_of_it():
    assert [row["shared_by"] for row in chained(1000)] == [1000] * 999
