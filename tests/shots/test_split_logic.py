"""The logic of splits and samples, on made-up corpora whose sharing is known exactly."""

from collections import Counter
from itertools import combinations

import numpy as np
import pyarrow as pa
import pytest

from flobject_scale.copies.duplicates.families import Videos, families_with_newcomers
from flobject_scale.copies.duplicates.intros import SharedSpans
from flobject_scale.export.sampling import sample_of
from flobject_scale.export.splitting import Split

SHARES = {"train": 0.6, "val": 0.25, "test": 0.15}
INTRO = ("intro", 4)


def spans_of(films):
    """A film is a list of scenes, each a name and its seconds. Scenes of one name are the same footage."""
    places = {}
    for number, film in enumerate(films):
        ends = np.cumsum([seconds for _, seconds in film])
        for (name, seconds), end in zip(film, ends, strict=True):
            places.setdefault(name, []).append((number, end - seconds, end))
    pairs = [(a, b) for each in places.values() for a, b in combinations(each, 2) if a[0] != b[0]]
    videos, starts, ends = np.array(pairs, float).reshape(-1, 2, 3).transpose(2, 0, 1)
    return SharedSpans(videos.astype(np.int64), starts, ends)


def stages_of(*batches):
    """Yield the videos and spans of a store after each batch of films has come."""
    films, arrivals, families = [], [], []
    for arrival, batch in enumerate(batches):
        families += [b"%04d" % number for number in range(len(films), len(films) + len(batch))]
        films += batch
        arrivals += [arrival] * len(batch)
        lengths = np.array([sum(seconds for _, seconds in film) for film in films], float)
        videos = Videos(pa.array(map(str, range(len(films)))), lengths, np.array(arrivals), np.array(families))
        families = list(families_with_newcomers(videos, spans_of(films), arrival))
        yield videos._replace(families=np.array(families)), spans_of(films)


def families_of(films):
    [(videos, _)] = stages_of(films)
    return videos.families


def kept_scenes(films, split):
    rows = [
        {"source_id": str(number), "scene": name, "start": float(end - seconds), "end": float(end)}
        for number, film in enumerate(films)
        for (name, seconds), end in zip(film, np.cumsum([seconds for _, seconds in film]), strict=True)
    ]
    return split.without_intros(split.without_clashes(pa.Table.from_pylist(rows))).to_pylist()


def random_batches(seed):
    """Originals, copies and compilations, some with an intro."""
    random = np.random.default_rng(seed)
    scenes = [(f"scene {number}", int(random.integers(3, 60))) for number in range(70)]

    def film():
        chosen = random.choice(len(scenes), random.choice([1, 1, 1, 1, 2, 3]), replace=False)
        return [INTRO] * (random.random() < 0.3) + [scenes[number] for number in chosen]

    return [[film() for _ in range(count)] for count in (25, 1, 12, 12)]


@pytest.mark.parametrize("seed", range(20))
def test_no_scene_is_on_two_sides_and_growth_changes_nothing_that_was_there(seed):
    batches = random_batches(seed)
    films = []
    before = set()
    for batch, stage in zip(batches, stages_of(*batches), strict=True):
        films += batch
        split = Split.of(*stage, SHARES, seed)
        scenes = kept_scenes(films, split)
        assert max(Counter(name for name, _ in {(row["scene"], row["split"]) for row in scenes}).values()) == 1
        placed = {(number, side) for number, side in enumerate(split.sides) if not split.is_left_out[number]}
        assert before <= placed
        before = placed


@pytest.mark.parametrize("seed", range(5))
def test_films_that_come_together_are_all_kept(seed):
    [stage] = stages_of([film for batch in random_batches(seed) for film in batch])
    assert not Split.of(*stage, SHARES, seed).is_left_out.any()


def own(number, seconds=20):
    return f"own {number}", seconds


