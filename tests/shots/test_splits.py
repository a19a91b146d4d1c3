"""`--split` and `--sample` on a store: no leak, the same sides as the corpus changes, and what is written."""

import json
import shlex
import shutil
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from benchmarks.alterations import altered_clip, frames_of
from flobject_scale.api.clips import funnel_of, request_for
from flobject_scale.copies.duplicates.evidence import remembered_preference
from flobject_scale.copies.duplicates.families import are_families_current
from flobject_scale.errors import StoreBusyError, UsageError
from flobject_scale.export.cutting import Cuts
from flobject_scale.export.splitting import Split
from flobject_scale.media.video.handle import Video
from flobject_scale.stages.table_files import delete_rows
from flobject_scale.store.copy_tables import COMPARED, stored_pairs
from flobject_scale.store.writer import Writer
from tests.support.films import handheld, scenery, write_video
from tests.support.stores import flobject, quick_store, traces

SIZE = {"extract__size": 180, "extract__every": 1}
HALVES = {"train": 0.5, "val": 0.5}
SEEDS = range(12)
FRAMES = 75
INTRO_FRAMES = 50
SMALL = ["--size", 32, "--fps", 2]


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    """The later files are copies of `b` and `still`, and a compilation of `a` and `b`."""
    folder = tmp_path_factory.mktemp("films")
    random = np.random.default_rng(0)
    for seed, name in enumerate("ab"):
        write_video(folder / f"first/{name}.mp4", handheld(seed, FRAMES))
    altered_clip(list(frames_of(folder / "first/a.mp4", 0.52)), ["mirror"], random, folder / "first/excerpt.mp4")
    write_video(folder / "first/still.mp4", [scenery(5)] * FRAMES)
    altered_clip(list(frames_of(folder / "first/still.mp4")), ["half the size"], random, folder / "later/held.mp4")
    for number in range(3):
        pictures = chain(handheld(4, INTRO_FRAMES), handheld(10 + number, FRAMES))
        write_video(folder / f"first/episode{number}.mp4", pictures)
    altered_clip(list(frames_of(folder / "first/b.mp4", 0, 2.4)), ["grey"], random, folder / "later/copy.mp4")
    write_video(folder / "later/compilation.mp4", chain(handheld(0, FRAMES), handheld(1, FRAMES)))
    return folder


@pytest.fixture(scope="module")
def extracted(films, tmp_path_factory):
    store = quick_store(tmp_path_factory.mktemp("extracted"), **SIZE)
    store.extract(films / "first")
    return store


@pytest.fixture(scope="module")
def first(extracted, films, tmp_path_factory):
    store = copy_of(extracted, tmp_path_factory.mktemp("first"))
    store.duplicates(prefer=films / "first/b.mp4")
    return store


@pytest.fixture(scope="module")
def grown(first, films, tmp_path_factory):
    """The export itself has to compare the later files."""
    store = copy_of(first, tmp_path_factory.mktemp("grown"))
    store.extract(films / "later")
    store.export_clips(tmp_path_factory.mktemp("out"), split=HALVES, sample=1, size=32, fps=2)
    return store


def copy_of(store, folder):
    return quick_store(shutil.copytree(store.folder.uri, folder / "store"), **SIZE)


def chosen(store, **arguments):
    return funnel_of(store, *request_for(None, arguments)).clips.to_pylist()


def sides(store, seed, **arguments):
    return {Path(row["source"]).stem: row["split"] for row in chosen(store, split=HALVES, seed=seed, **arguments)}


def export(store, *options):
    return flobject("export", "clips", "--store", store.folder.uri, "--workers", 0, *options)


def test_an_altered_excerpt_stays_with_its_original(first):
    assert all(each["a"] == each["excerpt"] for each in (sides(first, seed) for seed in SEEDS))


def test_an_intro_ties_nothing_and_is_on_one_side(first):
    are_parted = []
    for seed in SEEDS:
        rows = [row for row in chosen(first, split=HALVES, seed=seed, window=1) if "episode" in row["source"]]
        assert len({row["split"] for row in rows if row["start"] < 2}) == 1
        assert len([row for row in rows if row["start"] >= 2]) == 9
        are_parted.append(len({row["split"] for row in rows}) == 2)
    assert any(are_parted)


