"""The page in a real browser."""

import io
import re
import shutil
import zipfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
from PIL import Image
from playwright.sync_api import expect

from tests.support.films import scenery, shot, write_video
from tests.support.models import tiny_siglip
from tests.support.serving import behind_tls, served
from tests.support.stores import quick_store

PHONE = {"width": 375, "height": 667}


def cards(page, where="#hits"):
    return page.locator(f"{where} .card")


def upload(page, name, data, kind="image/jpeg"):
    page.set_input_files("#file", {"name": name, "mimeType": kind, "buffer": data})


def encoded(picture, kind="PNG"):
    Image.fromarray(picture).save(sink := io.BytesIO(), kind)
    return sink.getvalue()


def opened(page, url):
    page.goto(url)
    expect(page.locator("#ask")).to_be_visible()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """A server with learned features, objects, an index by text, and a film that it has twice under one name."""
    folder = tmp_path_factory.mktemp("library")
    film = [*shot(1, 50), *[scenery(2)] * 50, *shot(3, 50)]
    for name, pictures, crf in (
        ("first/film", film, "18"),
        ("second/film", film, "30"),
        ("first/other", shot(4, 50), "18"),
    ):
        write_video(folder / f"films/{name}.mp4", pictures, options={"crf": crf})
    tiny_siglip(folder / "model")
    store = quick_store(
        folder / "store", features__set="learned", features__text_model=str(folder / "model"), extract__size=128
    )
    store.run(folder / "films", by="text")
    store.discover(every_frame=True)
    store.duplicates()
    clip = write_video(folder / "clip.mp4", film[105:145])
    with served(store.folder.uri) as server:
        yield SimpleNamespace(url=server.url, store=store, clip=clip)


def test_a_picture_its_overlays_and_its_alignment(site, page):
    opened(page, site.url)
    expect(page.locator("#listing .name", has_text=site.hostile)).to_be_visible()
    page.set_input_files("#file", site.folder / "query.jpg")
    first = cards(page).first
    expect(first.locator(".name")).to_have_text(site.hostile)
    expect(page.locator("#results-title")).to_have_text("Matches")
    plain = first.locator(".facts").inner_text()
    page.get_by_label("Rerank").check()
    expect(first.locator(".facts")).not_to_have_text(plain, use_inner_text=True)
    for layer, note in (("Objectness", "Bright"), ("Topics", "warm"), ("Motion", "Arrows"), ("Labels", "%")):
        page.get_by_role("button", name=layer).click()
        expect(page.locator("#note")).to_contain_text(note)
        expect(page.locator("#overlay")).to_have_css("opacity", "1")
        page.get_by_label("Opacity").press("Home")
    page.reload()
    expect(page.get_by_role("button", name="Labels")).to_have_attribute("aria-pressed", "true")
    expect(page.get_by_label("Compare by")).to_be_hidden()

    upload(page, "portrait.png", encoded(scenery(20)[:, 100:200]))
    expect(page.locator("#picture")).to_have_js_property("naturalWidth", 100)
    first.get_by_role("button", name="Align").click()
    page.get_by_label("How much is aligned").press("Home")
    expect(page.get_by_alt_text("The hit, aligned")).to_have_css("opacity", "0")
    own, aligned, hit = (page.locator("dialog img").nth(number).bounding_box() for number in range(3))
    assert own == aligned
    assert hit["width"] / hit["height"] == pytest.approx(16 / 9, abs=0.05)


def test_labels_have_a_legend_and_boxes_their_names(site, page):
    opened(page, site.url)
    page.set_input_files("#file", site.folder / "street.png")
    page.get_by_role("button", name="Labels").click()
    expect(page.locator(".legend li")).to_have_text([re.compile(name) for name in ("road", "sky", "<b>car</b>")])
    colours = page.locator(".legend li").evaluate_all("all => all.map(each => each.style.getPropertyValue('--colour'))")
    assert len(set(colours)) == 3
    page.get_by_role("button", name="Boxes").click()
    expect(page.locator("#boxes span", has_text="<b>car</b>").first).to_be_attached()