@pytest.mark.parametrize(
    ("films", "family_count"),
    [
        pytest.param([[own(0), own(1)], [own(1), own(2)], [own(2), own(3)]], 1, id="a chain"),
        pytest.param([[INTRO, own(number)] for number in range(3)], 3, id="an intro"),
        pytest.param([[own(number), INTRO] for number in range(3)], 3, id="an outro"),
        pytest.param([[INTRO, own(number)] for number in range(2)], 1, id="the start of only two"),
        pytest.param([[own(-number - 1), INTRO, own(number)] for number in range(8)], 8, id="an ident"),
        pytest.param([[own(-number - 1), INTRO, own(number)] for number in range(4)], 1, id="the middle of a few"),
        pytest.param([[("titles", 90), own(number, 1200)] for number in range(3)], 3, id="a series' titles"),
        pytest.param([[("long", 90), own(number, 100)] for number in range(9)], 1, id="a long opening"),
        pytest.param([[INTRO], *([INTRO, own(number)] for number in range(6))], 7, id="the intro's own file"),
        pytest.param([[INTRO]] * 4 + [[INTRO, own(number)] for number in range(9)], 1, id="a popular clip"),
        pytest.param([[INTRO, own(0)]] * 3 + [[own(1), INTRO, own(2)]], 1, id="copies of one compilation"),
    ],
)
def test_what_ties_films(films, family_count):
    assert len(set(families_of(films))) == family_count


def test_an_intro_that_was_only_partly_found_ties_nothing():
    films = [[INTRO, own(number)] for number in range(4)]
    *_, (videos, spans) = stages_of(films)
    spans.starts[0] = 2
    assert len(set(families_with_newcomers(videos, spans, 0))) == 4


@pytest.mark.parametrize("seed", range(8))
def test_a_copy_that_is_paired_only_with_its_original_loses_the_intro_too(seed):
    """`duplicates` pairs a very common intro with one video alone, and that video's copies with it as wholes."""
    films = [[INTRO, own(number)] for number in range(6)]
    [(videos, _)] = stages_of([*films, films[0]])
    whole = SharedSpans(np.array([[0, 6]]), np.zeros((1, 2)), np.full((1, 2), 24.0))
    spans = SharedSpans(*map(np.concatenate, zip(spans_of(films).take(np.arange(5)), whole, strict=True)))
    scenes = kept_scenes([*films, films[0]], Split.of(videos, spans, SHARES, seed))
    assert len({row["split"] for row in scenes if row["scene"] == "intro"}) == 1


def test_copies_of_a_short_clip_stay_tied_though_some_pairs_found_it_in_fragments():
    [(videos, spans)] = stages_of([[own(0, 4)]] * 4)
    fragments = [spans._replace(starts=spans.starts + start, ends=spans.starts + start + 1.8) for start in (0, 2)]
    spans = SharedSpans(*map(np.concatenate, zip(spans.take([0, 1, 2]), *fragments, strict=True)))
    videos = videos._replace(families=np.array([b"a", b"b", b"c", b"d"]))
    assert len(set(families_with_newcomers(videos, spans, 0))) == 1


def test_copies_join_their_originals_though_a_compilation_of_both_comes_with_them():
    *_, stage = stages_of([[own(0)], [own(1)]], [[own(0), own(1)], [own(0)], [own(1)]])
    split = Split.of(*stage, {"train": 0.5, "val": 0.5}, 0)
    assert split.is_left_out.tolist() == [False, False, True, False, False]
    assert split.sides[3:].tolist() == split.sides[:2].tolist()


def test_later_compilations_that_open_with_an_earlier_clip_make_it_no_intro():
    first = [[own(-1, 5)], *([own(number)] for number in range(8))]
    *_, stage = stages_of(first, [[own(-1, 5), own(number)] for number in range(4)])
    for seed in range(5):
        split = Split.of(*stage, SHARES, seed)
        assert split.is_left_out[9:].tolist() == (split.sides[1:5] != split.sides[0]).tolist()


def test_an_intro_stays_one_when_its_own_files_come_later():
    *_, stage = stages_of([[INTRO, own(number)] for number in range(4)], [[INTRO]] * 3)
    assert not Split.of(*stage, SHARES, 0).is_left_out.any()


