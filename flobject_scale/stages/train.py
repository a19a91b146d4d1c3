"""The driver's part of training: choose the pairs, merge the workers' counts, and keep checkpoints."""

from itertools import pairwise

import numpy as np

from flobject_scale.errors import FlobjectError
from flobject_scale.stages.features import feature_id
from flobject_scale.stages.sample import spread_sample
from flobject_scale.stages.work import Work
from flobject_scale.store import tables
from flobject_scale.store.folder import File


def train_model(work: Work, *, on_request: bool = False) -> None:
    """Unless asked, only when there is no model of the current words and settings, or the corpus has outgrown it."""
    moving, vocabulary = work.state.total("frames", "moving"), work.state.newest("vocabulary")
    old, checkpoints = work.state.newest("models"), work.state.of_kind("checkpoints")
    if not (moving and vocabulary):
        message = "no frame pair shows independent motion, so there is nothing to train on; add videos of moving things"
        if on_request:
            raise FlobjectError(message)
        work.progress.note(message)
    else:
        setup = f"{feature_id(vocabulary)}-{work.settings.train.fingerprint()}"
        recipe = work.recipe(setup)
        serves = old and old.recipe.startswith(setup) and not work.has_outgrown(old.counts["available"], moving)
        if not (old and old.recipe == recipe) and (on_request or checkpoints or not serves):
            _train(work, vocabulary, recipe)
            return
    if checkpoints:
        work.commit(drop=checkpoints)


def _train(work: Work, vocabulary: File, recipe: str) -> None:
    from flobject_scale.flda.model import Model, sweep_rounds
    from flobject_scale.flda.partition import split
    from flobject_scale.stages.train_task import Report, Round, let_go, priors_of, put_plan, run_round

    settings, outbox = work.settings.train, work.writer.outbox
    plan = next(iter(_checkpoint(work, "plan")), None)
    if plan is None or plan.recipe != recipe:
        sample, features = spread_sample(work, "moving", settings.max_pairs), work.features_by_shard()
        plan = put_plan(outbox, sample, [features[shard.path] for shard in sample.shards], recipe)
        work.commit([plan], work.state.of_kind("checkpoints"))
    partitions = len(split(plan.counts["pairs"], settings.partitions))

    def share_out(saved_at: int, history: list[np.ndarray], save: bool = False) -> list[Report]:
        workers = min(work.pool.size, partitions)
        groups = pairwise(partitions * worker // workers for worker in range(workers + 1))
        common = (outbox, settings, vocabulary.counts["words"], plan)
        tasks = [Round(*common, range(*group), saved, saved_at, history, save) for group in groups]
        return list(work.pool.map(run_round, tasks))

    saved = _checkpoint(work, "state")
    if counts := _checkpoint(work, "counts"):
        model = Model.from_arrays(tables.unpacked(work.folder.fetch(counts[0])))
    else:
        model = Model(np.sum([report.change for report in share_out(0, [])], axis=0), priors_of(settings))
    rounds = list(sweep_rounds(settings.sweeps, settings.sync_every))[len(model.log_joint) :]
    if model.log_joint:
        work.progress.note(f"train: resuming at sweep {rounds[0].start}")

    history: list[np.ndarray] = []
    with work.progress.task("train", sum(map(len, rounds)), "sweeps") as advance:
        for sweeps in rounds:
            saved_at = len(model.log_joint) - len(history)
            history = [*history, model.word_counts]
            save = len(history) >= work.settings.faults.checkpoint_every and sweeps is not rounds[-1]
            reports = share_out(saved_at, history, save)
            terms = [term for report in reports for term in report.image_terms]
            model = model.merged(np.sum([report.change for report in reports], axis=0), terms)
            if save:
                saved, history = [file for report in reports for file in report.saved], []
                counts = [outbox.put("checkpoints/counts", "npz", tables.packed(model.arrays()))]
                work.commit(saved + counts, _checkpoint(work, "state") + _checkpoint(work, "counts"))
            advance(len(sweeps))
    let_go()

    # The vocabulary goes into the file, so that the model means something on its own.
    data = tables.packed({**model.arrays(), **tables.unpacked(work.folder.fetch(vocabulary))})
    figures = {"pairs": plan.counts["pairs"], "available": work.state.total("frames", "moving")}
    figures |= {"tokens": int(model.word_counts.sum()), "topics": model.priors.topics, "sweeps": settings.sweeps}
    file = outbox.put("models/flda", "npz", data, recipe=recipe, inputs=[vocabulary], **figures)
    work.commit([file], work.state.of_kind("models") + work.state.of_kind("checkpoints"))


def _checkpoint(work: Work, part: str) -> list[File]:
    return [file for file in work.state.of_kind("checkpoints") if file.path.startswith(f"checkpoints/{part}/")]
