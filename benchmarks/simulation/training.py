"""Stand-ins for the tasks of training, and for the driver's own long steps between them.

A real store has all its frames in a few shards, and a large one has each sampled frame in another. So the trials also
read the real frames as if each had a shard of its own, and times grow with the number of requests.
"""

import math
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pyarrow as pa

from benchmarks.common import sized
from benchmarks.simulation.extraction import EXTRACT, pieces_in
from benchmarks.simulation.stand_ins import StandIn
from flobject_scale.encoders import sample as sampling
from flobject_scale.encoders import token_cache, vocabulary
from flobject_scale.encoders.builtin import Words
from flobject_scale.flda.model import sweep_rounds
from flobject_scale.flda.partition import split
from flobject_scale.objects.analyzer import Analyzer
from flobject_scale.objects.head import RidgeStatistics
from flobject_scale.objects.training import box_fitting, folding, frames, head_fitting, plan
from flobject_scale.objects.training import task as rounds
from flobject_scale.objects.training.frames import Masked
from flobject_scale.objects.training.plan import TrainingPlan
from flobject_scale.settings import Access
from flobject_scale.store import log, tables
from flobject_scale.store.folder import Folder

_SETTLED_ROUNDS = 11  # with the same log joint, after which a chain stops
_NO_RECIPE = ""


@cache
def _real_model(uri):
    """A real store's model, and the sweeps that it took."""
    folder = Folder(uri, Access())
    file = log.load(folder).newest("models")
    return Analyzer.from_bytes(folder.fetch(file)), file.counts["sweeps"]


def _analyzer(world):
    return _real_model(world.calibration.facts["store"])[0]


def _reads(sample, positions=slice(None)):
    """The requests for some neighbouring columns of frames: one for each shard's footer, and one for each row group."""
    shards = sample.shard[positions]
    groups = shards * 2**20 + sample.row[positions] // tables.ROW_GROUP
    return len(np.unique(shards)) + len(np.unique(groups))


def _reading(training_plan, positions, reads=2):
    """The amounts of reading some of a plan's frames so many times over, with any cached tokens."""
    requests = reads * _reads(training_plan.sample, positions)
    if training_plan.tokens:
        files = token_cache.files_with_tokens_of(training_plan.tokens, training_plan.sample.subset(positions).frames())
        requests += len(files) + 2 * len(positions)
    return {"frames": len(positions), "requests": requests}


def _scattered(sample):
    return sample._replace(shards=[sample.shards[number] for number in sample.shard], shard=np.arange(len(sample.row)))


def _layouts(sample):
    """A sample to warm a worker up, and then as it lies in a small store and in a large one."""
    return [sample, sample, _scattered(sample)]


class _Trial:
    """What the trials are made of: the real run's sample, plan and model."""

    def __init__(self, work):
        train = work.settings.train
        self.pairs = sampling.spread_sample(work, train.eligible, train.most_pairs)
        self.words = Words.current_recipe(work.state, work.settings.features)
        self.tokens = token_cache.token_files(work.state, work.settings.features, token_cache.SAMPLED)
        self.analyzer, _ = _real_model(work.folder.uri)
        self._work = work
        self._findings = None

    def plan_of(self, sample):
        """A plan that is never committed. Writing it times the driver's reading of the held-out pairs."""
        return plan.put_plan(self._work, sample, 0, self.words, "checkpoints/trial/plan", _NO_RECIPE)

    def plans(self, pairs):
        return [self.plan_of(sample) for sample in _layouts(self.pairs.first(pairs))]

    def frames_task(self, plan_file, count):
        positions = np.arange(min(count, plan_file.counts["pairs"]))
        work = self._work
        return box_fitting._FramesTask(work.folder, plan_file, positions, self.analyzer.head, work.settings, True)

    @property
    def findings(self):
        if self._findings is None:
            self._findings = box_fitting._find_in_frames(self.frames_task(self.plan_of(self.pairs), 24))
        return self._findings


_trials = {}


def _trial(work):
    if work.outbox not in _trials:
        _trials[work.outbox] = _Trial(work)
    return _trials[work.outbox]


