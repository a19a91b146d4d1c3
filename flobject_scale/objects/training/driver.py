"""The driver's part of training: decide whether to, merge the workers' counts, and keep checkpoints."""

import re
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from flobject_scale.encoders.builtin import Words, current_vocabulary, load_vocabulary, model_file
from flobject_scale.encoders.recipes import ModelRecipe
from flobject_scale.encoders.sample import Sample, SampleRequest, spread_sample, spread_samples
from flobject_scale.encoders.token_cache import cache_sampled, prune_sampled
from flobject_scale.encoders.vocabulary import VOCABULARY_FRAMES, is_vocabulary_due, learn_vocabulary
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.names import DEFAULT_MODEL, METHODS
from flobject_scale.settings import LARGE_SAMPLE, Choices, Settings, Train
from flobject_scale.stages.work import Work, timed
from flobject_scale.store import tables
from flobject_scale.store.copy_tables import Repeats
from flobject_scale.store.folder import File

if TYPE_CHECKING:
    from flobject_scale.flda.model import Model
    from flobject_scale.objects.box_head import BoxHead
    from flobject_scale.objects.head import Head


@timed("train")
def train_model(
    work: Work,
    name: str = DEFAULT_MODEL,
    settings: Train | None = None,
    *,
    on_request: bool = False,
    is_needed: bool = False,
) -> None:
    """Train a model if there is none for these words and settings, or if the corpus has outgrown it.

    `on_request` means that the user asked for training: any change of the corpus then retrains, and having nothing to
    train on is an error. `is_needed` means that a later stage needs a model: having nothing to train on is then an
    error unless an older model exists. Otherwise it is only noted.
    """
    settings = settings or work.settings.train
    features = work.settings.features
    pair_count = work.catalogue.total(settings.eligible)
    sample = _learn_words_and_sample(work, settings) if pair_count and is_vocabulary_due(work) else None
    vocabulary = current_vocabulary(work.state, features)
    old_model = model_file(work.state, features, name)
    checkpoints = work.state.of_kind(f"checkpoints/{name}")
    if pair_count and vocabulary:
        recipe = _recipe(work, settings, vocabulary)
        if _reason(work, old_model, recipe, settings, after_any_change=on_request or bool(checkpoints)):
            _train(work, name, settings, vocabulary, str(recipe), sample)
            return
    else:
        message = "no frame pair shows independent motion, so there is nothing to train on; add videos of moving things"
        if on_request or (is_needed and not old_model):
            raise FlobjectError(message)
        work.progress.note(message)
    if checkpoints:  # of an interrupted run that is no longer needed
        work.commit(drop=checkpoints)


def reason_to_train(work: Work) -> str:
    """Return why a run would train the default model, or "" if it would not."""
    features = work.settings.features
    pair_count = work.catalogue.total(work.settings.train.eligible)
    vocabulary = current_vocabulary(work.state, features)
    if not (pair_count and vocabulary):
        return f"the store has no model on {features.set} features" if pair_count else ""
    recipe = _recipe(work, work.settings.train, vocabulary)
    return _reason(work, model_file(work.state, features), recipe, work.settings.train, after_any_change=False)


def _recipe(work: Work, settings: Train, vocabulary: File) -> ModelRecipe:
    """Return a new model's recipe. Its sample depends on which footage `duplicates` found to be repeated."""
    duplicates = work.state.newest("duplicates")
    repeats_digest = str(duplicates.notes["repeats"]) if duplicates else ""
    return ModelRecipe.current(work.settings.features, settings, vocabulary, work.corpus_digest + repeats_digest)


def _reason(work: Work, old: File | None, recipe: ModelRecipe, settings: Train, *, after_any_change: bool) -> str:
    """Return why to train a model by `recipe` and its `settings` in place of `old`, or ""."""
    if old is None or ModelRecipe.of(old).feature_set != recipe.feature_set:
        return f"the store has no model on {recipe.feature_set} features"
    old_recipe = ModelRecipe.of(old)
    with_former_default = settings.model_copy(update={"max_pairs": LARGE_SAMPLE})
    if settings.max_pairs is None and old_recipe.settings == with_former_default.fingerprint():
        old_recipe = old_recipe._replace(settings=recipe.settings)  # a larger sample is no reason to train again
    if not old_recipe.has_setup_of(recipe):
        is_older = old_recipe.version != recipe.version
        return "the store's model is from an earlier release" if is_older else "the settings or the words have changed"
    if old_recipe == recipe:
        return ""
    if work.has_outgrown(old.counts["available"], work.catalogue.total(settings.eligible)):
        return "the corpus has outgrown its model"
    return "the corpus has changed" if after_any_change else ""


