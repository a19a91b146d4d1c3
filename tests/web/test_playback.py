"""Frames at the very end of a piece."""

import io
from itertools import chain

import av
import pytest
import requests

from flobject_scale import open_store
from flobject_scale.media.pieces import PIECE_SECONDS
from flobject_scale.media.video.timeline import survey
from flobject_scale.store.entries import source_id_of
from tests.support.films import shot, write_video
from tests.support.serving import served
from tests.support.stores import rows


@pytest.fixture(scope="module")
def overrun(tmp_path_factory):
    """A server and its last frame. B-frames delay an AVI's frames, so that its only piece runs past its time."""
    folder = tmp_path_factory.mktemp("overrun")
    pictures = chain(shot(1, 5 * PIECE_SECONDS - 2, 96, 64, 1), shot(2, 1, 96, 64, 1))
    store = open_store(folder / "store", workers=0)
    store.extract(write_video(folder / "film.avi", pictures, rate=5))
    last = max(rows(store), key=lambda row: row["time"])
    assert len(survey(io.BytesIO((folder / "film.avi").read_bytes()))) == 1
    assert last["time"] >= PIECE_SECONDS
    with served(store.folder.uri) as server:
        yield server.url, last


@pytest.mark.parametrize("part", ["", "/image"])
def test_a_frame_past_its_pieces_time_is_found(overrun, part):
    url, last = overrun
    assert requests.get(f"{url}/api/frames/{last['frame_id']}{part}").status_code == 200


def test_its_shot_is_listed(overrun):
    url, last = overrun
    shots = requests.get(f"{url}/api/sources/{source_id_of(last['frame_id'])}/shots").json()["shots"]
    assert shots[-1]["frame_id"] == last["frame_id"]


def test_its_shot_plays(overrun):
    url, last = overrun
    assert list(av.open(io.BytesIO(requests.get(f"{url}/api/frames/{last['frame_id']}/clip").content)).decode())
