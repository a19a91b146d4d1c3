"""`match` and `duplicates` on altered excerpts, screenshots and strangers, in `clips`, `transitions`, `motion-masks`.

Thresholds were chosen on the excerpts of `motion-masks`, which `--tuning` selects. The others are reported.
The parts `frames` and `absent` judge the `same` of `search`, with sets of their own: see `frame_sets`.
"""

import json
import shutil
import subprocess
import time
from collections import defaultdict
from functools import cache
from itertools import combinations
from pathlib import Path

import numpy as np

from benchmarks.alterations import CHANGES, altered_clip, frames_of, on_page, over_blur
from benchmarks.common import FEATURE_SETS, clips, data, parser_of, sized, table
from flobject_scale import open_store
from flobject_scale.errors import BadInputError
from flobject_scale.media import jpeg
from flobject_scale.media.video.timeline import survey

# They show the same footage, or the same camera's.
RELATED = ({"lrs-highway", "cdnet-highway"}, {"lrs-shop", "sbi-CAVIAR1"}, {"bigbuckbunny", "big_buck_bunny_0_30"})
PEERS = Path(__file__).parents[1] / ".venv-peers/bin/python"


def videos(is_tuning=None):
    tuning, others = (
        sorted(data("motion-masks/videos").iterdir()),
        [*clips(), *sorted(data("transitions").glob("*.mp4"))],
    )
    return [*tuning, *others] if is_tuning is None else tuning if is_tuning else others


@cache
def length_of(path):
    with open(path, "rb") as file:
        return survey(file)[0].last_time


def related(first, second):
    names = {Path(first).stem, Path(second).stem}
    return len(names) == 1 or names in RELATED


def corpus(folder, features, name="store", more=()):
    place = folder / f"{name}-{features}"
    if more and not place.exists():
        shutil.copytree(corpus(folder, features).folder.uri, place)
    store = open_store(place, features=features, workers=0, quiet=True)
    store.extract([*videos(), *more])
    store.index()
    return store


def excerpts(folder, options):
    """Each altered excerpt's path, changes, source, start and length. They are kept for the next run."""
    place, random = folder / f"excerpts-{options.tuning}-{options.each}", np.random.default_rng(0)
    if not (place / "truth.json").exists():
        usable, truth = [path for path in videos(options.tuning) if length_of(path) > 2.1], []
        for number in range(options.each * (len(CHANGES) + 3)):
            kind, source = number % (len(CHANGES) + 3), random.choice(usable)
            changes = [CHANGES[kind]] if kind < len(CHANGES) else random.choice(CHANGES, 2, replace=False).tolist()
            length = random.uniform(2, min(10, length_of(source)))
            start, path = random.uniform(0, length_of(source) - length), place / f"{number}.mp4"
            start = altered_clip(list(frames_of(source, start, start + length)), changes, random, path)
            truth.append((str(path), changes, str(source), start, length))
        (place / "truth.json").write_text(json.dumps(truth))
    return json.loads((place / "truth.json").read_text())


def verdict(matches, source, start):
    """Whether the best match places it, whether that is in the right source, and whether any is in a wrong one."""
    own = [each for each in matches if each.source == str(source)]
    is_first = bool(own) and related(matches[0].source, source)
    is_placed = is_first and abs(own[0].start - own[0].query_start - start) <= 0.2
    return is_placed, is_first, is_first and own[0].ambiguous, any(not related(each.source, source) for each in matches)


def summary(name, features, results):
    return name, features, len(results), *np.mean(results, axis=0).tolist()


def placing(folder, options):
    for features in options.features:
        store, results = corpus(folder, features), defaultdict(list)
        for path, changes, source, start, _ in excerpts(folder, options):
            started = time.perf_counter()
            result = (*verdict(store.match(path), source, start), time.perf_counter() - started)
            for name in (changes[0] if len(changes) == 1 else "two together", "all"):
                results[name].append(result)
        yield from (
            summary(name, features, results[name]) for name in (*CHANGES, "two together", "all") if results[name]
        )


