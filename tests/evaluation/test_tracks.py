import json

import cv2
import numpy as np
import pytest

from flobject_scale import evaluate
from flobject_scale.errors import BadInputError, UsageError
from flobject_scale.evaluation.track_truth import read_mot
from flobject_scale.files.storage import storage_for
from flobject_scale.settings import Access
from tests.support.stores import flobject
from tests.support.traffic import HEIGHT, RATE, THINGS, WIDTH


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def true_lines():
    boxes = ((frame, track, thing.box_at(frame / RATE)) for frame in range(70) for track, thing in enumerate(THINGS))
    return "".join(f"{frame + 1},{track},{','.join(map(str, box))},1,1,1\n" for frame, track, box in boxes if box)


def write_masks(folder, frames, value=255, size=(WIDTH, HEIGHT), marked=THINGS):
    """The things that are not `marked` are grey."""
    folder.mkdir()
    for frame in frames:
        mask = np.zeros((HEIGHT, WIDTH), np.uint8)
        for thing in THINGS:
            if box := thing.box_at(frame / RATE):
                cv2.rectangle(mask, box, value if thing in marked else 85, -1)
        cv2.imwrite(str(folder / f"{frame:05d}.png"), cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST))
    return folder


def read(path):
    return read_mot(storage_for(str(path), Access()).stat(str(path)), Access())


@pytest.mark.parametrize("name", ["road.gt.txt", "Road.txt", "train/road/gt/gt.txt"])
def test_true_boxes_are_found_in_each_layout(tracked, tmp_path, name):
    write(tmp_path / name, true_lines())
    write(tmp_path / "road.det.txt", "1,-1,0,0,5,5")
    answer = json.loads(flobject("evaluate", "tracks", tmp_path, "--store", tracked.folder.uri, "--json").stdout)
    assert answer["table"] == "identities"
    assert answer["rows"][0]["IDF1"] > 0.6


def test_a_store_scores_perfectly_against_its_own_exports(tracked, tmp_path):
    tracked.export_tracks(tmp_path, "mot")
    tracked.export_tracks(tmp_path, "davis")
    tables = evaluate.tracks(tmp_path, store=tracked)
    assert tables["identities"].rows[-1]["HOTA"] == 1
    assert tables["masks"].rows[-1]["IoU"] == 1


def test_masks_may_lack_frames_and_have_another_size(tracked, tmp_path):
    folder = write_masks(tmp_path / "road", range(21, 48, 3), size=(2 * WIDTH, 2 * HEIGHT))
    row = evaluate.tracks(folder, store=tracked)["masks"].rows[0]
    assert row["frames"] == 9
    assert row["IoU"] > 0.5


def test_ignored_values_count_as_neither(tracked, tmp_path):
    folder = write_masks(tmp_path / "road", [22, 44], marked=THINGS[:1])
    plain, ignoring = (evaluate.tracks(folder, store=tracked, ignore=ignore)["masks"] for ignore in ([], [85]))
    assert ignoring.rows[0]["IoU"] > 1.3 * plain.rows[0]["IoU"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": [70]}, "counted from 0"),
        ({"frames": [30], "value": 1}, "--foreground"),
        ({"frames": [30], "size": (99, 99)}, "is 99x99"),
    ],
)
def test_masks_that_do_not_fit_are_refused(tracked, tmp_path, options, message):
    with pytest.raises(BadInputError, match=message):
        evaluate.tracks(write_masks(tmp_path / "road", **options), store=tracked)


def test_truth_about_no_stored_video_is_refused(tracked, tmp_path):
    with pytest.raises(UsageError, match="named for a video"):
        evaluate.tracks(write(tmp_path / "other.txt", true_lines()), store=tracked)


@pytest.mark.parametrize(
    "text",
    [
        "3,7,1.5,2,30,40",
        "\ufeffMy tracks\r\nframe,id,x,y,w,h\r\n\r\n3, 7, 1.5, 2, 30, 40,,\r\n,,,\r\n",
        "3;7;1,5;2;30;40;1;1;0,8",
        '"3"\t"7"\t"1.5"\t"2"\t"30"\t"40"',
        "  3.0e+00   7  1.5 2 30 40\n# the end",
    ],
)
def test_a_mot_file_reads_the_same_however_it_was_saved(tmp_path, text):
    assert read(write(tmp_path / "a.txt", text)).tolist() == [[3, 7, 1.5, 2, 30, 40, 1, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no line"),
        ("0,1,2,3,4,5", "line 1: .* counted from 1"),
        ("1,-1,2,3,4,5\n1,-1,9,3,4,5", "line 2: frame 1 has id -1 twice"),
        ("1,1,2,3,4,5\n2,1,2,3", "line 2: it has 4 values"),
        ("1,1,2,3,nan,5", "'nan' is not a number"),
    ],
)
def test_a_bad_mot_file_is_refused_by_its_line(tmp_path, text, message):
    with pytest.raises(BadInputError, match=message):
        read(write(tmp_path / "a.txt", text))
