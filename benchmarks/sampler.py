"""The sampler on real frames: its speed beside tomotopy's LDA, what partitions cost, and how it scales."""

import time
import tracemalloc
from contextlib import contextmanager
from unittest import mock

import numpy as np
import tomotopy

from benchmarks.common import WORKERS, cpu_seconds, data, parser_of, scratch, sized, table
from flobject_scale import Priors, fit_flda, open_store
from flobject_scale.objects.training import plan
from flobject_scale.progress import Progress
from flobject_scale.store import tables
from flobject_scale.store.entries import COUNTS, Receipt, frame_id
from flobject_scale.store.shards import put_frames, with_features
from flobject_scale.upkeep.opening import working
from tests.support.stores import rows
from tests.support.vectors import film_rows

SWEEPS, HELD_OUT, SEEDS = sized((100, 30, 12), (2, 2, 1))
SWEEP_SECONDS = []


def moving_pairs(store):
    """Each pair's words and independent motion."""
    words = (row for row in rows(store, "features") if "words" in row)
    for frame, features in zip(rows(store), words, strict=True):
        if frame["moving"]:
            yield np.array(features["words"]), np.float32(frame["motion"]).reshape(-1, 2)


def speeds(words, flow, priors):
    lda = tomotopy.LDAModel(k=priors.topics, alpha=1, eta=priors.beta, seed=0)
    for image in words:
        lda.add_doc(list(map(str, image.ravel())))
    lda.optim_interval = 0
    lda.train(0, workers=1)
    millions = sum(image.size for image in words) * SWEEPS / 1e6
    fit_flda(words[:1], flow[:1], priors, sweeps=1)
    ours = millions / cpu_seconds(lambda: fit_flda(words, flow, priors, sweeps=SWEEPS))
    theirs = millions / cpu_seconds(lambda: lda.train(SWEEPS, workers=1))
    return priors.topics, ours, theirs, ours / theirs


def perplexities(words, flow):
    """Each pair is dealt into two documents, so that there are enough for 64 partitions of eight."""
    order = np.random.default_rng(0).permutation(len(words))
    held_out, training = [words[i] for i in order[:HELD_OUT]], order[HELD_OUT:]
    halves = [(words[i][start::2], flow[i][start::2]) for i in training for start in (0, 1)]
    for partitions in (1, 64):
        models = [
            fit_flda(*zip(*halves, strict=True), held_out=held_out, partitions=partitions, seed=seed)
            for seed in range(SEEDS)
        ]
        final = [model.perplexity[-1] for model in models]
        yield partitions, np.mean(final), np.std(final)


def copied_pairs(folder, tokens):
    """A store with at least that many tokens to train on: one clip's rows, copied under other names."""
    store = open_store(folder, features="classic", workers=0, quiet=True)
    store.extract(data("clips/people/mmaction-basketball.mp4"))
    with working(store.folder, {}, store.progress, workers=0) as work, work.writer.transaction():
        [shard], copies = work.catalogue.shards.rows(), np.arange(20 * work.catalogue.total("frames")) // 20
        frames = tables.read(work.folder, shard.file).take(copies)
        features = {key: tables.read(work.folder, file).take(copies) for key, file in shard.features.items()}
        each = 20 * sum(words.size for words, _ in moving_pairs(store))
        for number in range(-(-tokens // each)):
            counts = {name: 20 * getattr(shard, name) for name in COUNTS}
            source, *others = film_rows(number, [Receipt(piece=0, outcome="done", serial=work.serial, **counts)])
            renamed = frames.set_column(0, "frame_id", [[frame_id(source.source_id, n) for n in range(len(frames))]])
            copy = with_features(work.outbox, put_frames(work.outbox, renamed), features)
            work.commit(put=[source, *others, copy.numbered(work.serial, work.serial + 1)], serial=work.serial + 1)
    return folder


class Stopwatch(Progress):
    """Times the sweeps alone, without Ray's start-up or the loading of the pairs."""

    @contextmanager
    def task(self, name, total, unit):
        marks = []
        yield lambda _: marks.append(time.perf_counter())
        SWEEP_SECONDS.append((marks[-1] - marks[0]) / (len(marks) - 1))


def scaling(uri):
    for workers in (1, 2):
        store = open_store(uri, workers=workers, settings={"train.sweeps": sized(21, 3), "train.tolerance": 0})
        store.progress = Stopwatch(quiet=True)
        store.train(f"workers{workers}")
        yield (
            workers,
            store.status().models[f"workers{workers}"]["tokens"],
            SWEEP_SECONDS[-1],
            SWEEP_SECONDS[0] / SWEEP_SECONDS[-1],
        )


def memory(uri):
    """The growth of the peak of all Python and numpy allocations, from a small training to a large one."""
    peaks, tokens = [], []
    for pairs in sized((100, 2500, 0), (10, 20, 0)):  # the first loads the libraries
        store = open_store(uri, workers=0, quiet=True, settings={"train.sweeps": 2, "train.max_pairs": pairs})
        tracemalloc.start()
        store.train(f"pairs{pairs}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        tokens.append(store.status().models[f"pairs{pairs}"]["tokens"])
    yield tokens[2], (peaks[2] - peaks[1]) / (tokens[2] - tokens[1]), peaks[2] / tokens[2]


def kernel(folder):
    store = open_store(folder, features="classic", workers=WORKERS)
    store.extract([data("clips"), data("motion-masks/videos")])
    words, flow = zip(*moving_pairs(store), strict=True)
    models = [Priors.anchored(1, 1), Priors.anchored(6, 2), Priors.anchored(14, 6), Priors.anchored(48, 16)]
    header = ["topics", "FLDA, million tokens a CPU second", "tomotopy's LDA", "ratio"]
    table(header, (speeds(words, flow, priors) for priors in models))
    table(["partitions", f"held-out perplexity, mean of {SEEDS} seeds", "sd"], perplexities(words, flow))


@mock.patch.object(plan, "_LEAST_CHAIN_PAIRS", 10**6)  # it is the chain that is measured
def large(folder):
    uri = copied_pairs(folder, sized(10_200_000, 100_000))
    table(["workers", "tokens", "seconds a sweep", "speed-up"], scaling(uri))
    table(["tokens", "bytes a further token", "bytes a token, in all"], memory(uri))


if __name__ == "__main__":
    parts = {"kernel": kernel, "scaling": large}
    for part in parser_of(__doc__, parts).parse_args().parts:
        with scratch() as place:
            parts[part](place)
