"""What an index by text needs before any frame is encoded: an estimate of its cost, and its lexicon."""

from dataclasses import dataclass
from datetime import timedelta

from flobject_scale.encoders.few_frames import ONE_IN
from flobject_scale.encoders.lexicon_cache import cached_lexicon
from flobject_scale.encoders.models.runtimes import best_precision
from flobject_scale.encoders.text import LEXICON, Text, lexicon_recipe
from flobject_scale.stages.work import Work, timed
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.index_files import unindexed_frames

_SECONDS_A_PICTURE = {"int8": 0.055, "float32": 0.3}  # with the default model
BYTES_A_PICTURE = 4500  # its features, its row of a block, and its short code


@dataclass(frozen=True)
class TextCost:
    frames: int  # that the index lacks
    encoded: int  # about as many of them as go through the model
    core_seconds: float
    bytes: int

    def __str__(self) -> str:
        time = timedelta(seconds=round(self.core_seconds))
        return f"about {self.encoded:,} of {self.frames:,} frames, {time} on one core and {self.bytes / 1e6:,.1f} MB"


def text_cost(catalogue: Catalogue, model: str | None = None) -> TextCost:
    """Estimate the work and space that would bring the index by text up to date, or build it for another `model`.

    The time is that of the default model, on processors like this one.
    """
    serving = catalogue.state.recipes.get(catalogue.state.indexes.get(Text.name, ""))
    is_outdated = serving is not None and serving.version != Text.version
    starts_over = is_outdated or model not in (None, catalogue.state.settings.get("features.text_model"))
    frames = catalogue.total("usable") if starts_over else unindexed_frames(catalogue, Text.name)
    stills = catalogue.sources.total("image")
    stills_share = min(stills / max(catalogue.total("usable"), 1), 1)
    encoded = round(frames * (stills_share + (1 - stills_share) / ONE_IN))  # every still, and some frames of videos
    seconds = round(encoded * seconds_a_picture(), 1)
    return TextCost(frames, encoded, seconds, encoded * BYTES_A_PICTURE)


def seconds_a_picture() -> float:
    """Return about how long the default model takes for a picture, on one core like this machine's."""
    return _SECONDS_A_PICTURE[best_precision()]


@timed("lexicon")
def encode_lexicon(work: Work) -> None:
    """Store the lexicon's vectors under these weights. The driver makes them, so no worker loads the text tower."""
    features = work.settings.features
    if Text.name not in work.indexes or Text.current_recipe(work.state, features) or not work.catalogue.total("usable"):
        return
    data = tables.packed(cached_lexicon(work.settings, work.progress)._asdict())
    work.commit([work.outbox.put(LEXICON, "npz", data, recipe=lexicon_recipe(features))], work.state.of_kind(LEXICON))
