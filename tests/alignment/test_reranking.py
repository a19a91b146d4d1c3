"""Reordering a search's hits by alignment."""

from pathlib import Path

import numpy as np
import pytest

from flobject_scale.alignment.matcher import Matcher
from tests.support.films import scenery


def test_a_plain_picture_does_not_win_the_rerank():
    query = scenery(1)
    plain = np.broadcast_to(np.linspace(100, 140, 180, dtype=np.uint8)[:, None, None], query.shape).copy()
    same, moved, other, flat = (
        Matcher(query).match(each).score for each in (query, np.roll(query, 50, 1), scenery(2), plain)
    )
    assert same == 1 > moved > other > flat


@pytest.mark.parametrize("options", [{"rerank": True}, {"by": "sift-pyramid"}])
def test_other_orders_find_the_right_clip(store, options):
    store.index(options.get("by", "gist"))
    hits = store.search(scenery(4)[:, 100:] if "rerank" in options else scenery(4), k=3, **options)
    assert Path(hits[0].source).name == "clip4.mp4"
    assert 1 >= hits[0].score > hits[1].score >= hits[2].score