class Scanning(StandIn):
    name = "sample._scan"
    work = ("bytes",)

    def amounts(self, function, task, result):
        found = {"frames": len(result[0]), "tokens": int(result[0]["tokens"].to_numpy().sum())}
        return {"bytes": sum(file.size for _, file in task)} | found

    def result(self, world, function, task):
        _, sieves = function.args
        ratio = world.calibration.ratio
        tokens = round(ratio(self.name, "tokens", "frames"))
        shares = [ratio(EXTRACT, sieve.request.eligible, "frames") for sieve in sieves]
        return [
            sampling._within_quota([self._candidates(world, *one, sieve, share, tokens) for one in task], sieve.quota)
            for sieve, share in zip(sieves, shares, strict=True)
        ]

    def _candidates(self, world, number, file, sieve, eligible_share, tokens):
        source_ids, _, _, counts = zip(*pieces_in(world, SimpleNamespace(file=file)), strict=True)
        hashes = np.random.default_rng(number).integers(-(2**63), 2**63, sum(counts))
        # As its receipt says, each piece has an eligible frame at least. They are its first ones.
        eligible_until = np.cumsum(counts) - counts + np.maximum(np.rint(eligible_share * np.array(counts)), 1)
        is_eligible = np.arange(len(hashes)) < np.repeat(eligible_until, counts)
        rows = np.flatnonzero(is_eligible & sieve.has_low_hash(hashes))
        sources = pa.array(source_ids).take(np.searchsorted(np.cumsum(counts), rows, "right"))
        constants = {"tokens": np.full(len(rows), tokens), "shard": np.full(len(rows), number)}
        return pa.table({"source": sources, "content_hash": hashes[rows], "row": rows, **constants})

    def trials(self, work):
        file = max(work.catalogue.shards.rows(), key=lambda shard: shard.frames).file
        sieves = [sampling._Sieve(sampling.SampleRequest("usable", 0), quota=1)]
        return [(partial(sampling._scan, work.folder, sieves), [[(0, file)] * count for count in (1, 1, 8, 32)])]


class CachingTokens(StandIn):
    name = "token_cache._compute_file"
    work = ("frames", "shards")

    def amounts(self, function, task, result):
        shards = len({frame.shard.first for frame in task.frames})
        return {"frames": len(task.frames), "shards": shards, "bytes": result.size}

    def result(self, world, function, task):
        size = len(task.frames) * world.calibration.ratio(self.name, "bytes", "frames")
        span = task.frames[0].shard.first, task.frames[-1].shard.span[1]
        recipe = token_cache._recipe(task.settings.features, task.place)
        return world.file(
            task.outbox, task.place, "parquet", size, recipe=recipe, span=span, counts={"rows": len(task.frames)}
        )

    def trials(self, work):
        together = sorted(_trial(work).pairs.frames(), key=lambda frame: (frame.shard.first, frame.row))[:16]
        apart = [
            frame._replace(shard=frame.shard.numbered(number, number + 1)) for number, frame in enumerate(together)
        ]
        task_of = partial(token_cache._Task, work.outbox, work.settings, token_cache.SAMPLED)
        return [(token_cache._compute_file, list(map(task_of, (together[:1], together, apart))))]


class LearningWords(StandIn):
    name = "vocabulary._learn"
    work = ("frames", "requests")

    def amounts(self, function, task, result):
        positions = np.arange(len(task.sample.row))
        return _reading(TrainingPlan(task.sample, None, task.tokens, None), positions, reads=1)

    def result(self, world, function, task):
        real = _analyzer(world).vocabulary
        counts = {"words": len(real), "frames": task.corpus_frames, "sampled": len(task.sample.row)}
        fields = {"recipe": task.recipe, "counts": counts, "notes": {"set": task.settings.features.set}}
        return task.outbox.put(task.place, "npz", tables.packed(vars(real)), **fields)

    def trials(self, work):
        sample = sampling.spread_sample(work, *vocabulary.VOCABULARY_FRAMES)
        task = vocabulary._Task(work.outbox, work.settings, "vocabulary", _NO_RECIPE, None, 0, _trial(work).tokens)
        samples = [sample.first(1), sample, _scattered(sample)]
        return [(vocabulary._learn, [task._replace(sample=one) for one in samples])]


