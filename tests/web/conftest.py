import shutil
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.support.films import scenery, shot, write_video
from tests.support.serving import served
from tests.support.stores import quick_store
from tests.support.streets import street, write_streets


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
    store.import_labels(folder / "masks", folder / "images", classes=folder / "classes.txt", only=folder / "few.txt")
    for name, picture in (("query.jpg", scenery(20)), ("street.png", street(50)[0])):
        Image.fromarray(picture).save(folder / name)
    with served(store.folder.uri, "--set=serve.upload_mb=2") as server:
        yield SimpleNamespace(url=server.url, store=store, folder=folder, hostile=hostile)
