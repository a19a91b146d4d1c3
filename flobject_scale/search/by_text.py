"""The shots that a description fits."""

import numpy as np

from flobject_scale.encoders.text import Text, chance_of, prompt_for
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.searcher import Hit, Searcher, best_first


def search_text(searcher: Searcher, text: str, k: int, allowed: FrameFilter, min_score: float) -> list[Hit]:
    """Return the best frame of each of the `k` best shots. A score is the chance that it shows what is described."""
    prompt_for(text)  # an empty one is refused before the store is blamed
    encoder, index = searcher.opened(Text.name)
    assert isinstance(encoder, Text)
    length = np.linalg.norm(direction := encoder.direction(text))
    found = searcher.nearest_shots(index, direction / length, k, allowed)
    chances = chance_of(length * (1 - found.distances**2 / 2))
    fits = chances >= min_score
    return best_first(searcher.hits(found.frames[fits], chances[fits].tolist(), allowed))
