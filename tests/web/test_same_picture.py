"""What the service and the page say of a picture that a video has."""

import requests
from playwright.sync_api import expect

from flobject_scale.media import jpeg
from tests.support.films import handheld, scenery, write_video
from tests.support.serving import served
from tests.support.stores import quick_store


def test_a_frame_has_its_own_time_or_is_marked_unsure(tmp_path, page):
    moving = list(handheld(1, 75))
    still = scenery(2)
    store = quick_store(tmp_path / "store", extract__size=180, extract__every=1)
    store.extract(write_video(tmp_path / "film.mp4", [*moving, *[still] * 75]))
    store.index()
    with served(store.folder.uri) as server:
        page.goto(server.url)
        expect(page.locator("#ask")).to_be_visible()
        for picture, badge in ((moving[35], "same view"), (still, "same view, time unsure")):
            data = jpeg.encode(picture, 90)
            hit = requests.post(f"{server.url}/api/search", files={"file": data}).json()["hits"][0]
            assert hit["same"]
            assert hit["ambiguous"] == (picture is still)
            assert hit["ambiguous"] or hit["time"] == 1.4
            page.set_input_files("#file", {"name": "q.jpg", "mimeType": "image/jpeg", "buffer": data})
            expect(page.locator("#hits .badge")).to_have_text([badge])
            expect(page.locator("#results-title")).to_have_text("Matches")
