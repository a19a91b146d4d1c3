"""The commands that are built on SIFT Flow."""

import json
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from flobject_scale.alignment.matcher import Matcher
from flobject_scale.alignment.pictures import align_pictures
from flobject_scale.settings import Align
from tests.support.films import difference, scenery, shot, write_video
from tests.support.stores import flobject, quick_store


def test_align_writes_flow_in_the_first_pictures_pixels(tmp_path):
    world = scenery(1, 300, 200)
    Image.fromarray(world[30:150, 40:200]).save(tmp_path / "a.png")
    Image.fromarray(world).save(tmp_path / "b.png")
    result = json.loads(flobject("align", "a.png", "b.png", "--out", "x/f.flo", "--json", cwd=tmp_path).stdout)
    flow = cv2.readOpticalFlow(str(tmp_path / "x/f.flo"))
    assert flow.shape == (120, 160, 2)
    assert np.all(flow == (40, 30), axis=2).mean() > 0.99
    assert difference(np.asarray(Image.open(tmp_path / "x/f.warped.png")), world[30:150, 40:200]) < 1
    assert result["energy"] == pytest.approx(result["data"] + result["displacement"] + result["smoothness"])


def test_large_and_resized_pictures_keep_their_own_coordinates():
    world = scenery(1, 700, 500)
    shrunk = align_pictures(world[:400, :600], world[20:420, 40:640], Align(long_side=300))
    np.testing.assert_allclose(np.median(shrunk.flow, axis=(0, 1)), (-40, -20), atol=0.01)
    resized = align_pictures(world, cv2.resize(world, (350, 250), interpolation=cv2.INTER_AREA), Align())
    np.testing.assert_allclose(resized.flow[300, 400], (-200.25, -150.25), atol=0.01)


def test_a_small_crop_is_found_both_ways():
    world = scenery(1, 480, 360)
    crop = world[140:240, 350:450]
    assert np.all(align_pictures(crop, world, Align()).flow == (350, 140), axis=2).all()
    assert np.all(align_pictures(world, crop, Align()).flow == (-350, -140), axis=2).all()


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


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Two scenes, each filmed twice. In the second film the scene lies 40 px further left."""
    folder = tmp_path_factory.mktemp("twins")
    for seed, start in np.ndindex(2, 2):
        pictures = [picture[:, 40 * start : 320 + 40 * start].copy() for picture in shot(seed, 60, 360)][30:]
        write_video(folder / f"films/scene{seed}/{start}.mp4", pictures)
    store = quick_store(folder / "store", extract__size=180, extract__every=2)
    store.run(folder / "films")
    return store


def test_motion_lands_on_the_aligned_object(twins, tmp_path):
    Image.fromarray(list(shot(0, 31, 360))[-1][:, 20:340]).resize((640, 360)).save(tmp_path / "q.png")
    result = json.loads(
        flobject("motion", "q.png", "--store", twins.folder.uri, "--out", ".", "--json", cwd=tmp_path).stdout
    )
    assert len({field["source"] for field in result["fields"]}) == 4
    flow = cv2.readOpticalFlow(result["fields"][0]["flow"])
    np.testing.assert_allclose(np.median(flow[110:160, 160:210], axis=(0, 1)), (6, 0), atol=0.5)
    assert np.abs(flow[250:]).max() < 1
    with av.open(result["clip"]) as clip:
        frames = [frame.to_ndarray(format="rgb24") for frame in clip.decode(video=0)]
    assert difference(frames[0][90:180], frames[-1][90:180]) > 5 * difference(frames[0][250:], frames[-1][250:])


def test_evaluations_leave_the_querys_own_video_out(twins):
    def rows(*arguments):
        return json.loads(flobject("evaluate", *arguments, "--store", twins.folder.uri, "--json").stdout)["rows"]

    *_, reranked = rows("retrieval", Path(twins.folder.uri).with_name("films"))
    assert reranked["at 1"] == 1
    assert reranked["at 5"] == pytest.approx(1 / 5)
    errors = {row["prediction"]: row["end-point error"] for row in rows("motion")}
    assert 0 < errors["aligned: first neighbour"] < 0.6 * min(errors["zero flow"], errors["unaligned: first neighbour"])