def some_frames(paths, count, random):
    for source in random.choice(paths, count):
        yield source, *next(frames_of(source, random.uniform(0, length_of(source))))


def screenshots(folder, options):
    ways = {"plain": lambda *_: lambda picture: picture, "inside a page": on_page, "over a blurred fill": over_blur}
    for features in options.features:
        store, random = corpus(folder, features), np.random.default_rng(1)
        for name, way in ways.items():
            results = []
            for source, moment, picture in some_frames(videos(options.tuning), 4 * options.each, random):
                query, started = jpeg.encode(way(random, *picture.shape[:2])(picture), 85), time.perf_counter()
                results.append((*verdict(store.match(query), source, moment), time.perf_counter() - started))
            yield summary(name, features, results)


def photographs():
    return sorted(
        [*data("siftflow-lmo/images").iterdir(), *data("camvid/test").iterdir(), *data("coco100").rglob("*.jpg")]
    )


def strangers(folder, options):
    """Photographs, and excerpts and frames of the corpus's videos, each with its own source left out."""
    for features in options.features:
        store, random, own = corpus(folder, features), np.random.default_rng(2), excerpts(folder, options)
        frames = [(picture, source) for source, _, picture in some_frames(videos(options.tuning), len(own), random)]
        count = max(sized(2000, 8) * options.each // sized(20, 1) - 2 * len(own), 2)
        for name, queries in {
            "photographs": [(path, "") for path in random.choice(photographs(), count, replace=False)],
            "frames of other videos": frames,
            "altered clips of other videos": [(path, source) for path, _, source, *_ in own],
        }.items():
            found = (
                store.match(query, sources=[v for v in videos() if not related(v, source)]) for query, source in queries
            )
            yield name, features, len(queries), sum(map(bool, found))


def frame_sets(is_tuning):
    """The videos whose frames are searched for, by data set."""
    if is_tuning:
        return {"clips": clips(), "davis-train": sorted(data("davis-train").rglob("*.mp4"))}
    return {name: sorted(data(name).rglob("*.mp4")) for name in ("transitions", "msvd", "motion-masks")}


def frame_videos(is_tuning):
    return [path for paths in frame_sets(is_tuning).values() for path in paths]


def frame_store(folder, features, is_tuning):
    place = folder / f"exact-{'tuning' if is_tuning else 'reported'}-{features}"
    store = open_store(place, features=features, workers=0, quiet=True)
    store.extract(frame_videos(is_tuning))
    store.index()
    return store


def hits_for(store, picture):
    """A blank frame is refused, and counts as not found."""
    try:
        return store.search(picture)
    except BadInputError:
        return []


def frame_verdict(hits, source, time):
    """Whether the first hit is the same at the right time, the same but ambiguous, or surely at a wrong place."""
    same = [hit for hit in hits if hit.same]
    own = [hit for hit in same if hit.source == str(source)]
    is_found = bool(own) and hits[0].same and related(hits[0].source, source)
    is_ambiguous = is_found and own[0].ambiguous
    is_placed = is_found and not is_ambiguous and abs(own[0].time - time) <= 0.2
    is_misplaced = any(not hit.ambiguous and abs(hit.time - time) > 0.2 for hit in own)
    is_wrong = is_misplaced or any(not related(hit.source, source) for hit in same)
    return is_placed or is_ambiguous, is_placed, is_ambiguous, is_wrong


def exact_frames(folder, options):
    """Frames at random times, as JPEGs of quality 90."""
    for features in options.features:
        store = frame_store(folder, features, options.tuning)
        random = np.random.default_rng(3 if options.tuning else 4)
        for name, paths in frame_sets(options.tuning).items():
            frames = some_frames(paths, 5 * options.each, random) if paths else ()
            results = [frame_verdict(hits_for(store, jpeg.encode(picture, 90)), *truth) for *truth, picture in frames]
            if results:
                yield summary(name, features, results)


def absent_pictures(folder, options):
    """Photographs, and frames of the videos that the other store has."""
    random = np.random.default_rng(5 if options.tuning else 6)
    stored = frame_videos(options.tuning)
    unrelated = [path for path in frame_videos(not options.tuning) if not any(related(path, own) for own in stored)]
    frames = some_frames(unrelated, 5 * options.each, random)
    queries = {
        "photographs": list(random.choice(photographs(), 5 * options.each, replace=False)),
        "frames of other videos": [jpeg.encode(picture, 90) for *_, picture in frames],
    }
    for features in options.features:
        store = frame_store(folder, features, options.tuning)
        for name, pictures in queries.items():
            yield (
                name,
                features,
                len(pictures),
                sum(any(hit.same for hit in hits_for(store, query)) for query in pictures),
            )


def true_pairs(truth):
    """The pairs that share a second and a half or more, and those that may or may not count."""
    sure = {
        frozenset(map(str, pair))
        for name in ("cat", "dog")
        for pair in combinations(data("copies").glob(f"{name}.*"), 2)
    }
    spans = [
        *((path, source, start, length) for path, _, source, start, length in truth),
        *((str(v), str(v), 0, 1e6) for v in videos()),
    ]
    unsure = set()
    for (a, source, start, length), (b, other, its_start, its_length) in combinations(spans, 2):
        shared = min(start + length, its_start + its_length) - max(start, its_start)
        if source == other and shared >= 1.5:
            sure.add(frozenset((a, b)))
        elif related(source, other) and (source != other or shared > -0.5):
            unsure.add(frozenset((a, b)))
    return sure, unsure


def duplicates(folder, options):
    truth = excerpts(folder, options)[: sized(13 * 6, 2)]
    more = [*sorted(data("copies").iterdir())[: sized(None, 0)], *(path for path, *_ in truth)]
    found, (sure, unsure) = {}, true_pairs(truth)
    for features in options.features:
        pairs = corpus(folder, features, f"duplicates-{options.tuning}-{options.each}", more).duplicates()
        found[features] = {frozenset((each.a, each.b)) for each in pairs}
    peer = [PEERS, Path(__file__).with_name("_perception.py"), *videos(), *more]
    distances = json.loads(subprocess.run(peer, check=True, capture_output=True).stdout)
    by_limit = ({frozenset(pair) for *pair, distance in distances if distance <= n / 100} for n in range(40))
    found["perception, at its best F1"] = max(
        by_limit, key=lambda each: len(each & sure) / (len(each - unsure) + len(sure))
    )
    for name, pairs in found.items():
        right = len(pairs & sure)
        yield name, len(sure), right / max(len(pairs - unsure), 1), right / len(sure), len(sure) - right


def main():
    placed = [
        "features",
        "queries",
        "placed within 0.2 s",
        "right source",
        "ambiguous",
        "with a wrong match",
        "seconds",
    ]
    parts = {
        "clips": (["change", *placed], placing),
        "screenshots": (["screenshot", *placed], screenshots),
        "strangers": (["strangers", "features", "queries", "with a match"], strangers),
        "frames": (
            ["set", "features", "queries", "same", "within 0.2 s", "ambiguous", "confidently wrong"],
            exact_frames,
        ),
        "absent": (["strangers", "features", "queries", "called the same"], absent_pictures),
        "duplicates": (["method", "pairs", "precision", "recall", "missed"], duplicates),
    }
    parser = parser_of(__doc__, parts)
    parser.add_argument("--features", nargs="+", choices=FEATURE_SETS, default=sized(FEATURE_SETS, ["classic"]))
    parser.add_argument("--each", type=int, default=sized(20, 1), help="excerpts for each change")
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--keep", type=Path, default=Path("copies-results"), help="a folder for stores and excerpts")
    options = parser.parse_args()
    for header, measure in map(parts.get, options.parts):
        table(header, measure(options.keep.resolve(), options))


if __name__ == "__main__":
    main()
