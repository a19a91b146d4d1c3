"""`export clips --split` and `--sample` on real videos with copies, judged by how the copies were made.

The first split comes from the command. Other seeds choose their clips in the same way, and write nothing.
"""

import json
import resource
import shutil
import subprocess
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.alterations import CHANGES, altered_clip, frames_of
from benchmarks.common import FEATURE_SETS, FLOBJECT, data, parser_of, sized, table
from benchmarks.copies import length_of, photographs
from flobject_scale import open_store
from flobject_scale.api.clips import funnel_of, request_for
from flobject_scale.copies.duplicates.families import Videos, families_with_newcomers
from flobject_scale.copies.duplicates.graphs import components
from flobject_scale.copies.duplicates.intros import SharedSpans
from flobject_scale.export.sampling import sample_of
from flobject_scale.export.splitting import Split
from flobject_scale.media import jpeg
from flobject_scale.vision.picture import resized, scaled
from tests.support.films import write_video

SPLIT = "train=0.8,val=0.2"
SHARES = {"train": 0.8, "val": 0.2}
WINDOW = 1
RATE = 25
WIDTH, HEIGHT = 384, 216
LEAK_SECONDS = 0.1  # of footage that two clips must both show
STAGES = ("first", "later")


class Part(NamedTuple):
    """A span of an original, as some file shows it."""

    original: str
    start: float
    seconds: float  # in the original
    speed: float = 1


def originals():
    davis = [*data("davis-train/videos").iterdir(), *data("motion-masks/videos").glob("davis-*")]
    stand_ins = sized([], [*data("clips/people").iterdir(), data("clips/other/realshort.mp4")])
    return [str(path) for path in sorted([*data("msvd/videos").iterdir(), *davis, *stand_ins])]