def test_a_stranger_is_no_match_and_filters_live_in_the_address(site, page):
    opened(page, site.url)
    upload(page, "a.jpg", encoded(scenery(77), "HEIF"))
    expect(page.locator("#results-title")).to_have_text("No match")
    expect(page.locator("#hits h2")).to_have_text("Similar scenes")
    expect(cards(page).filter(has_text="still").first).to_be_attached()
    page.get_by_label("Label").select_option("<b>car</b>")
    expect(cards(page)).to_have_count(6)
    page.get_by_label("Label").select_option("")
    page.get_by_label("Videos only").check()
    expect(cards(page)).to_have_count(9)
    for label, text in (("Video", "OLD"), ("From", "0:00.9")):
        page.get_by_label(label, exact=True).fill(text)
        page.keyboard.press("Tab")
        expect(cards(page)).to_have_count(2 if label == "Video" else 1)
    page.reload()
    expect(page.get_by_label("Video", exact=True)).to_have_value(re.compile("old.avi$"))
    expect(cards(page)).to_have_count(1)
    cards(page).get_by_role("link", name="Video").click()
    expect(page.locator(".card.current .name")).to_have_text("0:00.8 to 0:01.6")


def test_troubles_are_in_view_and_a_busy_server_is_asked_again(site, page):
    page.set_viewport_size(PHONE)
    page.expected += [422, 429]
    opened(page, site.url)
    cards(page, "#listing").last.scroll_into_view_if_needed()
    for name, kind in (("paper.pdf", "application/pdf"), ("notes.jpg", "image/jpeg")):
        upload(page, name, b"%PDF", kind)
        expect(page.get_by_role("alert")).to_contain_text(name)
        expect(page.get_by_role("alert")).to_be_in_viewport()
    uploads = held(page, "**/api/uploads")
    page.set_input_files("#file", site.folder / "query.jpg")
    expect(page.locator("#activity progress")).to_be_in_viewport()
    while not uploads:
        page.wait_for_timeout(20)
    uploads[0].fulfill(status=429, json={"detail": "busy"})
    expect(page.locator("#activity")).to_contain_text("Trying again")
    expect(cards(page).first.locator(".name")).to_be_in_viewport()
    expect(page.locator("#activity")).to_be_hidden()


def held(page, pattern):
    """The list that gets the next such request, unanswered."""
    routes = []
    page.route(pattern, lambda route: routes.append(route), times=1)
    return routes


def test_what_is_asked_later_wins_and_typing_is_left_alone(library, page):
    opened(page, library.url)
    held(page, "**/api/uploads")
    upload(page, "slow.png", encoded(scenery(1)))
    page.get_by_label("Search", exact=True).fill("a red ball")
    with page.expect_event("requestfailed"):
        page.keyboard.press("Enter")
    expect(page.get_by_text("Nothing fits")).to_be_visible()
    expect(page.locator("#verdict")).to_contain_text(re.compile(r"The closest is \S+\.mp4 at \d"))
    refreshes = held(page, "**/api/store")
    page.get_by_label("From").fill("2")
    page.get_by_label("To", exact=True).fill("1:30")
    while not refreshes:
        page.wait_for_timeout(20)
    refreshes[0].continue_()
    expect(page.get_by_text("within these filters")).to_be_visible()
    expect(page.get_by_label("To", exact=True)).to_have_value("1:30")


def test_a_removed_shot_is_unticked_and_the_rest_download(library, page):
    page.expected.append(404)
    page.add_init_script(f"sessionStorage.chosen = JSON.stringify(['{'0' * 32}-0'])")
    opened(page, f"{library.url}/?text=a+ball&closest=true")
    cards(page).first.get_by_role("checkbox").check()
    page.get_by_role("button", name="CSV").click()
    expect(page.get_by_role("alert")).to_contain_text("unticked")
    with page.expect_download():
        page.get_by_role("button", name="CSV").click()
    expect(page.get_by_role("alert")).to_be_hidden()


