import re
import shutil
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.support.films import scenery, shot, write_video
from tests.support.serving import served
from tests.support.stores import quick_store
from tests.support.streets import few_negatives, street, write_streets


@pytest.fixture(scope="session")
def site(reference, tmp_path_factory):
    """A server on a store with videos, labels, a hostile name, and a codec that no browser plays."""
    folder = write_streets(tmp_path_factory.mktemp("site"))
    hostile = "<img src=x onerror=alert(1)>.mp4"
    write_video(folder / "films" / hostile, shot(20, 30))
    write_video(folder / "films/old.avi", [*shot(21, 20), *shot(22, 20)], codec="msmpeg4")
    store = quick_store(shutil.copytree(reference.folder.uri, folder / "store"))
    store.run(folder / "films")
    (folder / "classes.txt").write_text("0 sky\n3 <b>car</b>\n7 road\n")
    (folder / "few.txt").write_text("\n".join(map(str, range(9))))
    with few_negatives():
        store.import_labels(
            folder / "masks", folder / "images", classes=folder / "classes.txt", only=folder / "few.txt"
        )
    for name, picture in (("query.jpg", scenery(20)), ("street.png", street(50)[0])):
        Image.fromarray(picture).save(folder / name)
    with served(store.folder.uri, "--set=serve.upload_mb=2") as server:
        yield SimpleNamespace(url=server.url, store=store, folder=folder, hostile=hostile)


@pytest.fixture(scope="module")
def window():
    """One browser window for a module's tests. Opening one costs far more than a tab does."""
    from playwright.sync_api import expect, sync_playwright

    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        context = browser.new_context(ignore_https_errors=True)
        context.new_page()  # the window would close with its last tab
        yield context


@pytest.fixture
def page(window):
    """It fails a test that leaves a fault. `page.expected` takes the HTTP statuses that the test provokes."""
    window.clear_cookies()
    page = window.new_page()
    faults = []
    page.expected = []
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
    page.on(
        "request",
        lambda request: re.match(r"data:|blob:|file:|https?://127.0.0.1:", request.url) or faults.append(request.url),
    )
    yield page
    page.close()
    assert [fault for fault in faults if not any(f"status of {status}" in fault for status in page.expected)] == []