@lru_cache(4)
def boxed_frames(path):
    """A video's times and frames, each frame between bars at one size."""
    times, pictures = [], []
    for moment, picture in frames_of(path, 0, 30):
        picture = scaled(picture, min(HEIGHT / picture.shape[0], WIDTH / picture.shape[1]))[:HEIGHT, :WIDTH]
        whole = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
        top, left = (HEIGHT - picture.shape[0]) // 2, (WIDTH - picture.shape[1]) // 2
        whole[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
        times.append(moment)
        pictures.append(whole)
    return np.array(times), pictures


def pictures_of(part):
    times, pictures = boxed_frames(part.original)
    wanted = part.start + np.arange(round(part.seconds / part.speed * RATE)) * part.speed / RATE
    return [pictures[max(at, 0)] for at in np.searchsorted(times, wanted + 0.001) - 1]


class Corpus:
    """Writes files, and keeps the truth: each file's kind, and the parts that it shows with their starts in it."""

    def __init__(self, folder, seed):
        self.folder = folder
        self.random = np.random.default_rng(seed)
        self.truth = {}

    def _path(self, stage, kind, suffix=".mp4"):
        (self.folder / stage).mkdir(parents=True, exist_ok=True)
        return self.folder / stage / f"{len(self.truth):03}-{kind}{suffix}"

    def keep(self, stage, original):
        path = shutil.copyfile(original, self._path(stage, "original", Path(original).suffix))
        self.truth[path.name] = [(0, Part(original, 0, length_of(original)))]

    def edit(self, stage, kind, parts, changes=(), inset=None):
        pieces = list(map(pictures_of, parts))
        starts = np.cumsum([0, *map(len, pieces)]) / RATE
        pictures = [picture for piece in pieces for picture in piece]
        shown = list(zip(starts.tolist(), parts, strict=False))
        if inset:
            pictures = [picture.copy() for picture in pictures]
            for picture, small in zip(pictures, pictures_of(inset), strict=False):
                picture[8 : 8 + HEIGHT // 2, 8 : 8 + WIDTH // 2] = resized(small, WIDTH // 2, HEIGHT // 2)
            shown.append((0, inset._replace(seconds=min(inset.seconds, starts[-1]))))
        path = self._path(stage, kind)
        altered_clip([(number / RATE, picture) for number, picture in enumerate(pictures)], changes, self.random, path)
        self.truth[path.name] = shown

    def whole(self, original):
        return Part(original, 0, min(length_of(original), 30))

    def excerpt(self, original, most=6):
        length = self.whole(original).seconds
        seconds = min(self.random.uniform(2, most), length)
        return Part(original, self.random.uniform(0, length - seconds), seconds)

    def changes(self, count):
        return self.random.choice(CHANGES, count, replace=False).tolist()

    def copy_some(self, stage, sources, count):
        """Write `count` files of each kind of copy, and fewer of the rarer kinds."""

        def pick(size=None):
            return self.random.choice(sources, size, replace=False).tolist() if size else pick(1)[0]

        for number in range(count):
            self.edit(stage, "whole", [self.whole(pick())], self.changes(1 + number % 2))
            self.edit(stage, "excerpt", [self.excerpt(pick())], self.changes(1 + number % 2))
        for _ in range(-(-count // 3)):
            speed = float(self.random.choice([0.5, 0.8, 1.25, 1.5]))
            self.edit(stage, "retimed", [self.excerpt(pick(), 8)._replace(speed=speed)])
            self.edit(stage, "compilation", [self.excerpt(each, 4) for each in pick(sized(3, 2))], self.changes(1))


def made_corpus(folder, seed):
    """Return the truth about the files in `first` and `later`, and the intro's original. All are kept."""
    if not (folder / "truth.json").exists():
        corpus = Corpus(folder, seed)
        intro, *pool = corpus.random.permutation([each for each in originals() if length_of(each) > 2.5]).tolist()
        episodes, pool = pool[: sized(9, 1)], pool[sized(9, 1) :]
        later, first = pool[: sized(7, 1)], pool[sized(7, 1) : sized(None, 3)]
        for stage, sources in zip(STAGES, (first, later), strict=True):
            for original in sources:
                corpus.keep(stage, original)
        for number, original in enumerate(episodes):
            corpus.edit(STAGES[number >= 6], "episode", [Part(intro, 0, 2.4), corpus.whole(original)])
        corpus.copy_some("first", first, sized(9, 1))
        popular = corpus.excerpt(first[0])
        for _ in range(sized(4, 0)):
            corpus.edit("first", "popular", [popular], corpus.changes(1))
        for shown, around in sized([first[1:3], first[3:5]], []):
            corpus.edit("first", "inset", [corpus.excerpt(around)], inset=corpus.excerpt(shown))
        for number, photograph in enumerate(corpus.random.choice(photographs(), sized(3, 1), replace=False)):
            held = write_video(
                folder / f"held{number}.mp4", [resized(jpeg.decode(photograph.read_bytes()), 384, 256)] * 100
            )
            corpus.keep("first", str(held))
            corpus.edit(STAGES[number % 2], "still", [corpus.excerpt(str(held))], corpus.changes(1))
        corpus.copy_some("later", first + later, sized(6, 1))
        (folder / "truth.json").write_text(json.dumps([corpus.truth, intro]))
    truth, intro = json.loads((folder / "truth.json").read_text())
    return {name: [(at, Part(*part)) for at, part in parts] for name, parts in truth.items()}, intro


def run(*arguments):
    subprocess.run([FLOBJECT, *map(str, arguments), "--workers=0"], check=True, capture_output=True)


def chosen(store, **options):
    rows = funnel_of(store, *request_for(None, {"window": WINDOW} | options)).clips
    return rows.select([name for name in ("source", "start", "end", "split") if name in rows.column_names]).to_pylist()


def stores_of(folder, features):
    """Yield a store of the first files, and then one that has grown from it. The command has split each."""
    earlier = None
    for stage in STAGES:
        place, out = folder / f"{stage}-{features}", folder / f"{stage}-{features}-set"
        if earlier and not place.exists():
            shutil.copytree(earlier, place)
        run("extract", folder / stage, "--store", place, "--features", features)
        shape = ["--window", WINDOW, "--size", 32, "--fps", 2]
        run("export", "clips", "--store", place, "--out", out, "--split", SPLIT, *shape)
        store = open_store(place, workers=0, quiet=True)
        written = pq.read_table(out / "manifest.parquet").to_pylist()
        assert {key_of(row): row["split"] for row in written} == our_sides(store, 0)
        yield store
        earlier = place


def sharing_clips(clips, truth):
    """Return each pair of clips that truly show the same footage, by their `key_of`, and whether one is an inset."""
    spans = defaultdict(list)
    for clip in clips:
        for at, part in truth[Path(clip["source"]).name]:
            start, end = ((clip[bound] - at) * part.speed for bound in ("start", "end"))
            spans[part.original].append((key_of(clip), part.start + max(start, 0), part.start + min(end, part.seconds)))
    return [
        (a, b, any("inset" in name and truth[name][-1][1].original == original for name, _ in (a, b)))
        for original, each in spans.items()
        for (a, a_start, a_end), (b, b_start, b_end) in combinations(each, 2)
        if min(a_end, b_end) - max(a_start, b_start) > LEAK_SECONDS
    ]


def key_of(clip):
    return Path(clip["source"]).name, clip["start"]


def random_sides(clips, seed, *, by_source):
    random = np.random.default_rng(seed)
    drawn = defaultdict(lambda: "val" if random.random() < SHARES["val"] else "train")
    return {key: drawn[key[0] if by_source else key] for key in map(key_of, clips)}


def our_sides(store, seed):
    return {key_of(clip): clip["split"] for clip in chosen(store, split=SPLIT, seed=seed)}


def needless_ties(store, truth, intro):
    """Count the files whose family has one that no chain of common originals leads to, the intro's aside."""
    files = sorted(truth)
    originals = [{part.original for _, part in truth[name]} - {intro} for name in files]
    edges = [(a, b) for a, b in combinations(range(len(files)), 2) if originals[a] & originals[b]]
    group_of = dict(zip(files, components(len(files), np.array(edges)), strict=True))
    groups = defaultdict(list)
    for source in store.reader.catalogue().sources.rows():
        groups[source.family_key].append(group_of[Path(source.source).name])
    return sum(len(each) for each in groups.values() if len(set(each)) > 1)


def leak_figures(splits, pairs, clip_count):
    """Return the figures of some splits, and the pairs of files that leaked in any."""
    leaky_shares, leaky_files, plain_leaks = [], set(), 0
    for sides in splits:
        leaks = {(a, b): is_inset for a, b, is_inset in pairs if a in sides and b in sides and sides[a] != sides[b]}
        plain_leaks += not all(leaks.values())
        in_val = {clip for clip, side in sides.items() if side == "val"}
        leaky_shares.append(len(in_val & {clip for pair in leaks for clip in pair}) / max(len(in_val), 1))
        leaky_files |= {tuple(sorted((a[0], b[0]))) for a, b in leaks}
    val_shares = [list(sides.values()).count("val") / len(sides) for sides in splits]
    low, middle, high = np.percentile(val_shares, [5, 50, 95])
    left_out = 1 - np.mean(list(map(len, splits))) / clip_count
    figures = np.count_nonzero(leaky_shares), plain_leaks, np.mean(leaky_shares), left_out
    return (*figures, f"{middle:.2f} ({low:.2f} to {high:.2f})"), leaky_files


def leaks(folder, options):
    seeds = range(options.seeds)
    for number in options.corpora:
        truth, intro = made_corpus(folder / f"corpus-{number}", number)
        for features in options.features:
            before = None
            for store in stores_of(folder / f"corpus-{number}", features):
                clips = chosen(store)
                pairs = sharing_clips(clips, truth)
                ours = [our_sides(store, seed) for seed in seeds]
                by_file = [{name: side for (name, _), side in sides.items()} for sides in ours]
                changes = Counter(
                    name in new
                    for old, new in zip(before or [], by_file, strict=False)
                    for name, _ in old.items() - new.items()
                )
                growth = (changes[True], changes[False]) if before else ("", "")
                names = number, len({clip["source"] for clip in clips})
                figures, leaky_files = leak_figures(ours, pairs, len(clips))
                yield (
                    *names,
                    f"`--split`, {features}",
                    *figures,
                    *growth,
                    needless_ties(store, truth, intro),
                    sorted(leaky_files) or "",
                )
                before = by_file
            if features == options.features[-1]:
                for name, by_source in {"by source": True, "by clip": False}.items():
                    splits = [random_sides(clips, seed, by_source=by_source) for seed in seeds]
                    yield *names, name, *leak_figures(splits, pairs, len(clips))[0], *[""] * 4


def samples(folder, options):
    """A corpus of `msvd`, with one long view of a fixed camera and one film of many scenes."""
    long_view = data(sized("clips/people/intel-one-by-one-person.mp4", "clips/people/lrs-shop.avi"))
    corpus = Corpus(folder / "samples", 0)
    film = corpus.folder / "first/000-film.mp4"
    if not film.exists():
        corpus.edit("first", "film", [corpus.whole(each) for each in originals() if "davis" in each])
    for features in options.features:
        store = open_store(corpus.folder / features, features=features, workers=0, quiet=True)
        store.extract([data("msvd/videos"), long_view, film])
        for count in sized([25, 100], [3]):
            for balance in (False, True):
                draws = (chosen(store, sample=count, balance=balance, seed=seed) for seed in range(options.seeds // 5))
                counts = [Counter(clip["source"] for clip in clips) for clips in draws]
                shares = [[each[str(long_view)], each[str(film)], max(each.values())] for each in counts]
                figures = *(np.mean(shares, axis=0) / count), np.mean(list(map(len, counts)))
                yield features, count, "`--balance`" if balance else "at random", *figures


def made_up_vectors(frame_ids):
    """Vectors of the learned features' length, around 1,000 scenes. Making them costs little."""
    scenes = np.random.default_rng(0).standard_normal((1000, 768), np.float32)
    for start in range(0, len(frame_ids), 1000):
        positions = np.arange(start, min(start + 1000, len(frame_ids)))
        yield positions, scenes[: len(positions)]


def cost_at(clip_count):
    """Return CPU seconds and the growth of the peak memory, in a process of its own.

    A video has 10 clips. A fifth of the videos have a copy, and a fifth are in series of 20 that share an intro.
    """
    count = clip_count // 10
    ids = pa.array(f"{number:032x}" for number in range(count))
    videos = Videos(ids, np.full(count, 40.0), np.zeros(count, np.int64), np.array(ids.to_pylist(), "S"))
    copies = np.arange(2 * count // 5).reshape(-1, 2)
    series = np.arange(count - count // 5, count).reshape(-1, 20)[:, list(combinations(range(20), 2))].reshape(-1, 2)
    ends = np.concatenate([np.full(copies.shape, 40.0), np.full(series.shape, 4.0)])
    spans = SharedSpans(np.concatenate([copies, series]), np.zeros_like(ends), ends)
    starts = np.arange(clip_count) % 10 * 4.0
    frame_ids = pa.array(f"{number:046x}" for number in range(clip_count))
    clips = pa.table([ids.take(np.arange(clip_count) // 10), starts, starts + 4], ["source_id", "start", "end"])
    clips = clips.append_column("frame_id", frame_ids)

    def split_clips():
        split = Split.of(videos._replace(families=families_with_newcomers(videos, spans, 0)), spans, SHARES, 0)
        return split.without_intros(split.without_clashes(clips))

    peak_before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = []
    for step in (split_clips, *(partial(sample_of, clips, count, {}, 0, each) for each in (None, made_up_vectors))):
        started = time.process_time()
        step()
        seconds.append(time.process_time() - started)
    return clip_count, len(ends), *seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_before) // 1024


def scale(_folder, _options):
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as processes:
        yield from processes.map(cost_at, sized([100_000, 1_000_000], [1000]))


def main():
    about_leaks = ["seeds with a leak", "but for insets", "val's clips leaked", "clips left out", "val's share"]
    about_leaks += ["sources moved", "or newly left out", "needlessly tied", "files that leaked"]
    parts = {
        "leaks": (["corpus", "files", "split", *about_leaks], leaks),
        "samples": (["features", "clips", "sample", "long view", "film", "largest source", "sources"], samples),
        "scale": (["clips", "pairs", "split, s", "sample, s", "balanced, s", "more memory, MB"], scale),
    }
    parser = parser_of(__doc__, parts)
    parser.add_argument("--features", nargs="+", choices=FEATURE_SETS, default=sized(FEATURE_SETS, ["classic"]))
    parser.add_argument("--corpora", nargs="+", type=int, default=[3], help="the seeds that make them")
    parser.add_argument("--seeds", type=int, default=sized(50, 5))
    parser.add_argument("--keep", type=Path, default=Path("splits-results"), help="a folder for corpora and stores")
    options = parser.parse_args()
    for header, measure in map(parts.get, options.parts):
        table(header, measure(options.keep.resolve(), options))


if __name__ == "__main__":
    main()
