"""The built-in columns, and the flags that follow from them."""

import json

import cv2
import numpy as np
import pytest

from flobject_scale import quality
from flobject_scale.media import jpeg
from flobject_scale.shots import looks
from flobject_scale.shots.looks import LOOK, looks_of, summary_of
from flobject_scale.vision.picture import is_blank, resized, working_size
from tests.support.films import scenery, write_video
from tests.support.stores import flobject, quick_store

SCENE = scenery(1, 910, 512)
BLURRED = cv2.GaussianBlur(SCENE, (0, 0), 8)


def with_subject(background):
    picture = background.copy()
    picture[150:330, 360:540] = scenery(2, 180, 180)
    return picture


def lettered(picture, text="We never thought of going that far"):
    return cv2.putText(picture.copy(), text, (150, 470), cv2.FONT_HERSHEY_SIMPLEX, 1.2, (255, 255, 255), 2, cv2.LINE_AA)


def fenced(picture):
    picture = picture.copy()
    picture[350:450, np.arange(picture.shape[1]) % 24 < 10] = 240
    return picture


PICTURES = {
    "untouched": (SCENE, []),
    "blurred": (BLURRED, ["blurred"]),
    "smeared sideways": (cv2.blur(SCENE, (41, 1)), ["blurred"]),
    "a shallow depth of field": (with_subject(BLURRED), []),
    "hazy": (SCENE // 4 + 120, []),
    "blank": (np.full_like(SCENE, 128), []),
    "dark": (SCENE // 6, ["dark"]),
    "low-key": (with_subject(SCENE // 12), []),
    "subtitled": (lettered(SCENE), ["text"]),
    "blurred under a subtitle": (lettered(BLURRED), ["blurred", "text"]),
    "a logo": (lettered(SCENE, "TV"), []),
    "a fence": (fenced(SCENE), []),
}


def row_of(picture, size=256):
    stored = resized(picture, *working_size(picture.shape[1], len(picture), size))
    return {"frame_id": "", "time": 0, "image": jpeg.encode(stored, 90), "blank": is_blank(stored), "motion": None}


@pytest.mark.parametrize("size", [160, 256, 512])
@pytest.mark.parametrize("name", PICTURES)
def test_a_frames_flags(name, size):
    picture, wanted = PICTURES[name]
    assert looks_of([row_of(picture, size)], "")[0]["flags"] == wanted


@pytest.mark.parametrize("shape", [(64, 64), (10, 4000), (4000, 10), (333, 127)])
def test_a_picture_of_any_shape_has_values(shape):
    [look] = looks_of([row_of(scenery(1, *shape), size=64)], "")
    assert all(0 <= look[name] <= 1 for name in ("sharpness", "brightness", "highlights", "text_share"))


def test_few_frames_are_decoded_at_a_time(monkeypatch):
    counts = []
    decode = looks.decoded_frames
    monkeypatch.setattr(looks, "decoded_frames", lambda rows: counts.append(len(rows)) or decode(rows))
    looks_of([row_of(SCENE, size=64)] * 20, "")
    assert counts == [8, 8, 4]


@pytest.mark.parametrize(("count", "wanted"), [(3, []), (4, ["text"]), (6, ["blurred", "text"])])
def test_the_share_of_frames_that_sets_a_flag(count, wanted):
    plain = dict.fromkeys(LOOK.names) | {"flags": []}
    frames = [plain | {"flags": ["blurred", "text"]}] * count + [plain] * (10 - count)
    assert summary_of(frames, has_event=True)["flags"] == wanted


def filmed(pan=0.0, zoom=0.0, jitter=0.0):
    """Two seconds over a still: pixels and a share of the size a frame, and pixels of jitter."""
    world = np.hstack([np.vstack([scenery(seed, 200, 200), scenery(seed + 4, 200, 200)]) for seed in range(4)])
    for number in range(50):
        move = cv2.getRotationMatrix2D((200, 200), 0, 1 + zoom * number)
        move[:, 2] -= (40 + pan * number, 80 + jitter * 2**0.5 * np.sin(number))
        yield cv2.warpAffine(world, move, (320, 240))


MOVES = {
    "fixed": {},
    "slow pan": {"pan": 0.06},
    "slow zoom": {"zoom": 0.0005},
    "fast pan": {"pan": 7},
    "trembling": {"jitter": 1},
    "shaking": {"pan": 2, "jitter": 4},
}


@pytest.fixture(scope="module")
def moves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moves")
    for name, move in MOVES.items():
        write_video(folder / f"{name}.mp4", filmed(**move))
    cv2.imwrite(str(folder / "still.png"), BLURRED)
    store = quick_store(folder / ".store", extract__size=240)
    store.extract(folder)
    return store


def shot_of(store, name):
    [shot] = [shot for shot in store.shots() if shot.source.endswith(f"/{name}.mp4")]
    return shot


@pytest.mark.parametrize("name", MOVES)
def test_shake_is_the_jitter_about_a_smooth_path(moves, name):
    assert shot_of(moves, name).shake == pytest.approx(MOVES[name].get("jitter", 0), rel=0.2, abs=0.25)


@pytest.mark.parametrize(
    ("name", "wanted"), [("fixed", ("static",)), ("slow pan", ("static", "rigid")), ("slow zoom", ("static", "rigid"))]
)
def test_a_very_slow_move_over_a_still_is_rigid_too(moves, name, wanted):
    assert shot_of(moves, name).flags == wanted


def test_json_has_the_built_in_columns(moves):
    [line] = flobject("shots", "--store", moves.folder.uri, "--json", "--where=shake > 2").stdout.splitlines()
    assert tuple(json.loads(line))[-len(quality.COLUMNS) :] == quality.COLUMN_NAMES


def test_a_dataset_of_shots_names_them(moves):
    shots = moves.dataset("shots", columns=["sharpness"]).to_arrow()
    assert shots["sharpness"].to_pylist() == [shot.sharpness for shot in moves.shots()]


@pytest.mark.parametrize("name", quality.COLUMN_NAMES)
def test_compute_gives_the_same_values(moves, name):
    def values():
        return moves.dataset("frames", columns=[name], where="kind == 'video'").to_arrow()[name].to_pylist()

    built_in = values()
    flobject("compute", f"flobject_scale.quality:{name}", "--store", moves.folder.uri, "--workers=0")
    computed = values()
    flobject("compute", name, "--drop", "--store", moves.folder.uri, "--workers=0")
    assert computed == pytest.approx(built_in, abs=1e-5)


def test_compute_gives_a_still_its_value(moves):
    moves.compute(quality.sharpness)
    blurred = moves.dataset("frames", columns=["source"], where="sharpness < 0.1").to_arrow()["source"].to_pylist()
    flobject("compute", "sharpness", "--drop", "--store", moves.folder.uri, "--workers=0")
    assert [source.rpartition("/")[2] for source in blurred] == ["still.png"]


def test_a_users_column_hides_a_built_in_one(moves):
    def brightness(frames):
        return [7] * len(frames)

    moves.compute(brightness)
    passing = moves.shots(where="brightness == 7")
    flobject("compute", "brightness", "--drop", "--store", moves.folder.uri, "--workers=0")
    assert len(passing) == len(MOVES)
