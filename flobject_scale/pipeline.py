"""The one list of what a store derives from its frames, and the batch commands that walk it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from flobject_scale.columns import computing
from flobject_scale.columns.loading import UserFunction
from flobject_scale.encoders.base import encoder_kind
from flobject_scale.encoders.encoding import drop_recipes, encode_frames
from flobject_scale.encoders.models.keeping import update_stored_weights
from flobject_scale.encoders.text import LEXICON, Text
from flobject_scale.encoders.text_index import encode_lexicon
from flobject_scale.encoders.token_cache import SAMPLED, forget_sampled
from flobject_scale.encoders.vocabulary import learn_stored_words, learn_textons, learn_vocabulary
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.ingest.extract import ExtractRequest, extract_frames
from flobject_scale.ingest.probing import probe_sources
from flobject_scale.ingest.rewriting import drop_frames
from flobject_scale.ingest.tally import Intake
from flobject_scale.labels.detector import train_detector
from flobject_scale.labels.label_rows import forget_labels, hand_on_labels, is_trained
from flobject_scale.labels.lookups import cache_labelled_tokens, forget_lookups, index_labelled
from flobject_scale.names import DEFAULT_MODEL
from flobject_scale.objects.groups import forget_groups
from flobject_scale.objects.guesses import guess_names
from flobject_scale.objects.indexing import index_objects
from flobject_scale.objects.portraits import drop_portrait_index
from flobject_scale.objects.training.driver import train_model
from flobject_scale.search.index.building import forget_motion, forget_vectors, index_shards, update_indexes
from flobject_scale.settings import Train
from flobject_scale.shots.table import update_shots
from flobject_scale.stages import table_files
from flobject_scale.stages.handing_on import hand_on_rows
from flobject_scale.stages.work import Work
from flobject_scale.store.entries import Source
from flobject_scale.store.folder import REPORT
from flobject_scale.store.layout import DERIVED_TABLES, TRACK_TABLES

if TYPE_CHECKING:
    from flobject_scale.labels.annotate import Annotated
    from flobject_scale.labels.formats.sets import AnnotatedSet
    from flobject_scale.labels.importing import Imported
    from flobject_scale.objects.discovery import Discovered
    from flobject_scale.tracks.stage import Tracked


class Derived(NamedTuple):
    """One kind of data that is made from the frames."""

    name: str
    inputs: tuple[str, ...]  # the kinds that it is made from, beside frames and labels
    build: Callable[[Work], None]  # makes what is missing or out of date, going by its recipe
    forget: Callable[[Work, Sequence[Source]], None] = lambda *_: None  # takes out what shows some sources


def _on_request(work: Work) -> None:
    """Build nothing, since only its own command makes it."""


def _frame_table(place: str) -> Derived:
    """Describe a table whose rows have a `frame_id`, and which its own command fills."""
    return Derived(place, (), _on_request, partial(table_files.delete_source_rows, place=place))


def _drop_checkpoints(work: Work, _: Sequence[Source]) -> None:
    """Drop an interrupted training's state, which may count the tokens of sources that are leaving."""
    work.commit(drop=work.state.of_kind("checkpoints"))


def _keep_duplicates_current(work: Work) -> None:
    """Look for duplicates among the new sources, but only in a store where `duplicates` has been run before."""
    if work.state.newest("duplicates") and work.catalogue.total("usable"):
        duplicates(work)


def _forget_links(work: Work, sources: Sequence[Source]) -> None:
    if work.state.newest("links"):
        from flobject_scale.copies.duplicates.updating import forget_links

        forget_links(work, sources)


FRAME_TABLES = tuple(table.place for table in DERIVED_TABLES if table.is_by_frame)