def settings_for(work: Work, name: str, chosen: Choices) -> Train:
    """Return the settings for a named model: the chosen ones, over those that it was last trained with.

    A new model starts from the store's settings. If its name is that of a method, it uses that method.
    """
    from flobject_scale.objects.analyzer import stored_analyzer

    if work.state.newest(f"models/{name}"):
        base = stored_analyzer(work.catalogue, {}, name).settings.flat(["train"])
    else:
        base = work.settings.flat(["train"]) | ({"train.method": name} if name in METHODS else {})
    return Settings.of(base | dict(chosen)).train


def check_name(name: str) -> None:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name):
        raise UsageError(f"{name!r} cannot name a model; use small letters, digits, - and _")


def _request(work: Work, settings: Train) -> SampleRequest:
    """Return which pairs to train on."""
    repeats = Repeats.of(work.catalogue) if work.state.newest("duplicates") else None
    return SampleRequest(settings.eligible, settings.most_pairs, repeats)


def _learn_words_and_sample(work: Work, settings: Train) -> Sample:
    """Learn the vocabulary, and return the pairs to train on. The two share one scan, and one stage of tokens."""
    from flobject_scale.objects.training.plan import most_chain_pairs

    frames, pairs = spread_samples(work, [VOCABULARY_FRAMES, _request(work, settings)])
    cache_sampled(work, frames.frames() + pairs.first(most_chain_pairs(work.settings.features, settings)).frames())
    learn_vocabulary(work, frames)
    return pairs


def _further_pairs(plan: File) -> int:
    """Return how many pairs are to be folded in after a plan's chain."""
    return int(plan.notes.get("further_pairs") or 0)


def _train(work: Work, name: str, settings: Train, vocabulary: File, recipe: str, pairs: Sample | None) -> None:
    """Plan or resume the chain, run it, fold in any further pairs, fit any heads, and commit the model.

    `pairs` are all that it is to train on, if they have been chosen already, and the chain's tokens cached.
    """
    from flobject_scale.flda.configured import priors_of
    from flobject_scale.flda.fit import fit_flda
    from flobject_scale.objects.training.box_fitting import learn_box_head
    from flobject_scale.objects.training.folding import fold_in
    from flobject_scale.objects.training.head_fitting import learn_head
    from flobject_scale.objects.training.plan import TrainingPlan, can_resume, most_chain_pairs, put_plan, workers_for

    feature_set = work.settings.features.feature_set
    words = Words.current_recipe(work.state, work.settings.features)
    assert words
    chain_pairs = most_chain_pairs(work.settings.features, settings)
    checkpoint_folder = f"checkpoints/{name}"
    plan = work.state.newest(f"{checkpoint_folder}/plan")  # an interrupted run's choice of pairs, if there was one
    if plan is None or not can_resume(plan, recipe):
        plan = None  # a new one is written below, once the workers are known to have enough memory
        if pairs is None:
            pairs = spread_sample(work, *_request(work, settings))
            cache_sampled(work, pairs.first(chain_pairs).frames())
        sample = pairs.first(chain_pairs)
    else:
        sample = TrainingPlan.load(work.folder, plan).sample
    with workers_for(sample, work.pool, settings):
        if plan is None:
            assert pairs
            plan = put_plan(work, sample, len(pairs.row) - len(sample.row), words, f"{checkpoint_folder}/plan", recipe)
            work.commit([plan], work.state.of_kind(checkpoint_folder))
        # A trivial fit compiles the kernel here: the user hears of the wait, and this machine's workers find it cached.
        fit_flda([[0]], None, priors_of(settings), sweeps=1)
        model = _run_sampler(work, settings, plan, checkpoint_folder)
    if _further_pairs(plan):
        pairs = pairs or spread_sample(work, *_request(work, settings))
        model = fold_in(work, settings, model, pairs.beyond(len(sample.row)), words, f"{checkpoint_folder}/folded")
        model = model.scored(TrainingPlan.load(work.folder, plan).held_out, is_last=True)
    head = None
    box_head = None
    if feature_set.trains_head:
        uses_motion = settings.method == "anchored"
        head = learn_head(work, plan, model.objectness, uses_motion=uses_motion)
        box_head = learn_box_head(work, plan, head, uses_motion=uses_motion, seed=settings.seed)

    file = _put_model(work, name, settings, vocabulary, plan, model, head, box_head)
    replaced = [
        old for old in work.state.of_kind(f"models/{name}") if ModelRecipe.of(old).feature_set == feature_set.name
    ]
    work.commit([file], replaced + work.state.of_kind(checkpoint_folder))
    if feature_set.has_tokens and not work.state.of_kind("checkpoints"):  # another model's plan may need the tokens
        prune_sampled(work, set(sample.content_hash.tolist()))