class HeldOutWords(StandIn):
    name = "plan._halves_of"
    work = ("frames", "requests")
    driver_module = plan

    def amounts(self, function, task, result):
        return _reading(task, np.arange(len(task.sample.row)), reads=1)

    def result(self, world, function, task):
        return np.ones((2, len(task.sample.row), len(_analyzer(world).vocabulary)), np.float32)

    def trials(self, work):
        trial = _trial(work)
        for sample in _layouts(trial.pairs.first(64))[1:]:
            plan._halves_of(work.folder, TrainingPlan(sample, trial.words, trial.tokens, None))
        return ()


def _chain_positions(shared, numbers):
    """The plan of a round, and the positions in its sample of some partitions' pairs."""
    partitions = _partitions(shared.plan.counts["pairs"], shared.settings.partitions)
    positions = np.arange(partitions[numbers[0]].start, partitions[numbers[-1]].stop)
    return TrainingPlan.load(shared.outbox.folder, shared.plan), positions


_partitions = cache(split)


def _counts_like(model, tokens):
    """A real model's word and moving counts, scaled to about so many tokens."""
    scale = tokens / model.word_counts.sum()
    return np.int64(np.ceil(scale * model.word_counts)), np.int64(scale * model.moving_counts)


class LoadingPartitions(StandIn):
    """Only the chain's first task loads them, so a substitute in the middle of the chain is not charged for them."""

    name = "task.count_words"
    work = ("frames", "requests")

    def amounts(self, function, task, result):
        return _reading(*_chain_positions(*function.args, task))

    def result(self, world, function, task):
        training_plan, positions = _chain_positions(*function.args, task)
        return _counts_like(_analyzer(world).model, training_plan.sample.tokens[positions].sum())

    def trials(self, work):
        train = work.settings.train.model_copy(update={"partitions": 1})
        for plan_file in _trial(work).plans(80):
            shared = rounds.Round(work.outbox, train, plan_file, [], 0, [], "")
            yield partial(rounds.count_words, shared), [range(1)]


class Sweeping(StandIn):
    """The chain settles after as many sweeps as the real one did."""

    name = "task.run_round"
    work = ("draws", "partitions", "saved")

    def amounts(self, function, task, result):
        return {"draws": self.draws(function, task), "partitions": len(task), "saved": len(result.saved)}

    def draws(self, function, task):
        [shared] = function.args
        training_plan, positions = _chain_positions(shared, task)
        sweeps = list(sweep_rounds(shared.settings.sweeps, shared.settings.sync_every))[self._number(shared)]
        return len(sweeps) * int(training_plan.sample.tokens[positions].sum())

    def result(self, world, function, task):
        [shared] = function.args
        _, real_sweeps = _real_model(world.calibration.facts["store"])
        counts = shared.history[-1]
        rounds_to_settle = max(real_sweeps - _SETTLED_ROUNDS - self._number(shared), 0)
        term = -float(rounds_to_settle * counts.sum())
        saved = []
        if shared.save_in:
            training_plan, positions = _chain_positions(shared, task)
            files = math.ceil(len(task) / rounds._PARTITIONS_A_FILE)
            size = training_plan.sample.tokens[positions].sum() / files
            saved = [world.file(shared.outbox, shared.save_in, "npz", size) for _ in range(files)]
        return rounds.Report(np.zeros_like(counts), [term] * len(task), saved)

    def _number(self, shared):
        return shared.saved_at + len(shared.history) - 1

    def trials(self, work):
        trial = _trial(work)
        for partitions in (1, 64):
            train = work.settings.train.model_copy(update={"partitions": partitions, "sweeps": 100})
            plan_file = trial.plan_of(trial.pairs)
            numbers = range(len(split(plan_file.counts["pairs"], partitions)))
            shared = rounds.Round(work.outbox, train, plan_file, [], 0, [], "")
            yield partial(rounds.count_words, shared), [numbers]
            for number in range(1, sized(40, 3)):
                save_in = "checkpoints/trial/state" if number % 20 == 0 else ""
                history = [trial.analyzer.model.word_counts] * number
                yield partial(rounds.run_round, shared._replace(history=history, save_in=save_in)), [numbers]


