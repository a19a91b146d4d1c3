"""The Python face of the commands. Each method loads only the libraries that it needs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.files.storage import absolute, storage_for
from flobject_scale.names import DEFAULT_CONTEXT, DEFAULT_MODEL, METHODS, MOVABLE, SHORTLIST
from flobject_scale.progress import Progress
from flobject_scale.settings import Choices, Settings, choices_from
from flobject_scale.store import log
from flobject_scale.store.folder import REPORT, Folder
from flobject_scale.store.reader import Reader

if TYPE_CHECKING:
    import numpy as np

    from flobject_scale.cluster.work import Work
    from flobject_scale.ingest.extract import Intake
    from flobject_scale.labels.annotate import Annotated
    from flobject_scale.labels.answers import ClassCount, Detected, Parse
    from flobject_scale.labels.importing import Imported
    from flobject_scale.labels.labelled_images import LabelledImages
    from flobject_scale.media.framing import Framing, Query
    from flobject_scale.motion.prediction import Prediction
    from flobject_scale.objects.analyzer import Analysis, Analyzer
    from flobject_scale.search.searcher import Hit, Searcher
    from flobject_scale.upkeep.compact import Compacted
    from flobject_scale.upkeep.repair import Damage
    from flobject_scale.upkeep.status import Status

Name = str | os.PathLike[str]
Names = Name | Iterable[Name]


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
    """A store in a folder or under an `s3://` prefix. One that does not exist is made by its first `run` or `extract`.

    Args:
        uri: where the store is.
        settings: such as `{"train.sweeps": 50}`. They win over `config`.
        config: a TOML file of settings.
        features: "classic" or "learned". Batch work changes an existing store over to it.
        workers: Ray actors for batch work; by default one for each CPU. 0 works in this process, without Ray.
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
    _labelled: LabelledImages | None = field(default=None, init=False, repr=False)

    def run(self, sources: Names, *, exclude: Names = (), retry_failed: bool = False) -> Intake:
        """Extract, index, train and report, doing only what is missing."""
        from flobject_scale import pipeline
        from flobject_scale.report.page import is_current

        with self._working(new=True) as work:
            intake = pipeline.run(work, _listed(sources), _listed(exclude), retry_failed)
        if not is_current(self.folder, self.reader.state()):
            self.progress.note(f"report: {self.report()}")
        return intake

    def extract(self, sources: Names, *, exclude: Names = (), retry_failed: bool = False) -> Intake:
        """Add the frames, flow and features of new and changed inputs."""
        from flobject_scale import pipeline

        with self._working(new=True) as work:
            return pipeline.extract(work, _listed(sources), _listed(exclude), retry_failed)

    def vocabulary(self) -> None:
        """Learn new words from the stored frames, and describe every frame with them."""
        from flobject_scale import pipeline

        with self._working(may_change="features") as work:
            pipeline.vocabulary(work)

    def train(self, model: str = DEFAULT_MODEL) -> None:
        """Train the model of that name on the corpus as it now stands.

        The store's `train` settings are those of the default model. Another model keeps its own, and one that is named
        after a method, "symmetric" or "lda", starts out with that method.
        """
        from flobject_scale import pipeline

        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", model):
            raise UsageError(f"{model!r} cannot name a model; use small letters, digits, - and _")
        if model == DEFAULT_MODEL:
            with self._working(may_change="train") as work:
                return pipeline.train(work, model, None)
        own = {name: value for name, value in self.choices.items() if name.startswith("train.")}
        others = replace(self, choices={name: value for name, value in self.choices.items() if name not in own})
        with others._working() as work:
            if work.state.newest(f"models/{model}"):
                base = self.analyzer(model).settings.flat(["train"])
            else:
                base = work.settings.flat(["train"]) | ({"train.method": model} if model in METHODS else {})
            return pipeline.train(work, model, Settings.of(base | own).train)

    def index(self, by: str | None = None) -> None:
        """Add the frames that an index lacks. By default it is the scene index. Runs keep every index current.

        `by` is "gist", "learned", "words", "flda" or "sift-pyramid".
        """
        from flobject_scale import pipeline

        with self._working() as work:
            pipeline.index(work, by)

    def import_labels(
        self,
        annotations: Name,
        images: Name,
        *,
        classes: Name | None = None,
        only: Name | None = None,
        synonyms: Name | None = None,
    ) -> Imported:
        """Add annotated images and their labels, and leave the store ready for `search`, `parse` and `detect`."""
        from flobject_scale import pipeline
        from flobject_scale.labels.formats.sets import AnnotatedSet

        texts = (os.fspath(name) if name else None for name in (classes, only, synonyms))
        with self._working(new=True) as work:
            return pipeline.import_labels(work, AnnotatedSet(os.fspath(annotations), os.fspath(images), *texts))

    def annotate(
        self, task: str = "parse", sources: Names = (), *, every_frame: bool = False, dry_run: bool = False
    ) -> Annotated:
        """Run "parse" or "detect" on a frame of each shot that is not done yet. `dry_run` only estimates the time."""
        from flobject_scale import pipeline

        with self._working() as work:
            return pipeline.annotate(work, task, _listed(sources), every_frame, dry_run)

    def compact(self) -> Compacted:
        """Join small files of frames, features, annotations and index into fewer, larger ones."""
        from flobject_scale import pipeline

        with self._working() as work:
            return pipeline.compact(work)

    def remove(self, sources: Names, *, undo: bool = False) -> list[str]:
        """Delete sources' rows, and keep them out of later runs; `undo` lets them in again. Returns their names."""
        from flobject_scale.pipeline import remove
        from flobject_scale.upkeep.remove import undo_remove

        as_it_is = {name: value for name, value in self.choices.items() if name not in ("features.set", MOVABLE)}
        with replace(self, choices=as_it_is)._working(local=True) as work:
            return (undo_remove if undo else remove)(work, _listed(sources))

    def verify(self) -> list[Damage]:
        """Check every file against its checksum, and mark the damaged ones for the next run to rebuild."""
        from flobject_scale.upkeep.repair import verify

        return verify(self.folder, self.progress)

    def status(self) -> Status:
        from flobject_scale.upkeep.status import status_of

        return self.reader.consistently(lambda state: status_of(self.folder, state))

    def report(self, out: Name | None = None) -> str:
        """Write the HTML report, by default into the store. Returns where it is."""
        from flobject_scale.report.page import render

        uri = absolute(out) if out else f"{self.folder.uri}/{REPORT}"
        if not uri.lower().endswith((".html", ".htm")):
            raise UsageError(f"{out} should name an .html file")
        page = self.reader.consistently(lambda state: render(self.folder, state, self.choices))
        storage_for(uri, self.folder.access).write(uri, page)
        return uri

    def export_pairs(self, out: Name, sources: Names = ()) -> int:
        """Write frame pairs and their dense flow into a folder. The store needs `extract.keep_pairs`."""
        from flobject_scale.motion.pairs import export_pairs

        target = Folder(absolute(out), self.folder.access)
        return self.reader.consistently(
            lambda state: export_pairs(self.folder, state, _listed(sources), target, self.progress)
        )

    def search(
        self,
        image: Query,
        k: int = 10,
        *,
        by: str | None = None,
        rerank: bool = False,
        shortlist: int = SHORTLIST,
        labels: Names = (),
        sources: Names = (),
        start: float | None = None,
        end: float | None = None,
    ) -> list[Hit]:
        """The `k` shots most like an image, best first. It is a path, a file's bytes or a uint8 RGB array.

        With `rerank`, the nearest `shortlist` shots, or `k` if that is more, are aligned and ordered by their fit.
        With `labels`, only labelled images and annotated shots that have all of those classes are searched.
        `sources` are files, folders or globs to search in, and `start` and `end` bound the seconds into each video.
        """
        from flobject_scale.media.framing import query_picture
        from flobject_scale.search.filters import among_of

        def read(state: log.State) -> list[Hit]:
            among = among_of(self.folder, state, _listed(labels), _listed(sources), start, end)
            picture = query_picture(image, self.searcher.settings(state))
            found = self.searcher.nearest(state, picture, max(k, shortlist) if rerank and k > 0 else k, by, among)
            return [each.hit for each in (self.searcher.reranked(state, picture, found) if rerank else found)[:k]]

        return self.reader.consistently(read)

    def parse(self, image: Query) -> Parse:
        """A class for every pixel, from the labels of similar scenes."""
        from flobject_scale.labels.answers import parse

        return self.reader.consistently(lambda state: parse(self.labelled(state), *self._framed(image, state)))

    def detect(
        self, image: Query, *, context: str = DEFAULT_CONTEXT, labels: Names = (), min_score: float = 0.0
    ) -> list[Detected]:
        """Scored boxes, best first, up to 20 for each class. `context` is "none", "scene" or "clusters"."""
        from flobject_scale.labels.answers import detect, known_classes

        def read(state: log.State) -> list[Detected]:
            wanted = known_classes(state, _listed(labels)) or state.classes
            found, _ = detect(self.labelled(state), *self._framed(image, state), context)
            return [each for each in found if each.label in wanted and each.score >= min_score]

        return self.reader.consistently(read)

    def labels(self) -> list[ClassCount]:
        """How many images, objects and annotated shots each class has."""
        from flobject_scale.labels.answers import class_counts

        return self.reader.consistently(lambda state: class_counts(self.folder, state))

    def having(self, labels: Names) -> list[dict[str, Any]]:
        """The labelled images and annotated shots with all of these classes: `source`, `time`, `start` and `end`."""
        from flobject_scale.labels.answers import shots_with

        shots = self.reader.consistently(lambda state: shots_with(self.folder, state, _listed(labels)))
        return shots.rename_columns({"shot_start": "start", "shot_end": "end"}).to_pylist()

    def settings(self) -> Settings:
        """Those in force: the store's own, and the caller's for the rest."""
        return Settings.in_force(self.reader.state().settings, self.choices)

    def labelled(self, state: log.State) -> LabelledImages:
        """Kept for as long as the store does not change."""
        from flobject_scale.labels.labelled_images import LabelledImages

        if self._labelled is None or self._labelled.state is not state:
            self._labelled = LabelledImages(self.searcher, state)
        return self._labelled

    def _framed(self, image: Query, state: log.State) -> tuple[np.ndarray, Framing]:
        from flobject_scale.media.framing import framed, read_picture

        settings = self.searcher.settings(state)
        return framed(read_picture(image, settings), settings)

    def motion(self, image: Query, k: int = 5, *, by: str | None = None) -> Prediction:
        """Up to `k` plausible motion fields for a still, each carried over from another video."""
        from flobject_scale.media.framing import as_scene, read_picture
        from flobject_scale.motion.prediction import Prediction, find_donors

        def read(state: log.State) -> Prediction:
            settings = self.searcher.settings(state)
            whole = read_picture(image, settings)
            picture, framing = as_scene(whole, image, settings)
            return Prediction(whole, framing, find_donors(self.searcher, state, picture, k, by))

        return self.reader.consistently(read)

    def analyzer(self, model: str = DEFAULT_MODEL) -> Analyzer:
        """A trained model with its vocabulary. It analyses images, and can be saved as one file."""
        from flobject_scale.objects.analyzer import Analyzer

        def read(state: log.State) -> Analyzer:
            if not (file := state.newest(f"models/{model}")):
                option = f" --model {model}" * (model != DEFAULT_MODEL)
                raise FlobjectError(
                    f"there is no model named {model}; train it with `flobject train{option} --store {self.folder.uri}`"
                )
            return Analyzer.from_bytes(self.folder.fetch(file), self.choices).beside(self.searcher.settings(state))

        return self.reader.consistently(read)

    def analyze(self, image: Query, model: str = DEFAULT_MODEL) -> Analysis:
        """Objectness, topics and descriptor of a still picture. For many pictures, keep the `analyzer`."""
        return self.analyzer(model).analyze(image)

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.folder)

    @cached_property
    def searcher(self) -> Searcher:
        from flobject_scale.search.searcher import Searcher

        return Searcher(self.folder, self.choices, self.progress)

    def _working(self, *, new: bool = False, local: bool = False, may_change: str = "") -> AbstractContextManager[Work]:
        from flobject_scale.upkeep.opening import working

        if not new:
            self.reader.state()
        workers, address = (0, None) if local else (self.workers, self.address)
        return working(
            self.folder, self.choices, self.progress, workers=workers, address=address, may_change=may_change
        )


def _listed(names: Names) -> list[str]:
    return [os.fspath(name) for name in ([names] if isinstance(names, str | os.PathLike) else names)]