def _put_model(
    work: Work,
    name: str,
    settings: Train,
    vocabulary: File,
    plan: File,
    model: "Model",
    head: "Head | None",
    box_head: "BoxHead | None",
) -> File:
    """Write a trained model's file, with its plan's recipe and the figures of its training."""
    from flobject_scale.objects.analyzer import Analyzer

    trained_with = work.settings.model_copy(update={"train": settings})
    data = Analyzer(model, load_vocabulary(work.folder, vocabulary), trained_with, head, box_head).to_bytes()
    counts = plan.counts | {
        "pairs": plan.counts["pairs"] + _further_pairs(plan),
        "available": work.catalogue.total(settings.eligible),
        "tokens": int(model.word_counts.sum()),
        "topics": model.priors.topics,
        "sweeps": min(len(model.log_joint) * settings.sync_every, settings.sweeps),
    }
    notes = {"method": settings.method, "perplexity": model.perplexity[-1] if model.perplexity else None}
    return work.outbox.put(
        f"models/{name}", "npz", data, recipe=plan.recipe, inputs=[vocabulary], counts=counts, notes=notes
    )


def _run_sampler(work: Work, settings: Train, plan: File, checkpoint_folder: str) -> "Model":
    """Run rounds of Gibbs sweeps on the workers, merge their counts after each, and return the model.

    It resumes from any checkpoint in `checkpoint_folder`, writes one every few rounds, and stops once the model
    settles.
    """
    from flobject_scale.flda.configured import priors_of
    from flobject_scale.flda.model import Model, sweep_rounds
    from flobject_scale.flda.partition import split
    from flobject_scale.objects.training.plan import TrainingPlan
    from flobject_scale.objects.training.task import Round, count_words, release_partitions, run_round

    outbox = work.outbox
    held_out = TrainingPlan.load(work.folder, plan).held_out
    partitions = len(split(plan.counts["pairs"], settings.partitions))

    def shared(saved_at: int, history: list[np.ndarray], save_in: str = "") -> Round:
        """Return what a round's tasks share.

        `saved_at` counts the rounds before the last checkpoint. `save_in` is the folder for a new one, if it is due.
        """
        saved = work.state.of_kind(f"{checkpoint_folder}/state")
        return Round(outbox, settings, plan, saved, saved_at, history, save_in)

    def tasks() -> list[range]:
        """Share the partitions out between the workers that are ready, with one task for each."""
        workers = min(work.pool.ready, partitions)
        return [range(*bounds) for bounds in pairwise(partitions * worker // workers for worker in range(workers + 1))]

    if saved_counts := work.state.newest(f"{checkpoint_folder}/counts"):
        model = Model.from_arrays(tables.unpacked(work.folder.fetch(saved_counts)))
        work.progress.note(f"train: resuming at sweep {len(model.log_joint) * settings.sync_every}")
    else:
        counts_by_task = work.pool.map(partial(count_words, shared(saved_at=0, history=[])), tasks())
        word_counts, moving_counts = zip(*counts_by_task, strict=True)
        model = Model(np.sum(word_counts, axis=0), priors_of(settings), np.sum(moving_counts, axis=0))

    rounds_done = len(model.log_joint)  # it has an entry for each
    rounds = list(sweep_rounds(settings.sweeps, settings.sync_every))[rounds_done:]
    history: list[np.ndarray] = []  # the merged counts since the last checkpoint, from which a worker can replay
    with work.progress.task("train", sum(map(len, rounds)), "sweeps") as advance:
        for sweeps in rounds:
            saved_at = len(model.log_joint) - len(history)
            history = [*history, model.word_counts]
            is_checkpoint_due = len(history) >= work.settings.faults.checkpoint_every and sweeps is not rounds[-1]
            save_in = f"{checkpoint_folder}/state" if is_checkpoint_due else ""
            reports = list(work.pool.map(partial(run_round, shared(saved_at, history, save_in)), tasks()))
            log_joint_terms = [term for report in reports for term in report.image_terms]
            model = model.merged(np.sum([report.change for report in reports], axis=0), log_joint_terms)
            is_last = sweeps is rounds[-1] or model.has_settled(settings.tolerance)
            model = model.scored(held_out, is_last=is_last)
            advance(len(sweeps))
            if is_last:
                break
            if is_checkpoint_due:
                new = [file for report in reports for file in report.saved]
                new.append(outbox.put(f"{checkpoint_folder}/counts", "npz", tables.packed(model.arrays())))
                work.commit(new, [file for file in work.state.of_kind(checkpoint_folder) if file != plan])
                history = []
    release_partitions()
    return model
