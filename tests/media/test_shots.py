"""Where shots change, and where they do not."""

import io
from itertools import chain

import cv2
import numpy as np
import pytest

from flobject_scale.media.extraction.piece import extract_piece
from flobject_scale.media.video.timeline import survey
from flobject_scale.settings import Extract
from tests.support.films import TRANSITIONS, scenery, shot, slide, transition, write_video


def rows_of(path, **settings):
    file = io.BytesIO(path.read_bytes())
    return [row for piece in survey(file) for row in extract_piece(file, piece, Extract(size=64, **settings)).rows]


def boundaries(rows):
    return sorted({(row["shot"]["start"], row["shot"]["begins"]) for row in rows if row["shot"]["begins"]})[1:]


def cuts_in(tmp_path, pictures, rate=25):
    return [
        round(start * rate) for start, _ in boundaries(rows_of(write_video(tmp_path / "a.mp4", pictures, rate=rate)))
    ]


def lit(picture, share):
    return cv2.convertScaleAbs(picture, alpha=1 + share, beta=200 * share)


@pytest.mark.parametrize("shares", [[1], [0.3], [1, 0.7, 0.4, 0.15], [0.5, 0, 0.8, 0, 0, 1]], ids=str)
def test_a_flash_is_no_cut(tmp_path, shares):
    pictures = list(shot(1, 70))
    pictures[25 : 25 + len(shares)] = map(lit, pictures[25:], shares)
    assert cuts_in(tmp_path, pictures) == []


def test_a_flash_is_not_sampled(tmp_path):
    pictures = list(shot(1, 60))
    pictures[25] = lit(pictures[25], 1)
    assert [row["time"] for row in rows_of(write_video(tmp_path / "a.mp4", pictures))] == [0, 1.04, 2]


def test_a_caption_that_appears_is_no_cut(tmp_path):
    pictures = list(shot(1, 70))
    for picture in pictures[30:]:
        picture[135:170, 10:310] = (20, 40, 160)
        cv2.putText(picture, "Minister resigns", (20, 160), 0, 0.8, (255, 255, 255), 2)
    assert cuts_in(tmp_path, pictures) == []


def test_dropped_frames_are_no_cuts(tmp_path):
    pictures, steps = list(shot(1, 900, speed=4)), np.random.default_rng(0).choice([0, 1, 1, 9, 17], 90)
    assert cuts_in(tmp_path, [pictures[at] for at in np.cumsum(steps)], rate=10) == []


@pytest.mark.parametrize("length", [1, 2])
@pytest.mark.parametrize("last", [1, 3], ids=["inserted", "between two others"])
def test_a_shot_of_a_frame_or_two(tmp_path, length, last):
    assert cuts_in(tmp_path, chain(shot(1, 30), shot(2, length), shot(last, 30))) == [30, 30 + length]


