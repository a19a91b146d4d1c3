"""The Python face of the commands. Each method loads only the libraries that it needs."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack

from flobject_scale.arguments import Filters, PathName, PathNames, SearchOptions, checked_filters, listed, optional_path
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.files.storage import absolute
from flobject_scale.names import DEFAULT_MODEL, LIKELY_SCORE, MOVABLE, TrackFormat
from flobject_scale.progress import Progress
from flobject_scale.settings import FUNCTIONS, Choices, Settings, choices_from
from flobject_scale.store.folder import Folder
from flobject_scale.store.reader import Reader

if TYPE_CHECKING:
    from flobject_scale.api.dataset import Dataset
    from flobject_scale.columns.computing import Computed
    from flobject_scale.copies.duplicates.listing import Duplicate
    from flobject_scale.copies.matching.match import Match
    from flobject_scale.encoders.text_index import TextCost
    from flobject_scale.export.coco import Exported
    from flobject_scale.export.funnel import Step
    from flobject_scale.export.outcome import ExportedClips
    from flobject_scale.export.tracks import ExportedTracks
    from flobject_scale.ingest.tally import Intake
    from flobject_scale.labels.annotate import Annotated
    from flobject_scale.labels.answers import ClassCount, Detected, Parse
    from flobject_scale.labels.importing import Imported
    from flobject_scale.labels.labelled_images import LabelledImages
    from flobject_scale.media.framing import Query
    from flobject_scale.motion.clips.inserting import Insertion
    from flobject_scale.motion.prediction import Prediction
    from flobject_scale.objects.analyzer import Analysis, Analyzer
    from flobject_scale.objects.discovery import Discovered
    from flobject_scale.objects.groups import Group
    from flobject_scale.search.searcher import Hit, Searcher
    from flobject_scale.shots.choosing import Shot
    from flobject_scale.shots.events import Event
    from flobject_scale.stages.work import Work
    from flobject_scale.store.catalogue import Catalogue
    from flobject_scale.tracks.counting import Count
    from flobject_scale.tracks.listing import Track
    from flobject_scale.tracks.stage import Tracked
    from flobject_scale.upkeep.compact import Compacted
    from flobject_scale.upkeep.relocate import Relocated
    from flobject_scale.upkeep.repair import Damage
    from flobject_scale.upkeep.status import Status

Result = TypeVar("Result")
Function = str | Callable[..., Any]  # "FILE.py:NAME", "MODULE:NAME", or the function or class itself


def open_store(
    uri: str | os.PathLike[str],
    *,
    settings: Choices | None = None,
    config: str | Path | None = None,
    features: str | None = None,
    workers: int | None = None,
    address: str | None = None,
    quiet: bool = False,
) -> Store:
    """Return the store in a folder or under a bucket's prefix. A new one is made by its first `run` or `extract`.

    Args:
        uri: where the store is.
        settings: such as `{"train.sweeps": 50}`. They win over `config`.
        config: a TOML file of settings.
        features: "learned", the default for a new store, or "classic". Batch work changes an existing store over to it.
        workers: Ray actors for batch work; by default one for each CPU, if the work repays their start.
            0 works in this process, without Ray.
        address: a Ray cluster to use in place of an embedded one.
        quiet: write no progress to stderr.
    """
    choices = choices_from(config, settings or {}, {"features.set": str(features)} if features else {})
    return Store(Folder(absolute(uri), Settings.of(choices).store), choices, workers, address, Progress(quiet))


@dataclass
class Store:
    """Made by `open_store`. Expected failures raise a `FlobjectError` that names cause and cure."""

    folder: Folder
    choices: Choices
    workers: int | None
    address: str | None
    progress: Progress
    _searcher: Searcher | None = field(default=None, init=False, repr=False)
    _labelled: LabelledImages | None = field(default=None, init=False, repr=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False, repr=False)

    def run(
        self,
        sources: PathNames = (),
        *,
        exclude: PathNames = (),
        retry_failed: bool = False,
        refresh: bool = False,
        by: str | None = None,
        columns: Function | Iterable[Function] = (),
    ) -> Intake:
        """Extract, index, train and report, doing only what is missing.

        `refresh` extracts again what an older extractor made: among `sources`, or with none, in the whole store.
        `by` asks for one more index, such as "text".
        `columns` are functions to keep current, as by `compute`, beside those of the setting `columns.functions`.
        """
        from flobject_scale import pipeline
        from flobject_scale.columns.computing import load_functions
        from flobject_scale.upkeep.lost_frames import drop_salvaged

        if isinstance(columns, str) or callable(columns):
            columns = [columns]
        # Only the caller's own choices count here. The settings in force include what the store's log says.
        functions = load_functions([*self.choices.get(FUNCTIONS, ()), *columns])
        request = pipeline.ExtractRequest(listed(sources), listed(exclude), retry_failed, refresh)
        with self._working("run", new=True, new_index=by) as work:
            drop_salvaged(work)
            intake = pipeline.run(work, request, functions)
        self._refresh_report()
        return intake

    def extract(
        self, sources: PathNames = (), *, exclude: PathNames = (), retry_failed: bool = False, refresh: bool = False
    ) -> Intake:
        """Add the frames, shots, flow and features of new and changed inputs."""
        from flobject_scale import pipeline
        from flobject_scale.upkeep.lost_frames import drop_salvaged

        with self._working("extract", new=True) as work:
            drop_salvaged(work)
            return pipeline.extract(
                work, pipeline.ExtractRequest(listed(sources), listed(exclude), retry_failed, refresh)
            )

    def vocabulary(self) -> None:
        """Learn new words from the stored frames, and describe every frame with them."""
        from flobject_scale import pipeline

        with self._working("vocabulary", may_change="features") as work:
            pipeline.vocabulary(work)

    def train(self, model: str = DEFAULT_MODEL) -> None:
        """Train the model of that name on the corpus as it now stands.

        The store's `train` settings are those of the default model. Another model keeps its own, and one that is named
        after a method, "symmetric" or "lda", starts out with that method.
        """
        from flobject_scale import pipeline
        from flobject_scale.objects.training.driver import check_name, settings_for

        check_name(model)
        if model == DEFAULT_MODEL:
            with self._working("train", may_change="train") as work:
                return pipeline.train(work, model, None)
        # Keep these out of the store's own settings, which are the default model's.
        training_choices = {name: value for name, value in self.choices.items() if name.startswith("train.")}
        with self._without(*training_choices)._working("train") as work:
            return pipeline.train(work, model, settings_for(work, model, training_choices))

    def index(self, by: str | None = None, *, drop: bool = False) -> None:
        """Build the index of an encoder, by default the scene's, or `drop` it. Runs keep every index current.

        `by` is "gist", "learned", "words", "flda", "sift-pyramid" or "text".
        """
        from flobject_scale import pipeline

        if drop:
            with self._working(local=True, dropped_index=by) as work:
                pipeline.drop_index(work, by)
            return
        if by == "text":
            cost = self.text_cost()
            if cost.frames:
                self.progress.note(f"index by text: {cost}")
        with self._working("index", new_index=by) as work:
            pipeline.index(work, by)

    def text_cost(self) -> TextCost:
        """Estimate what the index by text still needs, with the default model. It downloads and writes nothing."""
        from flobject_scale.encoders.text_index import text_cost

        return self.reader.consistently(lambda catalogue: text_cost(catalogue, self.choices.get("features.text_model")))

    def import_labels(
        self,
        annotations: PathName,
        images: PathName,
        *,
        classes: PathName | None = None,
        only: PathName | None = None,
        synonyms: PathName | None = None,
    ) -> Imported:
        """Add annotated images and their labels, and leave the store ready for `search`, `parse` and `detect`."""
        from flobject_scale import pipeline
        from flobject_scale.labels.formats.sets import AnnotatedSet

        optional_files = map(optional_path, (classes, only, synonyms))
        with self._working("import-labels", new=True) as work:
            return pipeline.import_labels(
                work, AnnotatedSet(os.fspath(annotations), os.fspath(images), *optional_files)
            )

    def annotate(
        self, task: str | None = None, sources: PathNames = (), *, every_frame: bool = False, dry_run: bool = False
    ) -> Annotated:
        """Run "parse" or "detect" on a frame of each shot that is not done yet. `dry_run` only estimates the time.

        By default the task is "parse" if whole scenes are labelled, and else "detect". It replaces the other's results.
        """
        from flobject_scale import pipeline

        with self._working("" if dry_run else "annotate") as work:
            return pipeline.annotate(work, task, listed(sources), every_frame, dry_run)

    def drop_annotations(self, sources: PathNames = ()) -> int:
        """Delete what `annotate` found, in some sources or in all, and return for how many frames."""
        from flobject_scale.labels.annotate import drop_annotations

        with self._editing() as work:
            return drop_annotations(work, listed(sources))

    def compute(self, function: Function, sources: PathNames = (), *, dry_run: bool = False) -> Computed:
        """Run your own function over the frames that it has not seen yet, and keep its values as a column.

        The function is "FILE.py:NAME", "MODULE:NAME" or the object itself; see `flobject_scale.column`.
        `dry_run` only tries it on one frame, and estimates the time.
        """
        from flobject_scale import pipeline
        from flobject_scale.columns.loading import load_function

        loaded = load_function(function)
        with self._working("" if dry_run else "compute") as work:
            return pipeline.compute(work, loaded, listed(sources), dry_run)

    def drop_column(self, name: str, sources: PathNames = ()) -> int:
        """Delete the values of the function of that name, in some sources or all, and return for how many frames."""
        from flobject_scale.columns.computing import drop_column

        with self._editing() as work:
            return drop_column(work, name, listed(sources))

    def discover(self, sources: PathNames = (), *, every_frame: bool = False, dry_run: bool = False) -> Discovered:
        """Find and group the objects of a frame of each shot that is not done yet. `dry_run` only estimates."""
        from flobject_scale import pipeline

        with self._working("" if dry_run else "discover") as work:
            discovered = pipeline.discover(work, listed(sources), every_frame, dry_run)
        if not dry_run:
            self._refresh_report()
        return discovered

    def track(self, sources: PathNames = (), *, dry_run: bool = False) -> Tracked:
        """Follow each moving thing through the events that are not done yet. `dry_run` only estimates the time."""
        from flobject_scale import pipeline

        with self._working("" if dry_run else "track") as work:
            tracked = pipeline.track(work, listed(sources), dry_run)
        if not dry_run:
            self._refresh_report()
        return tracked

    def tracks(
        self, *, zone: Sequence[float] | None = None, min_score: float = LIKELY_SCORE, **filters: Unpack[Filters]
    ) -> list[Track]:
        """Return the tracks, by source and time. With a `zone` (x, y, width, height), only those that enter it."""
        from flobject_scale.tracks.listing import list_tracks

        access = self.settings().source
        filters = checked_filters(filters)
        return self.reader.consistently(lambda catalogue: list_tracks(catalogue, filters, access, zone, min_score))

    def count_crossings(
        self, line: Sequence[float], *, min_score: float = LIKELY_SCORE, **filters: Unpack[Filters]
    ) -> list[Count]:
        """Count the tracks that cross a `line` (x1, y1, x2, y2), by source, direction and group."""
        from flobject_scale.tracks.counting import count_crossings

        access = self.settings().source
        filters = checked_filters(filters)
        return self.reader.consistently(lambda catalogue: count_crossings(catalogue, filters, access, line, min_score))

    def export_tracks(
        self,
        out: PathName,
        format: TrackFormat = "mot",
        *,
        zone: Sequence[float] | None = None,
        min_score: float = LIKELY_SCORE,
        **filters: Unpack[Filters],
    ) -> ExportedTracks:
        """Write the tracks into a folder: as MOT lines, DAVIS masks, COCO video instances, or drawn on the videos."""
        from flobject_scale.export.tracks import export_tracks

        target = Folder(absolute(out), self.folder.access)
        filters = checked_filters(filters)
        return export_tracks(
            self.reader.catalogue(), self.settings(), target, format, filters, min_score, zone, self.progress
        )

    def groups(self) -> list[Group]:
        """Return the groups of discovered objects and tracks, largest first."""
        from flobject_scale.objects.groups import list_groups

        return self.reader.consistently(list_groups)

    def edit_groups(self, ids: int | Iterable[int], *, name: str | None = None, hidden: bool | None = None) -> None:
        """Give groups a name, which `labels=` then takes, or leave them out of searches, exports and the report."""
        from flobject_scale.objects.groups import edit_groups

        with self._editing() as work:
            edit_groups(work, list(ids) if isinstance(ids, Iterable) else [ids], name, hidden)
        self._refresh_report()

    def export_objects(
        self,
        out: PathName,
        sources: PathNames = (),
        *,
        labels: str | Iterable[str] = (),
        min_score: float = LIKELY_SCORE,
        full_size: bool = False,
        from_tracks: bool = False,
        polygons: bool = False,
    ) -> Exported:
        """Write the discovered objects into a folder as pictures and COCO instances, of any of `labels` if given.

        `from_tracks` takes the objects and their masks from `track`. `polygons` writes outlines, and not run lengths.
        """
        from flobject_scale.export.coco import export_objects

        export = partial(
            export_objects,
            sources=listed(sources),
            labels=listed(labels),
            min_score=min_score,
            full_size=full_size,
            from_tracks=from_tracks,
            polygons=polygons,
        )
        target = Folder(absolute(out), self.folder.access)
        return self.reader.consistently(lambda catalogue: export(catalogue, self.settings(), target, self.progress))

    def compact(self) -> Compacted:
        """Join small files of frames, features, annotations and index into fewer, larger ones."""
        from flobject_scale.upkeep.compact import compact

        with self._working("compact") as work:
            return compact(work)

    def remove(
        self,
        sources: PathNames = (),
        *,
        only_these: bool = False,
        all_names: bool = False,
        gone: bool = False,
        with_labels: bool = False,
        undo: bool = False,
        dry_run: bool = False,
    ) -> list[str]:
        """Delete sources' rows, keep them out of later runs under any name, and return their names.

        If a content has names that were not given, it raises and changes nothing, unless one of the first two options
        says what is meant.

        Args:
            sources: files, folders or globs.
            only_these: forget these names and keep them out. A content stays under any other names that it has.
            all_names: remove each content under all of its names.
            gone: take only those whose files are no longer there, and keep nothing out.
            with_labels: let `gone` take labelled pictures too.
            undo: let later runs take removed sources again.
            dry_run: return the same names, and change nothing.
        """
        from flobject_scale.upkeep.removal import RemovalRequest, plan_removal
        from flobject_scale.upkeep.remove import remove

        request = RemovalRequest(listed(sources), undo, gone, only_these, all_names, with_labels)
        plan = partial(plan_removal, request=request, access=self.settings().source)
        # Opening a store for work can upgrade or repair it, which a dry run or a refusal must not.
        catalogue, removal = self.reader.consistently(lambda catalogue: (catalogue, plan(catalogue)))
        if dry_run:
            if not undo:
                removal.notes.append(removal.summary(catalogue))
        else:
            with self._editing(local=removal.is_small) as work:
                if work.state.length != catalogue.state.length:  # the store has changed since the plan
                    removal = plan(work.catalogue)
                remove(work, removal)
        for note in removal.notes:
            self.progress.note(note)
        return removal.names

    def relocate(self, old: PathName, new: PathName, *, check: bool = True) -> Relocated:
        """Point the store at a file, folder or prefix that has moved.

        A file whose times or ETag have changed is read, to compare its content. Without `check`, its size has to do.
        """
        from flobject_scale.upkeep.relocate import relocate

        with self._editing() as work:
            return relocate(work, os.fspath(old), os.fspath(new), check=check)

    def verify(self) -> list[Damage]:
        """Check every file against its checksum, and mark the damaged ones for the next run to rebuild."""
        from flobject_scale.upkeep.node_check import check_reading_node
        from flobject_scale.upkeep.opening import pool_of
        from flobject_scale.upkeep.repair import verify

        check = partial(check_reading_node, self.folder)
        with pool_of(self.workers, self.address, self.settings(), self.progress, lambda: check) as pool:
            return verify(self.folder, self.progress, pool)

    def status(self, *, check: bool = False) -> Status:
        """Return what the store holds. `check` looks at each source's path; otherwise `gone` is what runs saw."""
        from flobject_scale.upkeep.status import status_of

        access = self.settings().source if check else None
        return self.reader.consistently(lambda catalogue: status_of(catalogue, access))

    def report(self, out: PathName | None = None) -> str:
        """Write the HTML report, by default into the store. Returns where it is."""
        from flobject_scale.report.page import write_report

        return write_report(self.reader, self.folder, optional_path(out), self.choices)

    def export_pairs(self, out: PathName, sources: PathNames = ()) -> int:
        """Write frame pairs and their dense flow into a folder. The store needs `extract.keep_pairs`."""
        from flobject_scale.export.pairs import export_pairs

        target = Folder(absolute(out), self.folder.access)
        return self.reader.consistently(
            lambda catalogue: export_pairs(catalogue, listed(sources), target, self.progress)
        )

    def shots(self, **filters: Unpack[Filters]) -> list[Shot]:
        """Return whole shots, by source and time.

        `sources` are files, folders or globs, `labels` are classes that must all be there, and `start` and `end` bound
        the seconds into each video. `min_duration`, `max_duration`, `min_motion` and `max_motion` bound those figures.
        A shot must have all of `flags` and none of `without_flags`, such as "static", "rigid" or "blurred".
        `without_repeats` leaves out what `duplicates` has found in a better source. `where` is an expression on stored
        or computed columns, such as "greenness > 60 and duration < 8"; a shot has the mean of its frames' numbers.
        """
        return list(self.iter_shots(**filters))

    def iter_shots(self, **filters: Unpack[Filters]) -> Iterator[Shot]:
        """Return the same as `shots`, but one at a time, for a corpus with millions."""
        from flobject_scale.shots.choosing import ShotChooser, as_shots, sorted_shots

        access = self.settings().source
        filters = checked_filters(filters)

        def read(catalogue: Catalogue) -> Iterator[Shot]:
            return as_shots(catalogue, sorted_shots(catalogue, ShotChooser(catalogue, filters, access).all()))

        return self.reader.consistently(read)

    def events(
        self, *, zone: Sequence[float] | None = None, margin: float = 0, **filters: Unpack[Filters]
    ) -> list[Event]:
        """Return the spans in which something moves on its own, by source and time.

        With a `zone` (x, y, width, height), only movement there counts. `margin` adds seconds on each side, as for
        clips. The filters are those of `shots`, but the limits on time and duration apply to each event.
        """
        from flobject_scale.shots.events import list_events

        access = self.settings().source
        filters = checked_filters(filters)
        return self.reader.consistently(lambda catalogue: list_events(catalogue, filters, access, zone, margin))

    def dataset(
        self,
        rows: Literal["frames", "shots"] = "frames",
        *,
        columns: str | Iterable[str] | None = None,
        **filters: Unpack[Filters],
    ) -> Dataset:
        """Return the frames or shots that pass the filters, with their computed columns, for Arrow, DuckDB or Ray Data.

        `columns` chooses others: any that `where` knows and, for frames, the JPEG `image` and its `flow`. Blank frames
        are left out. For frames, `where` goes by each one's own values.
        """
        from flobject_scale.api.dataset import frames_dataset, shots_dataset

        names = None if columns is None else listed(columns)
        filters = checked_filters(filters)
        if rows == "frames":
            return self.reader.consistently(lambda catalogue: frames_dataset(catalogue, names, filters))
        if rows == "shots":
            return self.reader.consistently(
                lambda catalogue: shots_dataset(catalogue, names, filters, self.settings().source)
            )
        raise UsageError(f'a dataset\'s rows are "frames" or "shots", not {rows!r}')

    def export_clips(
        self, out: PathName, shots: Iterable[Shot | Event | Hit] | None = None, **options: Any
    ) -> ExportedClips:
        """Write the shots that pass the filters, or windows of them, into a folder with `manifest.parquet`.

        It takes the filters of `shots`, and the options of `flobject export clips` by their names, such as `clean`,
        `window`, `size` and `fps`. Called again with the same, it leaves what a fresh export would. `shots` are shots,
        events or hits to add in place of the store's shots.
        """
        from flobject_scale.api.clips import export_selection, request_for

        return export_selection(self, out, *request_for(shots, options))

    def count_clips(self, shots: Iterable[Shot | Event | Hit] | None = None, **options: Any) -> list[Step]:
        """Return how many clips and hours each filter of that `export_clips` would remove. It writes nothing."""
        from flobject_scale.api.clips import funnel_of, request_for

        return funnel_of(self, *request_for(shots, options)).steps

    def samples(
        self,
        size: tuple[int, int] = (224, 224),
        *,
        window: int | None = None,
        stride: int | None = None,
        seed: int | None = None,
        part: int = 0,
        parts: int = 1,
        **filters: Unpack[Filters],
    ) -> Iterator[dict[str, Any]]:
        """Return an iterator over the frames that are not blank, with their flow, at one height and width.

        Each is a dict of `frame_id`, `image`, `flow`, `has_flow` and `gap`. A `seed` shuffles them. Readers that give
        the same seed and `parts`, and each another `part`, get every frame once between them. `where` goes by each
        frame's own values.

        With `window`, a sample is that many consecutive stored frames of one shot, with their `time`, and the filters
        judge it as a whole. One starts every `stride` frames; by default they do not overlap.
        """
        from flobject_scale.export.samples import chosen_windows, stored_samples, window_samples
        from flobject_scale.search.frame_choice import FrameChoice

        catalogue = self.reader.catalogue()
        if window is not None:
            stride = window if stride is None else stride
            windows = chosen_windows(catalogue, checked_filters(filters), self.settings().source, window, stride)
            return window_samples(catalogue, windows, window, size, seed, part, parts)
        if stride is not None:
            raise UsageError("`stride` is for samples with a `window`")
        return stored_samples(catalogue, FrameChoice(catalogue, filters), size, seed, part, parts)

    def search(
        self,
        image: Query | None = None,
        k: int = SearchOptions.k,
        *,
        text: str | None = None,
        box: Sequence[float] | None = None,
        object_id: str | None = None,
        by: str | None = None,
        rerank: bool = False,
        shortlist: int | None = None,
        min_score: float | None = None,
        **filters: Unpack[Filters],
    ) -> list[Hit]:
        """Return the `k` best shots for an image, for a `text`, or for an object, best first.

        An image is a path, a file's bytes or a uint8 RGB array. With `rerank`, its nearest `shortlist` shots (20), or
        `k` if that is more, are aligned and ordered by their fit.
        A text's hits need a `min_score` of 0.5 unless another is given, so there are none if nothing fits. The
        list's `closest` then says what came closest.
        An object is a `box` of the image (x, y, width, height), or the `object_id` of a discovered one or a track. Its
        hits have a `box` too, and `rerank` looks at all of the `shortlist`'s pictures (32) even where stored objects
        would do. A text or an object can also find tracks, whose hits have a `track_id`.
        The filters are those of `shots`. Stills pass none that is about time, duration, motion or flags.
        """
        from flobject_scale.api.queries import Search

        search = Search(
            image=image,
            text=text,
            box=box,
            object_id=object_id,
            k=k,
            by=by,
            rerank=rerank,
            shortlist=shortlist,
            min_score=min_score,
        )
        filters = checked_filters(filters)
        return self.searching(lambda searcher: search.hits(searcher, filters), is_short=search.is_short)

    def search_many(self, queries: Iterable[Mapping[str, Any]], **options: Any) -> Iterator[list[Hit] | FlobjectError]:
        """Yield the hits of each query, in order. The store's workers share the queries, if they are many.

        A query holds keywords of `search`, such as `{"text": "a dog"}`, and `options` are those that all share. A
        picture that cannot be read, or an unknown object, gives its error in place of hits.
        """
        from flobject_scale.api.query_batches import search_many

        return search_many(self, queries, options)

    def match(self, query: Query, *, sources: PathNames = ()) -> list[Match]:
        """Return where a clip or a picture is from, best first, or nothing. It is a path, bytes or an array."""
        from flobject_scale.copies.matching.match import match
        from flobject_scale.search.filters import FrameFilter

        def read(searcher: Searcher) -> list[Match]:
            allowed = FrameFilter.of(searcher.catalogue, {"sources": sources})
            return match(searcher, query, allowed)

        return self.searching(read)

    def duplicates(
        self, sources: PathNames = (), *, against: PathNames = (), prefer: PathNames = ()
    ) -> list[Duplicate]:
        """Compare what is new with the rest, and return the spans that sources share.

        With `sources`, only pairs with a side among them are returned, and with `against`, only if the other is there.
        Among copies that are equally good, the one to keep is from the files, folders or globs of `prefer`.
        """
        from flobject_scale import pipeline
        from flobject_scale.copies.duplicates.listing import listed_pairs

        preferred = list(map(absolute, listed(prefer)))  # later runs go by them too, from any folder
        with self._working("duplicates") as work:
            # Refuse a mistyped path now, and not after the long comparison.
            work.catalogue.matching([*listed(sources), *listed(against), *preferred])
            pipeline.duplicates(work, preferred)
        access = work.settings.source
        return self.reader.consistently(
            lambda catalogue: list(listed_pairs(catalogue, listed(sources), listed(against), access))
        )

    def parse(self, image: Query) -> Parse:
        """Return a class for every pixel, from the labels of similar scenes."""
        from flobject_scale.labels.answers import parse_image

        return self.searching(lambda searcher: parse_image(self.labelled(searcher), image))

    def detect(
        self, image: Query, *, context: str | None = None, labels: str | Iterable[str] = (), min_score: float = 0.0
    ) -> list[Detected]:
        """Return scored boxes, best first, up to 20 for each class.

        `context` is "none", "scene" or "clusters"; by default the last with classic features, and else the first.
        """
        from flobject_scale.labels.answers import detect_image

        return self.searching(
            lambda searcher: detect_image(self.labelled(searcher), image, context, listed(labels), min_score)
        )

    def labels(self) -> list[ClassCount]:
        """Return how many images, objects and annotated shots each class has."""
        from flobject_scale.labels.answers import class_counts

        return self.reader.consistently(class_counts)

    def having(self, labels: str | Iterable[str]) -> list[dict[str, Any]]:
        """Return labelled images and annotated shots with all these classes: `source`, `time`, `start`, `end`, `by`."""
        from flobject_scale.labels.answers import places_with

        return self.reader.consistently(lambda catalogue: places_with(catalogue, listed(labels)))

    def motion(self, image: Query, k: int = 5, *, by: str | None = None) -> Prediction:
        """Return up to `k` ways in which a still's objects, its scene and the camera may move, likeliest first."""
        from flobject_scale.motion.predicting import Predictor

        return self.searching(lambda searcher: Predictor(searcher, self.choices, by).predict(image, k))

    def insertion(self, image: Query, *, by: str | None = None) -> Insertion | None:
        """Return a clip in which a moving thing from a similar scene enters a still, or None if no thing fits."""
        from flobject_scale.motion.clips.inserting import find_insertion

        analyzer = self.analyzer()
        return self.searching(lambda searcher: find_insertion(searcher, analyzer, image, by))

    def analyzer(self, model: str = DEFAULT_MODEL) -> Analyzer:
        """Return a trained model with its vocabulary. It analyses images, and can be saved as one file."""
        from flobject_scale.objects.analyzer import stored_analyzer

        return self.reader.consistently(lambda catalogue: stored_analyzer(catalogue, self.choices, model))

    def analyze(self, image: Query, model: str = DEFAULT_MODEL) -> Analysis:
        """Return the objects, objectness, topics and descriptor of a still picture. For many, keep the `analyzer`."""
        return self.analyzer(model).analyze(image)

    def settings(self) -> Settings:
        """Return the settings in force: the store's own, and the caller's for the rest."""
        return Settings.in_force(self.reader.state().settings, self.choices)

    @cached_property
    def reader(self) -> Reader:
        """The reader that gives the store's latest commit."""
        return Reader(self.folder)

    def searching(self, read: Callable[[Searcher], Result], *, is_short: bool = False) -> Result:
        """Call `read` with a searcher of the current commit. The searcher is reused until the store changes.

        A read that `is_short` starts at once, and is made again if the store turns out to have changed.
        """
        from flobject_scale.cluster.blas import one_blas_thread
        from flobject_scale.search.searcher import Searcher

        def through_searcher(catalogue: Catalogue) -> Result:
            with self._lock:
                if self._searcher is None or self._searcher.catalogue is not catalogue:
                    previous = self._searcher  # the new one takes over what it has loaded
                    self._searcher = Searcher(catalogue, self.choices, self.progress, previous)
                searcher = self._searcher
            with one_blas_thread():
                return read(searcher)

        return (self.reader.optimistically if is_short else self.reader.consistently)(through_searcher)

    def labelled(self, searcher: Searcher) -> LabelledImages:
        """Return the labelled images of a searcher's commit. They are reused for as long as that searcher is."""
        from flobject_scale.labels.labelled_images import LabelledImages

        labelled = self._labelled  # read once, as another thread may replace it
        if labelled is None or labelled.searcher is not searcher:
            labelled = LabelledImages(searcher)
            self._labelled = labelled
        return labelled

    def _refresh_report(self) -> None:
        """Write the store's report again if it is out of date."""
        from flobject_scale.report.page import is_current

        if not is_current(self.folder, self.reader.state()):
            self.progress.note(f"report: {self.report()}")

    def _editing(self, *, local: bool = True) -> AbstractContextManager[Work]:
        """Open the store for a change such as a removal, by default in this process.

        Such a change encodes nothing, so the caller's choices of features and models are left out, and not remembered.
        """
        return self._without("features.set", *MOVABLE)._working(local=local)

    def _without(self, *settings: str) -> Store:
        """Return a handle on the same store that lacks the caller's choices of these settings."""
        return replace(self, choices={name: value for name, value in self.choices.items() if name not in settings})

    @contextmanager
    def _working(self, command: str = "", *, local: bool = False, **options: Any) -> Iterator[Work]:
        """Open the store for batch work, and keep its report true to how that work ends.

        `command` is the name that the log records; a dry run has none. `local` works in this process, without Ray.
        The other options are those of `upkeep.opening.working`.
        """
        from flobject_scale.report.page import keeping_current
        from flobject_scale.upkeep.opening import working

        options |= {"workers": 0} if local else {"workers": self.workers, "address": self.address}
        with (
            keeping_current(self.reader, self.folder, self.choices, self.progress, command) as on_claim,
            working(
                self.folder, self.choices, self.progress, command=command, when_claimed=on_claim, **options
            ) as work,
        ):
            yield work
