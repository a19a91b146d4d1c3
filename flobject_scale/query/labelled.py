"""The labelled images of a store, and what they say about another picture."""

from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np

from flobject_scale.analysis.describing import tokens_of
from flobject_scale.errors import FlobjectError
from flobject_scale.media import jpeg
from flobject_scale.query.search import Among, Hit, Neighbour, Searcher
from flobject_scale.store import tables
from flobject_scale.store.labels import Labels, class_positions, labelled_images, labels_recipe, objects_of
from flobject_scale.store.log import State
from flobject_scale.store.tokens import LABELLED, Shelf
from flobject_scale.vision.picture import resized, scaled

if TYPE_CHECKING:
    from flobject_scale.context.appearance import Appearance
    from flobject_scale.context.detection import Detections
    from flobject_scale.context.patch_labels import Probe
    from flobject_scale.context.transfer import Vote

PARSE_NEIGHBOURS = 85
PATCH_NEIGHBOURS = 30
DETECT_NEIGHBOURS = 50
_PATCH_PARSE_SIDE = 256
_PRIOR_SIDE, _PRIOR_IMAGES = 32, 1000
_VOTERS_SHOWN = 9


class Parsed(NamedTuple):
    """On the working picture's pixels."""

    classes: np.ndarray  # uint16 ids
    confidence: np.ndarray  # float32: the chosen class's share of the votes
    voters: list[Hit]  # the neighbours that counted most; each one's score is its share of the say


class _Poll(NamedTuple):
    """What either feature set brings to the one Markov random field."""

    picture: np.ndarray  # at the size of the costs
    costs: np.ndarray
    smoothness: float
    neighbours: list[Neighbour]
    says: np.ndarray  # each neighbour's share


