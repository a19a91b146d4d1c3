"""What `motion` predicts for a still, and how that is scored."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.support.films import shot, write_video
from tests.support.stores import flobject, quick_store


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


def test_evaluations_leave_the_querys_own_video_out(twins):
    def rows(*arguments):
        return json.loads(flobject("evaluate", *arguments, "--store", twins.folder.uri, "--json").stdout)["rows"]

    *_, reranked = rows("retrieval", Path(twins.folder.uri).with_name("films"))
    assert reranked["at 1"] == 1
    assert reranked["at 5"] == pytest.approx(1 / 5)
    errors = {row["prediction"]: row["end-point error"] for row in rows("motion")}
    assert 0 < errors["aligned: first neighbour"] < 0.6 * min(errors["zero flow"], errors["unaligned: first neighbour"])