def test_back_returns_to_the_same_place(site, page):
    page.set_viewport_size(PHONE)
    opened(page, site.url)
    cards(page, "#listing").last.scroll_into_view_if_needed()
    cards(page, "#listing").filter(has_text="old.avi").click()
    expect(page.locator(".timeline")).to_be_visible()
    page.go_back()
    expect(cards(page, "#listing").filter(has_text="old.avi")).to_be_in_viewport()
    assert page.evaluate("scrollY") > 300


@pytest.mark.parametrize("name", ["<img", "old.avi"])
def test_browsing_and_playing_by_keyboard(site, page, name):
    opened(page, site.url)
    expect(cards(page, "#listing").first).to_be_visible()
    page.keyboard.press("/")
    page.keyboard.insert_text(name)  # at once, or a later letter could redraw the card after it has the focus
    expect(cards(page, "#listing")).to_have_count(1)
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    page.get_by_role("button", name="Play").last.press("Enter")
    expect(page.locator("video")).to_have_js_property("videoWidth", 320)
    page.keyboard.press("Escape")
    page.get_by_role("link", name="More like this").first.press("Enter")
    expect(page.locator("#hits .name").first).to_contain_text(name)


def test_unindexed_moved_and_removed_videos(store, tmp_path, page):
    page.expected += [404]
    film = write_video(tmp_path / "new.mp4", shot(30, 30))
    store.extract(film)
    with served(store.folder.uri) as server:
        opened(page, server.url)
        upload(page, "a.png", encoded(scenery(30)))
        expect(page.locator("#notice")).to_contain_text("6 frames that are not indexed")
        store.index()
        film.rename(tmp_path / "moved.mp4")
        page.reload()
        expect(cards(page).first).to_contain_text("Moved")
        expect(cards(page).nth(1).get_by_role("button", name="Play")).to_be_visible()
        expect(page.locator("#notice")).to_be_hidden()
        cards(page).first.get_by_role("link", name="More like this").click()
        expect(page.locator("#origin")).to_contain_text("new.mp4")
        image = page.locator("#picture").get_attribute("src")
        store.remove(film)
        page.goto(page.url)
        expect(page.locator("#notice")).to_contain_text("gone")
        expect(page.locator("#picture")).to_be_hidden()
        assert page.evaluate("address => fetch(address).then(each => each.status)", image) == 404


def test_names_are_filtered_as_they_show_and_twins_differ(library, page):
    opened(page, library.url)
    expect(page.locator("#listing .folder")).to_have_text(["first/", "first/", "second/"])
    for text, count in (("films", 0), ("FILM", 2), ("second/", 1)):
        page.get_by_label("Filter by name").fill(text)
        expect(cards(page, "#listing")).to_have_count(count)


def test_words_and_downloads(library, page):
    opened(page, library.url)
    page.get_by_label("Search", exact=True).fill("a red ball")
    page.keyboard.press("Enter")
    page.get_by_role("link", name="Show the closest").click()
    expect(cards(page)).to_have_count(7)
    for number in (0, 3):
        cards(page).nth(number).get_by_role("checkbox").check()
    files = {}
    for name in ("Clips", "CSV", "EDL"):
        with page.expect_download() as download:
            page.get_by_role("button", name=name).click()
        files[name] = Path(download.value.path()).read_bytes()
    hits = library.store.search(text="a red ball", min_score=0)
    assert [Path(name).suffix for name in zipfile.ZipFile(io.BytesIO(files["Clips"])).namelist()].count(".mp4") == 2
    assert re.findall(r"\n(\w+-\d+),", files["CSV"].decode()) == [hits[0].frame_id, hits[3].frame_id]
    assert files["EDL"].count(b"FROM CLIP NAME") == 2


