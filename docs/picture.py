"""Draw the manual's pictures. FLOBJECT_DATA names the folder of the benchmarks' data."""

import os
import shutil
import tempfile
from itertools import islice
from pathlib import Path

import av
import numpy as np
from playwright.sync_api import sync_playwright

from flobject_scale import align, open_store
from flobject_scale.api.store import Store
from flobject_scale.export.motion import arrows_of
from flobject_scale.media import jpeg
from flobject_scale.media.drawing import objects_overlay
from flobject_scale.vision.picture import resized
from tests.support.serving import served

DATA = Path(os.environ["FLOBJECT_DATA"])
FRAMES = (
    ("movies/bigbuckbunny.mp4", 112),
    ("people/intel-one-by-one-person.mp4", 150),
    ("traffic/intel-car-detection.mp4", 85),
)
TRACKED_FRAMES = (
    ("traffic/intel-car-detection.mp4", (197, 207, 217)),
    ("movies/bigbuckbunny.mp4", (45, 80, 115)),
)


def still_of(name: str, number: int) -> np.ndarray:
    with av.open(str(DATA / "clips" / name)) as film:
        return next(islice(film.decode(video=0), number, None)).to_ndarray(format="rgb24")


def draw_page() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        open_store(folder).run(DATA / "clips/movies/big*")
        with served(folder) as server:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1180, "height": 630})
            page.goto(server.url, wait_until="networkidle")
            upload = {"name": "still.jpg", "mimeType": "image/jpeg", "buffer": jpeg.encode(still_of(*FRAMES[0]), 90)}
            page.set_input_files("#file", upload)
            page.get_by_role("button", name="Objects").click()
            page.locator("#outlines path").first.wait_for()
            page.wait_for_timeout(1000)
            page.screenshot(path=Path(__file__).with_name("page.jpg"), quality=85)


def draw_objects() -> None:
    columns = []
    with tempfile.TemporaryDirectory() as folder:
        store = open_store(folder)
        store.run([DATA / "clips", DATA / "motion-masks/videos"], exclude=["*unny*", "intel-*"])
        for name, number in FRAMES:
            still = still_of(name, number)
            panels = (resized(each, 400, 225) for each in (still, objects_overlay(still, store.analyze(still))))
            columns.append(np.vstack([np.pad(each, ((0, 4), (0, 4), (0, 0)), constant_values=255) for each in panels]))
    Path(__file__).with_name("objects.jpg").write_bytes(jpeg.encode(np.hstack(columns)[:-4, :-4], 88))


def draw_tracks() -> None:
    panels = []
    with tempfile.TemporaryDirectory() as folder:
        store = open_store(f"{folder}/store")
        store.run([DATA / "clips", DATA / "motion-masks/videos"])
        store.track([DATA / "clips" / name for name, _ in TRACKED_FRAMES])
        store.export_tracks(f"{folder}/out", "video", sources=[DATA / "clips" / name for name, _ in TRACKED_FRAMES])
        for name, numbers in TRACKED_FRAMES:
            stills = (still_of(f"{folder}/out/{Path(name).stem}.mp4", number) for number in numbers)
            padded = [np.pad(resized(each, 400, 225), ((0, 4), (0, 4), (0, 0)), constant_values=255) for each in stills]
            panels.append(np.hstack(padded))
    Path(__file__).with_name("tracks.jpg").write_bytes(jpeg.encode(np.vstack(panels)[:-4, :-4], 88))


def draw_alignment() -> None:
    road = still_of("traffic/udacity-test_video.mp4", 0)
    white, black = road[365:535, 985:1280], road[378:523, 745:997]
    panels = (resized(each, 400, 228) for each in (white, black, align(white, black).picture(black)))
    padded = [np.pad(each, ((0, 0), (0, 4), (0, 0)), constant_values=255) for each in panels]
    Path(__file__).with_name("alignment.jpg").write_bytes(jpeg.encode(np.hstack(padded)[:, :-4], 88))


def draw_clip() -> None:
    with tempfile.TemporaryDirectory() as folder:
        store = open_store(folder)
        tracked = [DATA / name / "videos" for name in ("motion-masks", "davis-train", "msvd")]
        store.run([DATA / "clips", *tracked], exclude=["*unny*", "intel-*"])
        store.track(tracked)
        draw_clip_from(store)


def draw_clip_from(store: Store) -> None:
    prediction = store.motion(still_of(*FRAMES[0]))
    first, *_, last = prediction.clip(0)
    panels = (resized(each, 400, 225) for each in (arrows_of(prediction, 0), first, last))
    strip = np.hstack([np.pad(each, ((0, 0), (0, 4), (0, 0)), constant_values=255) for each in panels])
    Path(__file__).with_name("clip.jpg").write_bytes(jpeg.encode(strip[:, :-4], 90))


if __name__ == "__main__":
    draw_alignment()
    draw_page()
    draw_objects()
    draw_tracks()
    draw_clip()
