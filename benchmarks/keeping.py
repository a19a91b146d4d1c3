"""Whether following `keep` loses anything, on seeded edits, bursts and degraded copies of real footage.

Thresholds were chosen on `clips`, `davis-train` and `ecssd`, which `--tuning` selects. `msvd`, `motion-masks` and
`coco100` are reported. The trivial rule beside ours keeps the larger file of every pair that is called whole.
"""

import argparse
import json
import os
from collections import Counter, defaultdict
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from benchmarks.common import clips, data, sized, table
from benchmarks.copies import length_of
from benchmarks.degradations import LOSSY, PLAIN, Case, make_case
from flobject_scale import open_store


def footage(is_tuning):
    """The videos and the photographs that cases start from."""
    if is_tuning:
        videos = [*clips(), *sorted(data("davis-train/videos").iterdir())]
        photographs = data("ecssd/images")
    else:
        videos = [*sorted(data("msvd").glob("videos/*")), *sorted(data("motion-masks/videos").iterdir())]
        photographs = data("coco100")
    return [path for path in videos if length_of(path) > 1.5], sorted(photographs.rglob("*.jpg"))


def batches(folder, options):
    """Yield the cases of each store. No two in one store have the same footage. They are kept for the next run."""
    random = np.random.default_rng(options.seed)
    videos, photographs = footage(options.tuning)
    kinds = [*islice(cycle(LOSSY), options.lossy), *islice(cycle(PLAIN), options.plain)]
    random.shuffle(kinds)
    size = len(videos) - 1
    for number, first in enumerate(range(0, len(kinds), size)):
        place = folder / f"cases-{number}"
        random = np.random.default_rng([options.seed, number])
        if not (place / "truth.json").exists():
            other, *sources = random.permutation(videos)
            starts = zip(kinds[first : first + size], sources, cycle(random.permutation(photographs)), strict=False)
            cases = [
                make_case(kind, place / "files" / str(case), source, other, photograph, random)
                for case, (kind, source, photograph) in enumerate(starts)
            ]
            (place / "truth.json").write_text(json.dumps(cases))
        yield place, [Case(*case) for case in json.loads((place / "truth.json").read_text())]


def outcome(case, keeps):
    if not keeps:
        return "no keep"
    return "right keep" if keeps <= set(case.safe) else "wrong keep"


def judged(folder, options):
    """Each kind's count of each outcome, for our `keep` and for the larger file."""
    counts = defaultdict(Counter)
    for place, cases in batches(folder, options):
        store = open_store(place / options.store, features=options.features, workers=0, quiet=True)
        store.extract(place / "files")
        pairs = store.duplicates()
        for case in cases:
            own = [pair for pair in pairs if {pair.a, pair.b} <= set(case.files)]
            ours = outcome(case, {pair.keep for pair in own if pair.keep})
            larger = {max(pair.a, pair.b, key=os.path.getsize) for pair in own if pair.kind == "whole"}
            counts[case.kind].update(["cases", ours, f"larger: {outcome(case, larger)}"])
            if ours == "wrong keep" or (ours == "no keep" and case.kind in PLAIN):
                print(ours, case.kind, case.files, [vars(pair) for pair in own], flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lossy", type=int, default=sized(200, 2), help="cases in which a wrong keep loses something")
    parser.add_argument("--plain", type=int, default=sized(100, 1), help="plain re-encodes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--features", default=sized("learned", "classic"))
    parser.add_argument("--keep", type=Path, default=Path("keeping-results"), help="a folder for the cases and stores")
    parser.add_argument("--store", default="store", help="the stores' name there; another compares the cases afresh")
    options = parser.parse_args()
    name = f"{'tuning' if options.tuning else 'test'}-{options.seed}-{options.lossy}-{options.plain}"
    counts = judged(options.keep.resolve() / name, options)
    counts["all lossy"] = sum((counts[kind] for kind in LOSSY), Counter())
    counts["all plain"] = sum((counts[kind] for kind in PLAIN), Counter())
    columns = ["cases", "right keep", "no keep", "wrong keep", "larger: wrong keep"]
    kinds = [*LOSSY, "all lossy", *PLAIN, "all plain"]
    table(["kind", *columns], ([kind, *(counts[kind][column] for column in columns)] for kind in kinds))


if __name__ == "__main__":
    main()