def test_two_films_that_are_paired_only_with_a_third_are_not_on_two_sides():
    """The third is left out, and the pair of the last film with the second is not listed, as for an inset."""
    *_, (videos, spans) = stages_of([[own(0)], [own(1)]], [[own(0), own(1)]], [[own(1)]])
    videos.families[2:] = videos.families[0]
    split = Split.of(videos, spans.take((spans.videos != (1, 3)).any(axis=1)), {"train": 0.5, "val": 0.5}, 0)
    assert split.is_left_out.tolist() == [False, False, True, True]


def test_shares_are_met_in_any_order_of_names():
    [stage] = stages_of([[own(number)] for number in range(4000)])
    split = Split.of(*stage, SHARES, 0)
    assert dict(zip(split.names, np.bincount(split.sides) / 4000, strict=True)) == pytest.approx(SHARES, abs=0.02)
    assert (Split.of(*stage, dict(reversed(SHARES.items())), 0).sides == split.sides).all()


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_few_films_fill_the_largest_sides(count):
    [stage] = stages_of([[own(number)] for number in range(count)])
    for seed in range(20):
        split = Split.of(*stage, SHARES, seed)
        assert {split.names[side] for side in split.sides} == set(list(SHARES)[:count])


def clips_of(scenes_by_source):
    """A clip for each scene's number."""
    rows = [
        {"source_id": source, "start": float(at), "end": at + 1.0, "frame_id": f"{scene} {source} {at}", "scene": scene}
        for source, scenes in scenes_by_source.items()
        for at, scene in enumerate(scenes)
    ]
    return pa.Table.from_pylist(rows)


def vectors_of(frame_ids):
    """A negative scene is blank."""
    scenes = np.array([int(frame_id.split()[0]) for frame_id in frame_ids.to_pylist()])
    noise = np.random.default_rng(0).normal(0, 0.01, (len(scenes), 128))
    positions = np.flatnonzero(scenes >= 0)
    yield positions, (np.eye(128)[scenes] + noise)[positions].astype(np.float32)


def counts(clips, column):
    return Counter(clips[column].to_pylist())


def test_a_grown_corpus_keeps_most_of_a_sample():
    before, after = (
        set(sample_of(clips_of({str(n): [0] * 10 for n in range(count)}), 200, {}, 0)["frame_id"].to_pylist())
        for count in (100, 110)
    )
    assert len(before & after) > 170


def test_another_seed_gives_another_sample():
    clips = clips_of({"a": [0] * 100})
    assert sample_of(clips, 10, {}, 0) != sample_of(clips, 10, {}, 1)


@pytest.mark.parametrize(("count", "in_val", "expected"), [(50, 100, 5), (50, 2, 2), (3, 100, 1), (1, 100, 0)])
def test_sides_get_their_shares_of_a_sample_as_far_as_they_can(count, in_val, expected):
    clips = clips_of({"train": [0] * 100, "val": [0] * in_val})
    sample = sample_of(clips.append_column("split", clips["source_id"]), count, {"train": 0.9, "val": 0.1}, 0)
    assert counts(sample, "split") == Counter(train=count - expected, val=expected)


@pytest.mark.parametrize("scenes", [[0] * 2000, list(range(100)) * 20], ids=["one scene", "many scenes"])
def test_one_video_does_not_swamp_a_balanced_sample(scenes):
    clips = clips_of({"long": scenes} | {str(number): [100 + number] * 10 for number in range(20)})
    assert counts(sample_of(clips, 100, {}, 0, vectors_of), "source_id")["long"] <= 10


def test_a_scene_that_most_sources_show_does_not_swamp_a_balanced_sample():
    clips = clips_of({str(number): [max(number - 190, 0)] * 20 for number in range(200)})
    assert counts(sample_of(clips, 50, {}, 0, vectors_of), "scene")[0] <= 10


def test_blank_clips_come_last_in_a_balanced_sample():
    clips = clips_of({"a": [-1] * 10 + [0] * 3, "b": [1] * 3})
    assert counts(sample_of(clips, 7, {}, 0, vectors_of), "scene")[-1] == 1
