"""Training on a million pairs with 1,000 simulated workers: where its time goes.

It uses classic features, as learned ones would hide the sampler behind the transformer. So it has its own calibration.
"""

from collections import Counter
from contextlib import nullcontext
from functools import partial
from unittest import mock

from benchmarks.common import sized, table
from benchmarks.simulation import extraction, training
from benchmarks.simulation.calibration import Calibration, TaskTimes, recording
from benchmarks.simulation.nodes import CALM, Conditions
from benchmarks.simulation.running import current_simulation, opened, simulate
from benchmarks.simulation.stand_ins import STAND_INS, name_of
from benchmarks.simulation.workers import simulated_workers
from flobject_scale import pipeline
from flobject_scale.encoders.builtin import Words
from flobject_scale.ingest.extract import ExtractRequest
from flobject_scale.objects.training import plan
from flobject_scale.objects.training.driver import train_model
from flobject_scale.store.entries import COUNTS, Receipt
from flobject_scale.store.folder import Blob
from tests.support.vectors import film_rows

REAL_STORE = "s3://bench/classic"
STORE = "s3://bench/pairs"
CLASSIC = {"features.set": "classic"}
PAIRS = sized(1_000_000, 20_000)
WORKERS = sized(1000, 32)
_FRAMES_A_SHARD = 2000
_FRAMES_A_PAIR = 10  # in the store, for each pair of the sample
_SCAN = training.Scanning.name
_LOADING = training.LoadingPartitions.name
_CHAIN = training.Sweeping.name
_FOLDING = training.Folding.name


def _calibration(bench):
    """Time the tasks of a real run with classic features, unless the bench's folder has those times."""
    file = bench.folder / "classic.json"
    if file.exists():
        return Calibration.load(file)
    calibration = Calibration(facts={"store": REAL_STORE})
    with recording(calibration), opened(REAL_STORE, "run", 1, CLASSIC) as work:
        pipeline.extract(work, ExtractRequest([bench.uploaded(bench.footage[0]) + "/[0-9]*.mp4"]))
        train_model(work)
        trials = [STAND_INS[name].trials for name in (_SCAN, training.HeldOutWords.name, _LOADING, _CHAIN)]
        for trials_of in (*trials, training.folding_trials):
            for function, tasks in trials_of(work):
                list(work.pool.map(function, tasks))
    calibration.ray = bench.calibration.ray | {"connect_seconds": 0}
    calibration.save(file)
    return calibration


def _made_up_rows(outbox, words_key, world):
    """The catalogue's rows of a store in which each film fills a shard."""
    shares = {name: world.calibration.ratio(extraction.EXTRACT, name, "frames") for name in COUNTS}
    counts = {name: round(_FRAMES_A_SHARD * share) for name, share in shares.items()}
    rows = []
    for number in range(PAIRS * _FRAMES_A_PAIR // _FRAMES_A_SHARD):
        source, *_ = film_rows(number, [Receipt(piece=0, outcome="done", serial=number, **counts)])
        shard = extraction._made_up_shard(world, outbox, [(source.source_id, 0, 1, _FRAMES_A_SHARD)], counts)
        features = {words_key: Blob.of(world.file(outbox, f"features/{words_key}", "parquet", 1))}
        rows += [source, shard.model_copy(update={"features": features}).numbered(number, number + 1)]
    return rows


def _make_store(simulated):
    with opened(REAL_STORE, "", 0, CLASSIC) as real:
        vocabulary = real.state.newest("vocabulary")
        data = real.folder.fetch(vocabulary)
    with opened(STORE, "run", 0, CLASSIC) as work:
        counts = vocabulary.counts | {"frames": PAIRS * _FRAMES_A_PAIR}
        work.commit(
            [
                work.outbox.put(
                    "vocabulary", "npz", data, recipe=vocabulary.recipe, counts=counts, notes=vocabulary.notes
                )
            ]
        )
        words = Words.current_recipe(work.state, work.settings.features)
        rows = simulated.ask(partial(_made_up_rows, work.outbox, words.key))
        work.commit(put=rows, serial=len(rows) // 2, recipes={words.key: words})


class _Stopwatch:
    """Trains a model on workers that have started, and notes when each kind of task is under way."""

    def __init__(self, name, loses_a_node):
        self.name = name
        self.loses_a_node = loses_a_node
        self.seconds = Counter()  # by task name
        self.spans = {}  # from the first such task's start to the last one's end
        self.whole = 0
        self.draws = 0  # of a token's topic

    def train(self, work):
        clock, _ = current_simulation()
        assert work.pool.ready
        started = clock.now()
        with mock.patch.object(work.pool, "waves", partial(self._waves, work.pool.waves)):
            train_model(work, self.name, on_request=True)
        self.whole = clock.now() - started

    def _waves(self, waves, function, queue):
        clock, cluster = current_simulation()
        name = name_of(function)
        if self.loses_a_node and name == _FOLDING:
            cluster.lose_node(next(iter(cluster.nodes())))
        if name in (_CHAIN, _FOLDING):
            with clock.stopped():
                self.draws += sum(STAND_INS[name].draws(function, task) for task in queue)
        started = clock.now()
        yield from waves(function, queue)
        self.seconds[name] += clock.now() - started
        self.spans[name] = self.spans.get(name, (started,))[0], clock.now()


def million_pairs(bench, emptied):
    calibration = _calibration(bench)
    cases = [
        ("a calm cluster", Conditions(**CALM), False, False),
        ("with stragglers and a lost node", Conditions(), True, False),
        ("with stragglers, and all pairs in the chain", Conditions(), False, True),
    ]
    rows = []
    emptied(STORE)
    with simulated_workers(calibration, None) as simulated:
        _make_store(simulated)
        for number, (case, conditions, loses_a_node, is_all_chain) in enumerate(cases):
            watch = _Stopwatch(f"case{number}", loses_a_node)
            settings = CLASSIC | {"train.max_pairs": PAIRS}
            with mock.patch.object(plan, "_LEAST_CHAIN_PAIRS", PAIRS) if is_all_chain else nullcontext():
                simulate(bench.bucket, STORE, "train", watch.train, simulated, WORKERS, conditions, settings)
            rows.append((case, watch))
    print(f"\n{PAIRS:,} pairs on {WORKERS:,} workers")
    header = ["seconds", "in all", "scan", "loading the chain", "its rounds", "folding in", "the driver alone"]
    table(header, [(case, *(f"{seconds:.1f}" for seconds in _steps(watch))) for case, watch in rows])
    seconds_a_draw = TaskTimes(calibration.calls[_CHAIN], training.Sweeping.work).seconds_for("draws")
    header = ["outside sampling", "between rounds", "with preparation", "of all workers' time"]
    table(header, [(case, *(f"{1 - share:.0%}" for share in _shares(watch, seconds_a_draw))) for case, watch in rows])


def _steps(watch):
    steps = [watch.seconds[name] for name in (_SCAN, _LOADING, _CHAIN, _FOLDING)]
    return watch.whole, *steps, watch.whole - sum(steps)


def _shares(watch, seconds_a_draw):
    """Three measures of sampling's share.

    The first two are of the time in which tasks that sweep are under way: from the first round on, and in the whole
    of training. Those tasks also read their pairs. The third counts only the kernel's time, over all workers.
    """
    sweeping = watch.seconds[_CHAIN] + watch.seconds[_FOLDING]
    from_first_round = max(stop for _, stop in watch.spans.values()) - watch.spans[_CHAIN][0]
    kernel = watch.draws * seconds_a_draw / WORKERS
    return sweeping / from_first_round, sweeping / watch.whole, kernel / watch.whole