# In the order of building, which makes a store searchable first.
DERIVED = (
    Derived("vocabulary", (), learn_stored_words, forget_sampled),
    Derived("textons", (), learn_textons),
    Derived("lexicon", (), encode_lexicon),
    Derived("features", ("vocabulary", "textons", "lexicon"), encode_frames),
    Derived("indexes", ("features",), update_indexes, forget_vectors),
    Derived("shots", (), update_shots, partial(table_files.delete_source_rows, place="shots")),
    Derived("probes", ("shots",), probe_sources),  # of sources that an earlier release stored
    # Training leaves repeats out.
    Derived("links", ("indexes", "probes"), _keep_duplicates_current, _forget_links),
    Derived("model", ("features",), train_model, _drop_checkpoints),
    Derived("indexes of topics", ("indexes", "model"), update_indexes),
    Derived("labelled index", ("indexes",), index_labelled),
    Derived("tokens", (), cache_labelled_tokens, lambda work, _: forget_lookups(work)),
    Derived("detector", ("tokens",), train_detector),
    Derived("groups", (), _on_request, forget_groups),  # before the objects, whose rows it reads
    *map(_frame_table, (*FRAME_TABLES, *TRACK_TABLES)),
    Derived("object index", (), index_objects),  # which forgets along with the others
    Derived("guesses", (), guess_names),
)
SEARCHABLE = ("indexes", "shots", "probes", "labelled index", "detector", "object index", "guesses")


def update(work: Work, *targets: str) -> None:
    """Build what is missing of some kinds of derived data, such as "indexes", and of the kinds they are made from."""
    wanted = set(targets)
    for kind in reversed(DERIVED):  # inputs come earlier in the list, so this pass finds the inputs' inputs too
        if kind.name in wanted:
            wanted.update(kind.inputs)
    for kind in DERIVED:
        if kind.name in wanted:
            kind.build(work)


def forget(work: Work, sources: Sequence[Source], unpaired: Sequence[Source] = ()) -> None:
    """Delete sources with their frames and all that was derived from them, as part of the caller's transaction.

    The pairs in `unpaired` stay, but lose their second pictures and motion. The names table is left to the caller.
    """
    may_have_data = any(source.outcome != "quarantined" for source in (*sources, *unpaired))
    if may_have_data:
        work.folder.delete(REPORT)  # it may show them
        forget_labels(work, sources)
        for kind in DERIVED:
            kind.forget(work, sources)
        forget_motion(work, unpaired)
        drop_frames(work, sources, unpaired)
    work.commit(delete=[*sources, *work.catalogue.content_rows(sources)])


def extract(work: Work, request: ExtractRequest) -> Intake:
    """Add new and changed inputs, with their features and shots."""
    intake = extract_frames(work, request, _replace)
    update(work, "features", "shots", "probes", "detector")
    return intake


def run(work: Work, request: ExtractRequest, functions: Sequence[UserFunction] = ()) -> Intake:
    """Extract, and build all that is missing. Of users' columns, only those of the given functions are computed."""
    intake = extract_frames(work, request, _replace, _make_searchable)
    update(work, *(kind.name for kind in DERIVED))
    computing.keep_current(work, functions)
    return intake


def index(work: Work, by: str | None = None) -> None:
    """Make every frame searchable. An index `by` topics needs a model, which is trained first."""
    _require_frames(work)
    if by and "model" in encoder_kind(by).needs:
        update(work, "features")
        train_model(work, is_needed=True)
    update(work, *SEARCHABLE)


def drop_index(work: Work, by: str | None) -> None:
    """Drop the index of the encoder named `by`, and that encoder's stored output. The default index must stay."""
    if not by or by == work.settings.features.scene_kind or by not in work.state.indexes:
        others = ", ".join(sorted(work.state.indexes.keys() - {work.settings.features.scene_kind})) or "none"
        raise UsageError(f"give --by with an index that the store has, other than its default one: {others}")
    keys = {key for key, recipe in work.state.recipes.items() if recipe.encoder == by}
    files = [file for key in keys for file in work.state.of_kind(f"index/{key}")]
    work.commit(drop=files, indexes={name: key for name, key in work.state.indexes.items() if name != by})
    if by == Text.name:
        work.commit(drop=work.state.of_kind(LEXICON))
        drop_portrait_index(work)
    drop_recipes(work, keys if by != "words" else set())  # training needs the words
    if by == "learned" and (tokens := work.state.of_kind(SAMPLED)):
        work.commit(drop=tokens + work.state.of_kind("checkpoints"))  # training's cache and state, from that model


def vocabulary(work: Work) -> None:
    """Learn new visual words, and describe the frames with them."""
    _require_frames(work)
    learn_vocabulary(work, on_request=True)
    update(work, "features")