def test_a_drawn_box_a_mask_and_the_gallery_search_for_objects(library, page):
    opened(page, library.url)
    upload(page, "a.png", encoded(next(each for each in shot(1, 50) if library.store.analyze(each).objects)))
    expect(cards(page).first).to_be_visible()
    area = page.locator("#picture").bounding_box()
    page.mouse.move(area["x"] + 1, area["y"] + area["height"] / 4)
    page.mouse.down()
    page.mouse.move(area["x"] + area["height"] / 4, area["y"] + area["height"] / 2, steps=3)
    page.mouse.up()
    expect(page).to_have_url(re.compile(r"box=[01]%2C4[456]%2C4[345]%2C4[456]"))
    expect(cards(page).first.locator(".box")).to_be_visible()
    page.get_by_role("button", name="Whole picture").click()
    page.get_by_role("button", name="Objects").click()
    page.get_by_label("Search for object 1").press("Enter")
    expect(page.locator("#results-title")).to_have_text("Objects like this one")
    page.get_by_role("link", name="Objects").click()
    page.locator(".tiles a").first.click()
    expect(cards(page).first.locator(".box")).to_be_visible()


def test_the_timeline_a_clips_match_and_duplicates(library, page):
    opened(page, library.url)
    cards(page, "#listing").first.click()
    expect(page.locator(".timeline button")).to_have_count(3)
    page.locator(".timeline .is-static").click()
    expect(page.locator(".card.current .name")).to_have_text("0:02.0 to 0:04.0")
    page.set_input_files("#file", library.clip)
    expect(cards(page, "#listing").first).to_contain_text("0:04.2 to 0:05.8")
    page.get_by_role("button", name="Play beside").first.click()
    expect(page.locator(".clock")).to_have_text(["0:05.8", "0:01.6"])
    page.keyboard.press("Escape")
    page.get_by_role("link", name="Duplicates").click()
    expect(page.locator(".badge")).to_have_text(["keep", "copy"])
    page.get_by_role("button", name="Play side by side").first.click()
    expect(page.locator("video")).to_have_count(2)


@pytest.mark.parametrize("has_tls", [False, True])
def test_signing_in_and_out_and_playing_from_s3(s3, bucket, tmp_path, page, has_tls):
    if has_tls and not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    page.expected += [401]
    s3.put_object(Bucket=bucket, Key="a.mp4", Body=write_video(tmp_path / "a.mp4", shot(1, 30)).read_bytes())
    quick_store(f"s3://{bucket}/store").extract(f"s3://{bucket}/a.mp4")

    def sign_in(token="sesame"):
        page.get_by_label("token").fill(token)
        page.keyboard.press("Enter")

    with (
        served(f"s3://{bucket}/store", env={"FLOBJECT_TOKEN": "sesame"}) as server,
        behind_tls(server.url, tmp_path) if has_tls else nullcontext(server.url) as url,
    ):
        page.goto(url)
        sign_in("wrong")
        expect(page.get_by_role("alert")).to_contain_text("not this server's token")
        sign_in()
        cards(page, "#listing").click()
        page.get_by_role("button", name="Play").click()
        expect(page.locator(".clock")).to_have_text("0:01.2")
        page.keyboard.press("Escape")
        assert [cookie["secure"] for cookie in page.context.cookies()] == [has_tls]
        page.context.clear_cookies()
        page.get_by_role("button", name="Play").click()
        expect(page.get_by_label("token")).to_be_focused()
        expect(page.locator("dialog")).to_be_hidden()
        sign_in()
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("token")).to_be_visible()
        assert page.context.cookies() == []


def test_nothing_scrolls_sideways_on_a_phone(library, page):
    page.set_viewport_size(PHONE)
    [hit] = library.store.search(scenery(1), k=1)
    for query in ("", f"source={hit.source_id}", f"frame={hit.frame_id}", "view=objects", "view=duplicates"):
        page.goto(f"{library.url}/?{query}")
        expect(page.locator("#listing li, #hits li").first).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"], query
    page.goto(Path(library.store.report()).as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_the_openapi_page_works_offline(site, page):
    page.goto(f"{site.url}/docs")
    paths = requests.get(f"{site.url}/openapi.json").json()["paths"]
    expect(page.locator(".opblock")).to_have_count(sum(map(len, paths.values())))