def test_filters_and_windows_move_no_source(first, films):
    for seed in SEEDS:
        only = sides(first, seed, sources=films / "first/excerpt.mp4", window=1)
        assert only == {"excerpt": sides(first, seed)["excerpt"]}


def test_growth_moves_no_source(first, grown):
    assert all(sides(first, seed).items() <= sides(grown, seed).items() for seed in SEEDS)


def test_a_later_copy_joins_its_original(grown):
    assert all(each["b"] == each["copy"] for each in (sides(grown, seed) for seed in SEEDS))


def test_a_copy_in_which_nothing_moves_joins_its_original(grown):
    assert all(each["still"] == each["held"] for each in (sides(grown, seed) for seed in SEEDS))


def test_a_later_compilation_is_left_out_only_if_it_ties_two_sides(grown):
    splits = [sides(grown, seed) for seed in SEEDS]
    assert {(each["a"] == each["b"], "compilation" in each) for each in splits} == {(True, True), (False, False)}


def test_the_export_compares_new_sources_by_the_last_preference(grown, films):
    assert are_families_current(grown.reader.catalogue())
    assert remembered_preference(grown.reader.catalogue()) == [str(films / "first/b.mp4")]


def test_removal_and_compaction_move_no_source(grown, films, tmp_path):
    store = copy_of(grown, tmp_path)
    store.remove([films / "first/a.mp4", films / "first/b.mp4"])
    store.compact()
    for seed in SEEDS:  # with shares that leave no side empty, since an empty one takes a family
        before, after = (Split.of_store(each.reader.catalogue(), HALVES, seed) for each in (grown, store))
        side_of = dict(zip(before.source_ids.to_pylist(), before.sides, strict=True))
        if len({side for name, side in sides(grown, seed).items() if "episode" in name}) == 2:
            assert [side_of[source_id] for source_id in after.source_ids.to_pylist()] == list(after.sides)


def test_a_removed_source_is_not_left_in_the_same_views_of_others(grown, films, tmp_path):
    store = copy_of(grown, tmp_path)
    [source_id] = store.reader.catalogue().source_ids([str(films / "first/still.mp4")])
    store.remove(films / "first/still.mp4")
    assert traces([source_id.encode()], Path(store.folder.uri, "links")) == []


def test_links_of_an_earlier_release_gain_their_same_views(films, tmp_path):
    store = quick_store(tmp_path / "store", **SIZE)
    store.extract([films / name for name in ("first/a.mp4", "first/excerpt.mp4", "first/still.mp4", "later/held.mp4")])
    with patch("flobject_scale.copies.duplicates.finding.record_families"):
        store.duplicates()
    with store._editing() as work:
        delete_rows(work, work.state.of_kind("links"), pc.field("same_view_id").is_valid(), due_again=False)
        file = work.state.newest("duplicates")
        work.commit(
            [file.model_copy(update={"notes": {name: file.notes[name] for name in {*file.notes} - {COMPARED}}})]
        )
    pairs = stored_pairs(store.reader.catalogue())

    store.duplicates()
    assert all(each["still"] == each["held"] for each in (sides(store, seed) for seed in SEEDS))
    assert stored_pairs(store.reader.catalogue()) == pairs


def test_an_upgrade_from_key_frames_keeps_the_arrival_and_the_family(first, films, tmp_path):
    def place_of_copy():
        [source] = store.reader.catalogue().chosen_sources([str(films / "later/copy.mp4")])
        return source.arrival, source.family_key

    store = copy_of(first, tmp_path)
    quick_store(store.folder.uri, extract__frames="key", **SIZE).extract(films / "later/copy.mp4")
    store.duplicates()
    before = place_of_copy()
    store.extract(films / "later/copy.mp4")
    assert place_of_copy() == before


def test_another_seed_replaces_the_split_and_the_store_is_only_read(first, tmp_path):
    length = first.reader.state().length
    for seed in (0, 1):
        assert export(first, "--out", tmp_path, "--split", "train=0.5,val=0.5", "--seed", seed, *SMALL).returncode == 0
    rows = pq.read_table(tmp_path / "manifest.parquet").to_pylist()
    assert len(rows) == len(list(tmp_path.rglob("*.mp4"))) == len(chosen(first, split=HALVES, seed=1))
    assert first.reader.state().length == length