@dataclass
class LabelledImages:
    searcher: Searcher
    state: State

    def __post_init__(self) -> None:
        self.table = labelled_images(self.searcher.folder, self.state)
        if not len(self.table):
            uri = self.searcher.folder.uri
            raise FlobjectError(f"this store has no labels; add some with `flobject import-labels ... --store {uri}`")
        self.names = {number: name for name, number in sorted(self.state.classes.items(), key=lambda item: item[1])}
        self.settings, self._positions = self.searcher.settings(self.state), class_positions(self.state.classes)
        self._rows = {source: row for row, source in enumerate(self.table["source"].to_pylist())}

    def row(self, source: str) -> dict[str, Any]:
        return self.table.slice(self._rows[source], 1).to_pylist()[0]

    def twins(self, source: str, content_hash: int) -> list[str]:
        """The labelled images that are this very one, by name or by content."""
        same = np.flatnonzero(self.table["content_hash"].to_numpy() == content_hash)
        return [source, *self.table["source"].take(same).to_pylist()]

    def neighbours(self, picture: np.ndarray, k: int, without: Collection[str] = ()) -> list[Neighbour]:
        found = self.searcher.nearest(
            self.state, picture, k, among=Among(sources=self.table["source"], without=without)
        )
        if not found:
            raise FlobjectError("there is no other labelled image to learn from; import more labels")
        return found

    def neighbours_either_way(
        self, picture: np.ndarray, k: int, without: Collection[str] = ()
    ) -> tuple[list[Neighbour], list[int]]:
        """Among the images and their mirror images. Each one's step along x is 1, or -1 if it is mirrored."""
        both = [(each, step) for step in (1, -1) for each in self.neighbours(picture[:, ::step].copy(), k, without)]
        best = sorted(both, key=lambda pair: -pair[0].hit.score)[:k]
        return [each for each, _ in best], [step for _, step in best]

    def votes(
        self, picture: np.ndarray, k: int, without: Collection[str] = (), *, aligned: bool = True
    ) -> tuple[np.ndarray, list[Neighbour], list["Vote"]]:
        """The query at the size of the votes, its neighbours, and their votes. A neighbour may be a mirror image."""
        from flobject_scale.analysis.matching import on_all_cores
        from flobject_scale.analysis.voting import Ballot

        neighbours, steps = self.neighbours_either_way(picture, k, without)
        ballot, positions = Ballot(picture, aligned=aligned), self._positions

        def vote(pair: tuple[dict[str, Any], int]) -> "Vote":
            frame, step = pair
            classes = positions[Labels.of(self.row(frame["source"])).mask]
            return ballot.vote(jpeg.decode(frame["image"])[:, ::step].copy(), classes[:, ::step])

        frames = self.searcher.frames(self.state, neighbours, ["source", "image"])
        return ballot.picture, neighbours, on_all_cores(vote, zip(frames, steps, strict=True))

    def parse(self, picture: np.ndarray, without: Collection[str] = (), *, aligned: bool = True) -> Parsed:
        """`aligned` matters only for classic features."""
        from flobject_scale.context.transfer import smoothest_labels

        picture = self._as_stored(picture)
        if self.settings.features.is_learned:
            small, costs, smoothness, neighbours, says = self._poll_patches(picture, without)
        else:
            small, costs, smoothness, neighbours, says = self._poll_alignments(picture, without, aligned)
        chosen, shares = smoothest_labels(costs, small, smoothness), np.exp(-costs)
        confidence = np.take_along_axis(shares, chosen[..., None], axis=2)[..., 0] / shares.sum(axis=2)
        voters = [replace(neighbours[n].hit, score=round(float(says[n]), 4)) for n in np.argsort(-says)[:_VOTERS_SHOWN]]
        ids, (height, width) = np.array(list(self.names), np.uint16), picture.shape[:2]
        return Parsed(
            resized(ids[chosen], width, height, cv2.INTER_NEAREST_EXACT),
            resized(confidence, width, height, cv2.INTER_LINEAR),
            voters,
        )

    def _poll_alignments(self, picture: np.ndarray, without: Collection[str], aligned: bool) -> _Poll:
        from scipy.special import softmax

        from flobject_scale.context.transfer import Weights, class_costs, mismatch

        weights = Weights()
        small, neighbours, votes = self.votes(picture, PARSE_NEIGHBOURS, without, aligned=aligned)
        says = softmax([-(weights.local + weights.overall) * mismatch(vote, weights).mean() for vote in votes])
        return _Poll(small, class_costs(votes, self.prior(small.shape), weights), weights.smoothness, neighbours, says)

    def _poll_patches(self, picture: np.ndarray, without: Collection[str]) -> _Poll:
        from flobject_scale.context.patch_labels import SMOOTHNESS, label_shares, patch_costs, patch_votes

        query, neighbours = (
            tokens_of(picture, self.settings).patches(),
            self.neighbours(picture, PATCH_NEIGHBOURS, without),
        )
        probed, patches, shares = self._probe.probabilities(query), [], []
        for row in (self.row(neighbour.hit.source) for neighbour in neighbours):
            grid = self._shelf.get(row["content_hash"]).patches()
            patches.append(grid.reshape(-1, grid.shape[2]))
            labels = label_shares(self._positions[Labels.of(row).mask], grid.shape, len(self.names))
            shares.append(labels.reshape(len(patches[-1]), -1)[:, :-1])
        votes, say = patch_votes(query, np.concatenate(patches), np.concatenate(shares))
        says = np.add.reduceat(say, np.cumsum([0, *map(len, patches[:-1])]))
        small = scaled(picture, min(_PATCH_PARSE_SIDE / min(picture.shape[:2]), 1))
        costs = patch_costs(votes, probed, np.mean(self._prior, axis=(1, 2)), small.shape)
        return _Poll(small, costs, SMOOTHNESS, neighbours, says)

    def prior(self, shape: tuple[int, ...]) -> np.ndarray:
        """(height, width, classes): how often each class is at each place."""
        return np.dstack([resized(plane, shape[1], shape[0], cv2.INTER_LINEAR) for plane in self._prior])

    def detect(
        self, picture: np.ndarray, context: str, without: Collection[str] = (), *, prune: bool = True
    ) -> "Detections":
        from flobject_scale.context.appearance import MIN_SIDE
        from flobject_scale.context.boxes import FeatureMap, as_fractions
        from flobject_scale.context.detection import detect
        from flobject_scale.context.scenes import Scene

        picture, appearance, scenes = self._as_stored(picture), self.appearance, []
        positions = {class_id: k for k, class_id in enumerate(appearance.classes.tolist())}
        for neighbour in self.neighbours(picture, DETECT_NEIGHBOURS, without) if context != "none" else ():
            row = self.row(neighbour.hit.source)
            known = [
                each
                for each in objects_of(row)
                if each.id in positions and min(each.box[2:]) >= MIN_SIDE and "crowd" not in each.flags
            ]
            boxes = as_fractions(np.array([each.box for each in known]), (row["height"], row["width"]))
            scenes.append(Scene(np.array([positions[each.id] for each in known], int), boxes))
        further = None
        if self.settings.features.is_learned:
            probed = self._probe.probabilities(tokens_of(picture, self.settings).patches())
            further = probed[..., self._positions[appearance.classes]]
        return detect(FeatureMap(picture, further), appearance, scenes, context, prune=prune)

    def _as_stored(self, picture: np.ndarray) -> np.ndarray:
        """Compression takes the grain out of the labelled images' skies, so a query's must go too."""
        return jpeg.decode(jpeg.encode(picture, self.settings.extract.quality))

    @cached_property
    def appearance(self) -> "Appearance":
        from flobject_scale.context.appearance import Appearance

        if not len(self._trained["classes"]):
            raise FlobjectError("no class has five boxes of 12 px or more to learn from; import more labels")
        return Appearance(*(self._trained[field.name] for field in fields(Appearance)))

    @cached_property
    def _probe(self) -> "Probe":
        from flobject_scale.context.patch_labels import Probe

        return Probe(*(self._trained[field.name] for field in fields(Probe)))

    @cached_property
    def _trained(self) -> dict[str, np.ndarray]:
        file = self.state.newest("detector")
        if file is None or file.recipe != labels_recipe(self.state, self.settings.features):
            uri = self.searcher.folder.uri
            raise FlobjectError(
                f"this store has not learnt from its present labels; run `flobject index --store {uri}`"
            )
        return dict(tables.unpacked(self.searcher.folder.fetch(file)))

    @cached_property
    def _shelf(self) -> Shelf:
        files = self.state.of_kind(LABELLED)
        return Shelf(self.searcher.folder, [file for file in files if file.recipe == self.settings.features.weights])

    @cached_property
    def _prior(self) -> list[np.ndarray]:
        counts = np.zeros((len(self.names) + 1, _PRIOR_SIDE, _PRIOR_SIDE), np.float32)
        for row in self.table.take(np.argsort(self.table["content_hash"].to_numpy())[:_PRIOR_IMAGES]).to_pylist():
            mask = resized(Labels.of(row).mask, _PRIOR_SIDE, _PRIOR_SIDE, cv2.INTER_NEAREST_EXACT)
            counts[(self._positions[mask], *np.indices(mask.shape))] += 1
        smooth = np.array([cv2.GaussianBlur(plane, (0, 0), 2) for plane in counts[:-1]]) + 1e-6
        return list(smooth / smooth.sum(axis=0))
