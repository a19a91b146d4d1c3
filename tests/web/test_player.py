"""Where the page's player starts and rests, read from the pixels of films whose frames show their own numbers."""

import shutil
import subprocess
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.support.films import shot, write_video
from tests.support.serving import served
from tests.support.stores import quick_store

CODECS = {"mp4": "copy", "mkv": "copy", "webm": "libvpx", "avi": "mpeg4", "mpg": "mpeg2video", "ts": "copy"}
FILMS = [f"{offset}.{suffix}" for suffix in CODECS for offset in (0, 10) if (suffix, offset) != ("avi", 10)]
HOLD = "window.release = HTMLMediaElement.prototype.play; HTMLMediaElement.prototype.play = async () => {};"
FRAME_NUMBER = """video => {
  const context = new OffscreenCanvas(320, 180).getContext("2d");
  context.drawImage(video, 0, 0, 320, 180);
  const bit = (place) => context.getImageData(120 + 10 * place + 5, 170, 1, 1).data[1] > 128;
  return [...Array(8).keys()].reduce((number, place) => number + (bit(place) << place), 0);
}"""


@pytest.fixture(scope="module")
def cinema(tmp_path_factory):
    """Three shots of two seconds, in each container, and with a first timestamp of 0 and of 10."""
    if not shutil.which("ffmpeg"):
        pytest.skip("ffmpeg is not installed")
    folder, pictures = tmp_path_factory.mktemp("cinema"), [each for seed in (1, 2, 3) for each in shot(seed, 50)]
    for number, picture in enumerate(pictures):
        for place in range(8):
            picture[164:176, 120 + 10 * place : 130 + 10 * place] = 255 * (number >> place & 1)
    master = write_video(folder / "master.mp4", pictures)
    (folder / "films").mkdir()
    for offset, suffix in (name.split(".") for name in FILMS):
        options = ["-c:v", CODECS[suffix], "-b:v", "1M", "-output_ts_offset", offset]
        subprocess.run(
            ["ffmpeg", "-v", "error", "-i", master, *options, folder / f"films/{offset}.{suffix}"], check=True
        )
    store = quick_store(folder / "store")
    store.extract(folder / "films")
    store.index()
    with served(store.folder.uri) as server:
        yield SimpleNamespace(url=server.url, store=store, films=folder / "films", picture=pictures[80])


@pytest.mark.parametrize("name", FILMS)
def test_it_plays_from_the_hit_on_the_sources_clock_and_rests_on_that_shot(cinema, page, name):
    [hit] = cinema.store.search(cinema.picture, k=1, sources=cinema.films / name, start=3.1, end=3.3)
    page.add_init_script(HOLD)
    page.goto(f"{cinema.url}/?frame={hit.frame_id}&source_id={hit.source_id}")
    page.get_by_role("button", name="Play").first.click()
    video = page.locator("video")
    expect(page.locator(".clock")).to_have_text("0:03.2")
    expect(video).to_have_js_property("seeking", False)
    assert video.evaluate(FRAME_NUMBER) == pytest.approx(80, abs=2)
    video.evaluate("video => release.call(video)")
    expect(page.get_by_role("button", name="Replay")).to_be_visible()
    expect(video).to_have_js_property("seeking", False)
    assert 97 <= video.evaluate(FRAME_NUMBER) <= 99
    expect(page.locator(".clock")).to_have_text("0:04.0")