def test_an_interrupted_split_keeps_no_clip_of_the_last_one_on_a_wrong_side(first, films, tmp_path):
    seed = next(seed for seed in SEEDS if sides(first, seed)["a"] != sides(first, 0)["a"])
    options = {"split": HALVES, "size": 32, "fps": 2}
    first.export_clips(tmp_path, sources=[films / "first/a.mp4", films / "first/excerpt.mp4"], **options)
    with patch.object(Cuts, "run", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        first.export_clips(tmp_path, sources=films / "first/a.mp4", seed=seed, **options)
    assert {path.parent.name for path in tmp_path.rglob("*.mp4")} == {sides(first, seed)["a"]}


def test_a_clip_whose_replacement_fails_does_not_bring_an_intro_to_another_side(first, tmp_path):
    def intro_count(seed):
        rows = chosen(first, split=HALVES, seed=seed, window=1)
        return sum("episode" in row["source"] and row["start"] == 0 for row in rows)

    seed = next(seed for seed in SEEDS if intro_count(seed) < 3)
    options = {"size": 32, "fps": 2}
    starts = [shot for shot in first.shots() if "episode" in shot.source and shot.start == 0]
    episodes = [SimpleNamespace(source=shot.source, source_id=shot.source_id, start=0, end=4) for shot in starts]
    first.export_clips(tmp_path, episodes, split={"train": 1}, **options)
    with patch.object(Video, "write_clips", lambda _, clips, __: ["damaged"] * len(clips)):
        first.export_clips(tmp_path, split=HALVES, seed=seed, window=1, **options)
    assert len({path.parent.name for path in tmp_path.rglob("episode*_00000000-*.mp4")}) <= 1


def test_the_card_has_the_split_as_an_option(first, tmp_path):
    first.export_clips(tmp_path, split=HALVES, seed=3, sample=2, size=32, fps=2)
    [command] = [line for line in (tmp_path / "card.md").read_text().splitlines() if "flobject export" in line]
    assert {"train=0.5,val=0.5", "--seed", "--sample"} <= set(shlex.split(command))


def test_a_dry_run_is_provisional_and_writes_nothing(extracted):
    length = extracted.reader.state().length
    result = export(extracted, "--dry-run", "--json", "--split", "train=0.5,val=0.5")
    assert "provisional" in result.stderr
    assert sum(side["sources"] for side in json.loads(result.stdout)["steps"][-1]["sides"]) == 7
    assert extracted.reader.state().length == length


def test_an_empty_side_is_reported(first, films):
    result = export(first, "--dry-run", "--split", "train=0.5,val=0.5", "--source", films / "first/a.mp4")
    assert "is empty" in result.stdout


def test_a_busy_store_that_is_not_compared_is_refused(extracted, tmp_path):
    store = copy_of(extracted, tmp_path)
    with Writer(store.folder) as writer:
        writer.commit()
        with pytest.raises(StoreBusyError, match="--split needs `flobject duplicates"):
            store.export_clips(tmp_path / "out", split=HALVES)


def test_a_balanced_sample_needs_no_index(extracted):
    rows = chosen(extracted, window=0.5, sample=6, balance=True)
    assert len(rows) == 6
    assert len({row["source"] for row in rows}) >= 4


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"split": "train=90,val=10"}, "share '90'"),
        ({"split": "train=0.5,val=0.2"}, "add up to 0.7"),
        ({"split": "train=1,val=0"}, "share '0'"),
        ({"split": "train=nan"}, "share 'nan'"),
        ({"split": "train,val"}, "share ''"),
        ({"split": "a=0.5,a=0.5"}, "twice"),
        ({"split": "../up=1"}, "cannot name"),
        ({"split": {"Train": 1}}, "cannot name"),
        ({"split": ""}, "cannot name"),
        ({"split": {}}, "add up to 0"),
        ({"split": 0.9}, "names with their shares"),
        ({"seed": 1}, "--seed is for"),
        ({"sample": 2, "seed": 1.5}, "whole number"),
        ({"sample": 0}, "1 or more"),
        ({"balance": True}, "give --sample"),
    ],
)
def test_bad_options(arguments, words):
    with pytest.raises(UsageError, match=words):
        request_for(None, arguments)