class Folding(StandIn):
    """Only a sample that is larger than the chain's has these tasks, so `flda.py` times them."""

    name = "folding._fold"
    work = ("draws", "requests")

    def amounts(self, function, task, result):
        return {"draws": self.draws(function, task), "requests": 2 * _reads(task.pairs)}

    def draws(self, function, task):
        _, train, _ = function.args
        return int(task.pairs.tokens.sum()) * folding.folding_sweeps(train)

    def result(self, world, function, task):
        return folding._Folded(task.positions, *_counts_like(_analyzer(world).model, task.pairs.tokens.sum()))


def folding_trials(work):
    trial = _trial(work)
    encoder = Words(work.folder, trial.words, work.settings)
    fold = partial(folding._fold, encoder, work.settings.train, trial.analyzer.model.word_counts)
    pairs = trial.pairs.subset(trial.pairs.in_store_order())
    samples = [pairs, pairs, _scattered(pairs.subset(np.arange(min(len(pairs.row), 64))))]
    return [(fold, [folding._Task(np.arange(len(sample.row)), sample) for sample in samples * 2])]


class _OnFrames(StandIn):
    """A numbered task that reads some frames of a plan."""

    work = ("frames", "requests")

    def amounts(self, function, task, result):
        _, task = task
        return _reading(TrainingPlan.load(task.folder, task.plan), task.positions, reads=1)


class HeadStatistics(_OnFrames):
    name = "frames._numbered:_ridge_statistics"

    def result(self, world, function, task):
        weights = _analyzer(world).head.weights
        return task[0], RidgeStatistics(np.eye(len(weights), dtype=np.float32), np.abs(weights))

    def trials(self, work):
        objectness = _trial(work).analyzer.model.objectness
        tasks = [
            head_fitting._Task(work.folder, plan_file, np.arange(plan_file.counts["pairs"]), objectness, True)
            for plan_file in _trial(work).plans(head_fitting._FRAMES_A_TASK)
        ]
        return [(partial(frames._numbered, head_fitting._ridge_statistics), list(enumerate(tasks)))]


class CuttingOut(_OnFrames):
    name = "frames._numbered:_find_in_frames"

    def amounts(self, function, task, result):
        _, found = result
        pixels = sum(background.instances.size for background in found.backgrounds)
        outputs = {"examples": len(found.examples), "cut_outs": len(found.cut_outs), "pixels": pixels}
        return super().amounts(function, task, result) | outputs

    def result(self, world, function, task):
        number, task = task
        examples, cut_outs, pixels = (
            math.ceil(len(task.positions) * world.calibration.ratio(self.name, amount, "frames"))
            for amount in ("examples", "cut_outs", "pixels")
        )
        return number, box_fitting._Findings(
            [None] * examples, [Masked(None, np.zeros(pixels, bool))], [None] * cut_outs
        )

    def trials(self, work):
        tasks = [_trial(work).frames_task(plan_file, 8) for plan_file in _trial(work).plans(8)]
        return [(partial(frames._numbered, box_fitting._find_in_frames), list(enumerate(tasks)))]


class MakingCollages(StandIn):
    name = "box_fitting._collages"
    work = ("collages",)
    driver_module = box_fitting

    def amounts(self, function, task, result):
        return {"collages": task}

    def result(self, world, function, task):
        return [None] * task


class CollageTokens(StandIn):
    name = "frames._numbered:_collage_examples"
    work = ("collages",)

    def amounts(self, function, task, result):
        return {"collages": len(task[1].collages)}

    def result(self, world, function, task):
        return task[0], [None] * len(task[1].collages)

    def trials(self, work):
        trial = _trial(work)
        if not trial.findings.cut_outs:
            return ()
        collages = box_fitting._collages(trial.findings.backgrounds, trial.findings.cut_outs, 0, sized(24, 2))
        tasks = [
            box_fitting._CollagesTask(collages[:count], trial.analyzer.head, work.settings) for count in (1, 4, 20)
        ]
        return [(partial(frames._numbered, box_fitting._collage_examples), list(enumerate(tasks)))]


class FittingBoxHead(StandIn):
    name = "box_fitting._fitted"
    work = ("steps",)
    driver_module = box_fitting

    def amounts(self, function, task, result):
        return {"steps": task}

    def result(self, world, function, task):
        return _analyzer(world).box_head

    def trials(self, work):
        trial = _trial(work)
        if trial.findings.examples:
            box_fitting._fitted(trial.findings.examples, trial.analyzer.head, 0, sized(200, 2))
        return ()