@pytest.mark.parametrize("between", ["blend", "white", "black"])
def test_a_spoilt_frame_at_a_cut_makes_one_cut_and_is_in_no_pair(tmp_path, between):
    old, new = list(shot(1, 26)), list(shot(2, 30))
    spoilt = {"blend": old[-1] // 2 + new[0] // 2, "white": old[0] | 255, "black": old[0] & 0}[between]
    rows = rows_of(write_video(tmp_path / "a.mp4", [*old, spoilt, *new]))
    assert boundaries(rows) == [(1.08, "cut")]
    assert [(row["time"], row.get("gap")) for row in rows[:3]] == [(0, 0.04), (1, None), (1.08, 0.04)]


def test_changes_of_slide(tmp_path):
    assert cuts_in(tmp_path, (slide(seed) for seed in range(5) for _ in range(20)), rate=10) == [20, 40, 60, 80]


def test_a_slideshow_of_one_frame_a_picture(tmp_path):
    assert cuts_in(tmp_path, map(scenery, range(5)), rate=1) == [1, 2, 3, 4]


@pytest.mark.parametrize("frames", [8, 25, 50])
@pytest.mark.parametrize("kind", TRANSITIONS)
def test_a_gradual_transition_is_found_once_and_nothing_in_it_is_kept(tmp_path, kind, frames):
    path = write_video(tmp_path / "a.mp4", transition(kind, shot(1, 50 + frames), shot(2, 50 + frames), frames))
    rows, first, last = rows_of(path, every=0.12), 2, 2 + frames / 25
    [(start, begins)] = boundaries(rows)
    assert begins == "gradual"
    assert first <= start <= last
    slack = 0.1 * frames / 25  # in which it can hardly be seen
    assert [row["time"] for row in rows if first + slack < row["time"] + row.get("gap", 0) < last - slack] == []


def dimmed(pictures, gain, lift=0):
    return (cv2.convertScaleAbs(picture, alpha=gain, beta=lift) for picture in pictures)


def panned(picture, frames, speed=2):
    return (np.roll(picture, speed * number, axis=1) for number in range(frames))


EXPOSURES = pytest.mark.parametrize(("gain", "lift"), [(0.25, 0), (0.12, 0), (0.15, 150)], ids=["dim", "dark", "hazy"])


@EXPOSURES
def test_cuts_between_like_pictures_of_low_contrast(tmp_path, gain, lift):
    one_way = list(shot(1, 30))
    other_way = [picture[::-1, ::-1].copy() for picture in one_way]
    assert cuts_in(tmp_path, dimmed(one_way + other_way + one_way, gain, lift)) == [30, 60]


@EXPOSURES
@pytest.mark.parametrize("frames", [10, 45])
def test_a_dissolve_between_pans_of_low_contrast(tmp_path, gain, lift, frames):
    old = panned(scenery(1), 40 + frames)
    new = panned(scenery(2), 40 + frames, speed=-1)
    [start] = cuts_in(tmp_path, dimmed(transition("dissolve", old, new, frames), gain, lift))
    assert 40 <= start <= 40 + frames


def test_noise_in_the_dark_is_no_change_of_shot(tmp_path):
    random = np.random.default_rng(0)
    pictures = (
        picture + random.integers(12, size=(180, 320, 1), dtype=np.uint8) for picture in dimmed(shot(1, 75), 0.08)
    )
    assert cuts_in(tmp_path, pictures) == []


@pytest.mark.parametrize(("first", "second"), [(12, 12), (40, 15), (30, 45)])
def test_dissolves_in_a_row_are_each_found(tmp_path, first, second):
    pictures = transition("dissolve", shot(1, 30 + first), shot(2, first + 2 + second), first)
    early, late = cuts_in(tmp_path, transition("dissolve", pictures, shot(3, second + 30), second))
    assert 30 <= early <= 30 + first
    assert 32 + first <= late <= 32 + first + second


def test_the_cuts_of_a_dim_dialogue(real_data):
    starts = [start for start, _ in boundaries(rows_of(real_data / "field-clips/dark-cuts.mp4"))]
    assert starts == pytest.approx([4.0, 6.33, 8.25], abs=0.02)


def test_a_shot_between_two_samples_gets_one(tmp_path):
    pictures = transition("dissolve", transition("dissolve", shot(1, 50), shot(2, 60), 12), shot(3, 50), 12)
    rows = rows_of(write_video(tmp_path / "a.mp4", pictures), every=30)
    assert [row["shot"]["begins"] for row in rows] == ["start", "gradual", "gradual"]
    assert [row["gap"] for row in rows] == [0.04] * 3


def test_a_film_that_fades_in_and_out_is_one_shot(tmp_path):
    shares = np.minimum(np.arange(100), np.arange(100)[::-1]).clip(max=20) / 20
    assert cuts_in(tmp_path, map(lambda picture, share: (picture * share).astype(np.uint8), shot(1, 100), shares)) == []


@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
@pytest.mark.parametrize(("frames", "overlap"), [(1199, 0), (1200, 0), (1201, 0), (1205, 10), (1208, 10), (1300, 0)])
def test_a_change_at_the_border_of_two_pieces_is_found_once(tmp_path, name, frames, overlap):
    pictures = transition("dissolve", shot(1, frames, 160, 96, 1), shot(2, 60, 160, 96, 1), overlap)
    [(start, _)] = boundaries(rows_of(write_video(tmp_path / name, pictures, rate=10), every=20))
    assert (frames - overlap) / 10 - 0.01 <= start <= frames / 10 + 0.01


def barred(pictures):
    return [np.pad(picture, ((40, 40), (0, 0), (0, 0))) for picture in pictures]


def test_a_shot_has_one_crop_though_it_starts_in_the_dark(tmp_path):
    pictures, (y, x) = barred(shot(1, 90)), np.indices((260, 320))
    for number, picture in enumerate(pictures):  # a pool of light grows
        picture[np.hypot(x - 160, y - 130) > 60 + 2 * number] = 0
    [crop] = {tuple(row["crop"]) for row in rows_of(write_video(tmp_path / "a.mp4", pictures))}
    assert crop == pytest.approx((0, 40 / 260, 1, 220 / 260), abs=0.02)


def test_darkness_that_the_shot_later_lights_is_no_bar(tmp_path):
    pictures = list(shot(1, 60))
    for picture in pictures[:30]:
        picture[:14] = picture[-14:] = 0
    assert {tuple(row["crop"]) for row in rows_of(write_video(tmp_path / "a.mp4", pictures))} == {(0, 0, 1, 1)}


def test_bars_go_when_the_shot_does(tmp_path):
    rows = rows_of(write_video(tmp_path / "a.mp4", [*barred(shot(1, 20)), *shot(2, 20, 320, 260)]))
    assert [row["crop"][1] > 0 for row in rows] == [True, False]


def test_changes_of_slide_with_little_writing(tmp_path):
    slides = (cv2.copyMakeBorder(slide(seed), 0, 450, 0, 800, cv2.BORDER_REPLICATE) for seed in range(4))
    assert cuts_in(tmp_path, (each for each in slides for _ in range(8)), rate=5) == [8, 16, 24]


def test_a_further_line_on_a_slide_is_no_cut(tmp_path):
    longer = cv2.putText(slide(0), "and one thing more", (25, 260), 0, 0.6, (20,) * 3, 1, cv2.LINE_AA)
    assert cuts_in(tmp_path, [slide(0)] * 10 + [longer] * 10, rate=5) == []
