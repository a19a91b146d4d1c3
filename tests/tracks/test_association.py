"""Joining tracklets: what keeps one id, what gets two, and what is no track."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flobject_scale.tracks.joining import joined
from flobject_scale.tracks.tracklet import Path

RED, BLUE = np.eye(2, dtype=np.float32)


def walk(start, end, x, speed, colours=RED, y=100):
    """A box of 30 x 80 pixels in a picture of 640 x 360, whose left side is at `x + speed * time`."""
    times = np.arange(round(6 * start), round(6 * end)) / 6
    boxes = np.array([(x + speed * time, y, 30, 80) for time in times], np.float32)
    return Path(times, boxes, 640, 360, score=1.0, motion=float(speed != 0), embedding=RED, colours=colours)


def members(*paths):
    return [chain.members for chain in joined(paths)]


def test_the_border_of_a_window_is_bridged():
    assert members(walk(7, 10, -200, 40), walk(10, 13, -200, 40)) == [[0, 1]]


def test_two_who_look_alike_keep_their_ways_through_a_crossing():
    before = walk(0, 2.5, 200, 40), walk(0, 2.5, 440, -40)
    after = walk(3.5, 6, 440, -40), walk(3.5, 6, 200, 40)
    assert members(*before, *after) == [[0, 3], [1, 2]]


def test_colours_tell_who_has_turned_back():
    before = walk(0, 2.5, 200, 30, RED), walk(0, 2.5, 380, -30, BLUE)
    after = walk(3.5, 6, 380, -30, RED), walk(3.5, 6, 200, 30, BLUE)
    assert members(*before, *after) == [[0, 2], [1, 3]]


def test_a_stop_is_part_of_the_track():
    assert members(walk(0, 3, 100, 40), walk(3, 20, 220, 0), walk(20, 23, -580, 40)) == [[0, 1, 2]]


def test_a_thing_that_waits_unseen_for_a_minute_goes_on_as_the_same():
    assert members(walk(0, 3, 100, 40), walk(63, 66, -2300, 40)) == [[0, 1]]


def test_one_who_enters_is_not_the_one_who_has_just_left():
    assert members(walk(0, 3, 497, 40), walk(4, 7, 770, -40)) == [[0], [1]]


def test_what_never_moves_has_no_track():
    assert members(walk(0, 10, 100, 0)) == []


@pytest.mark.parametrize(("speed", "is_likely"), [(60, True), (2, False)])
def test_what_is_unlike_any_object_must_travel_to_be_likely(speed, is_likely):
    [chain] = joined([replace(walk(0, 5, 100, speed), score=0.1)])
    assert (chain.path.score >= 0.3) == is_likely


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(1, 4), st.integers(0, 300), st.integers(-40, 40))))
def test_a_track_is_in_one_place_at_a_time(walks):
    for chain in joined([walk(start, start + length, x, speed) for start, length, x, speed in walks]):
        assert np.all(np.diff(chain.path.times) > 0)
