"""The `near` part of `benchmarks.words`: searches for an absent animal, vehicle or sport beside a present one."""

import tomllib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common import data, sized, table
from benchmarks.photographs import SETS
from flobject_scale.encoders.lexicon import word_lists
from flobject_scale.encoders.prompts import prompt_for
from flobject_scale.encoders.text import text_tower
from tests.support.stores import rows

TUNED_ON = {
    "motion-masks": "motion-masks/videos",
    "clips": "clips",
    "voc100": "annotations/voc100/JPEGImages",
    "ecssd": sized("ecssd/images", "ecssd/images/000*"),
}
HELD_OUT = {"msvd": "msvd/videos", "davis-train": "davis-train/videos", "coco100": "coco100/images"}
PROMINENT = 0.02  # of a photograph, that an object's box covers
# Release 0.1.0 took a frame whose logit was so far above its mean for the lexicon, which lacked these things.
EARLIER_MARGIN = 8.3
LATER_THINGS = {"goose", "heron", "sparrow", "cheetah"}


class Outcome(NamedTuple):
    """Whether a query has a hit. For a present thing, it must be a right one."""

    is_present: bool
    earlier: bool
    now: bool


def queries_of(name):
    """Return each query with the starts of the names of the files that show it. An absent thing has none."""
    lists = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())[name]
    absent = {" ".join(text.split()): () for text in lists["absent"].split(",")}
    if name in SETS:
        photographs = SETS[name]()[0]
        labels = {label for own in photographs for label, box in own.objects if box[2] * box[3] >= PROMINENT * own.area}
        present = {
            label: tuple(own.path.name for own in photographs if label in dict(own.objects)) for label in sorted(labels)
        }
    else:
        present = {text: tuple(starts.split()) for text, starts in lists["present"].items()}
    return dict([*list(absent.items())[: sized(None, 2)], *list(present.items())[: sized(None, 2)]])


def earlier_search(store):
    """Return a function from a text to the sources of its hits by the rule of release 0.1.0, on the same vectors."""
    lexicon = store.searching(lambda searcher: searcher.opened("text")[0].lexicon)
    words = {*word_lists().things, *word_lists().scenes} - LATER_THINGS
    centre = lexicon.vectors[np.isin(lexicon.words, list(words))].mean(axis=0)
    frames = {row["frame_id"]: row for row in rows(store)}
    encoded = [row for row in rows(store, "features") if row.get("text")]
    vectors = np.array([row["text"] for row in encoded])

    def search(text):
        margins = vectors @ (text_tower(store.settings()).vector(prompt_for(text)) - centre) * lexicon.scale
        fitting = [frames[encoded[n]["frame_id"]] for n in np.argsort(-margins) if margins[n] >= EARLIER_MARGIN]
        shots = dict.fromkeys((frame["source"], frame["shot_start"]) for frame in fitting)
        return [source for source, _ in shots][:10]

    return search


def outcomes_in(store, name):
    earlier = earlier_search(store)

    def has_hit(sources, starts):
        return any(not starts or Path(source).name.startswith(starts) for source in sources)

    return {
        text: Outcome(
            bool(starts),
            has_hit(earlier(text), starts),
            has_hit([hit.source for hit in store.search(text=text)], starts),
        )
        for text, starts in queries_of(name).items()
    }


def row_of(title, outcomes):
    absent = [outcome for outcome in outcomes if not outcome.is_present]
    present = [outcome for outcome in outcomes if outcome.is_present]

    def counts(some):
        return len(some), sum(outcome.earlier for outcome in some), sum(outcome.now for outcome in some)

    return title, *counts(absent), sum(outcome.earlier and outcome.now for outcome in absent), *counts(present)


def near_misses(store_of, folder):
    for title, sets in (("tuned on", TUNED_ON), ("held out", HELD_OUT)):
        found = {name: outcomes_in(store_of(folder / name, data(place)), name) for name, place in sets.items()}
        lines = [row_of(name, outcomes.values()) for name, outcomes in found.items()]
        lines.append(row_of("all", [outcome for outcomes in found.values() for outcome in outcomes.values()]))
        table([title, "absent", "with hits in 0.1.0", "now", "in both", "present", "found in 0.1.0", "now"], lines)
        for name, outcomes in found.items():
            wrong = [
                f"{text} ({'missed' if own.is_present else 'hit'})"
                for text, own in outcomes.items()
                if own.is_present != own.now
            ]
            print(f"\nwrong in {name}: {', '.join(wrong)}")