def train(work: Work, name: str, settings: Train | None) -> None:
    """Train the model of that name, and rebuild the index by topics if it depends on that model."""
    _require_frames(work)
    update(work, "features")
    train_model(work, name, settings, on_request=True)
    if name == DEFAULT_MODEL and "flda" in work.state.indexes:
        update(work, "indexes")


def import_labels(work: Work, given: "AnnotatedSet") -> "Imported":
    """Import a set of annotated images, and then bring the indexes and detectors up to date."""
    from flobject_scale.labels import importing

    imported = importing.import_labels(work, given, _replace)
    update(work, *SEARCHABLE)
    return imported


def annotate(work: Work, task: str | None, sources: Sequence[str], every_frame: bool, dry_run: bool) -> "Annotated":
    """Label the corpus's frames, after indexing and training on the imported labels if that is still to be done."""
    from flobject_scale.labels.annotate import annotate

    if work.state.newest("labels") and not dry_run and not is_trained(work.catalogue, work.settings.features):
        index(work)
    return annotate(work, task, sources, every_frame=every_frame, dry_run=dry_run)


def discover(work: Work, sources: Sequence[str], every_frame: bool, dry_run: bool) -> "Discovered":
    """Find the objects in the corpus, after training a model if there is none. Then index them, and guess names."""
    from flobject_scale.objects.discovery import discover

    _require_frames(work)
    if not dry_run:
        update(work, "features")
        train_model(work, is_needed=True)
    discovered = discover(work, sources, every_frame=every_frame, dry_run=dry_run)
    if not dry_run:
        update(work, "object index", "guesses")
    return discovered


def track(work: Work, sources: Sequence[str], dry_run: bool) -> "Tracked":
    """Follow what moves in the corpus, after training a model if there is none. Then group and index the tracks."""
    from flobject_scale.tracks import stage
    from flobject_scale.tracks.grouping import group_tracks

    _require_frames(work)
    chosen = list(work.catalogue.chosen_sources(sources)) if sources else None
    stage.announce_training(work, dry_run=dry_run)
    if dry_run:
        return stage.track(work, chosen, dry_run=True)
    update(work, "features", "shots")
    stage.train_for_tracking(work)
    tracked = stage.track(work, chosen)
    group_tracks(work)
    update(work, "indexes", "object index", "guesses")  # a search by object needs the frames' index too
    return tracked


def compute(work: Work, function: UserFunction, sources: Sequence[str], dry_run: bool) -> computing.Computed:
    _require_frames(work)
    return computing.compute(work, function, sources, dry_run=dry_run)


def duplicates(work: Work, prefer: Sequence[str] | None = None) -> None:
    """Index the store, and find its duplicates. Of equal copies, one in the paths `prefer` is kept."""
    from flobject_scale.copies.duplicates.finding import find_duplicates

    _require_frames(work)
    update(work, "indexes", "probes")
    find_duplicates(work, prefer)


def _replace(work: Work, deleted: Sequence[Source], successors: Mapping[str, Source], first_new_serial: int) -> None:
    """Update the derived data when changed or upgraded files take the place of stored sources.

    Labels and rows about frames are handed on to the `successors`, which are by the old source's id, and then the
    `deleted` sources are forgotten. The new shards, from `first_new_serial` on, are encoded and indexed at once, so
    that no reader misses them.
    """
    hand_on_labels(work, successors, deleted)
    for table in DERIVED_TABLES:
        if table.is_by_frame:
            hand_on_rows(work, successors, table)
    forget(work, deleted)
    if 0 < first_new_serial < work.serial:  # there are new shards, in a store that had others before
        encode_frames(work, first_new_serial)
        index_shards(work, first_new_serial)


def _make_searchable(work: Work) -> None:
    """Index what a run has extracted so far. It learns no words, which would then depend on when this happens."""
    update_stored_weights(work)
    encode_lexicon(work)
    encode_frames(work)
    update_shots(work)
    update_indexes(work)


def _require_frames(work: Work) -> None:
    if not work.catalogue.total("usable"):
        raise FlobjectError(f"{work.folder.uri} has no usable frames; add some with `flobject extract`")
