"""Any number of encoders in one store."""

from pathlib import Path

import cv2
import pytest

from flobject_scale.encoders import base
from flobject_scale.encoders.base import Encoder, register
from flobject_scale.encoders.builtin import Gist
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.search.index.segments import IvfBuilder
from tests.support.films import scenery
from tests.support.stores import make_corpus, quick_store, rows


class Colours(Encoder):
    name = "colours"

    def encode(self, pictures):
        return [cv2.resize(picture, (4, 4), interpolation=cv2.INTER_AREA).astype("f4") / 1000 for picture in pictures]


@pytest.fixture
def colours(monkeypatch):
    monkeypatch.setitem(base.ENCODERS, Colours.name, None)  # so that it is gone afterwards
    register(Colours)


def files(store, pattern):
    return set(Path(store.folder.uri).glob(pattern))


def best(store, seed, by):
    return Path(store.search(scenery(seed), by=by)[0].source).name


def test_a_new_encoder_is_one_class_and_one_registration(store, colours, corpus, tmp_path):
    others = files(store, "features/*/*") | files(store, "index/*/*")
    store.index("colours")
    assert others < files(store, "features/*/*") | files(store, "index/*/*")
    store.run(make_corpus(tmp_path / "more", [6]))
    assert best(store, 6, "colours") == "clip6.mp4"

    store.remove(corpus / "clip2.mp4")
    store.compact()
    assert best(store, 2, "colours") != "clip2.mp4"
    assert len([row for row in rows(store, "features") if "colours" in row]) == store.status().frames

    [file] = files(store, "features/colours-*/*")
    file.write_bytes(b"")
    assert [Path(store.folder.uri, damage.path) for damage in store.verify()] == [file]
    store.index()
    assert store.verify() == []


def test_a_new_version_of_its_code_encodes_again(store, colours, monkeypatch):
    store.index("colours")
    before = files(store, "features/colours-*/*")
    monkeypatch.setattr(Colours, "version", 2)
    with pytest.raises(FlobjectError, match="index --by colours"):
        quick_store(store.folder.uri).search(scenery(1), by="colours")
    store.index()
    assert len(files(store, "features/colours-*/*") - before) == len(files(store, "features/colours-*/*")) == 1


def test_a_dropped_index_is_no_longer_kept_current(store, colours):
    store.index("colours")
    store.index("colours", drop=True)
    store.index()
    assert files(store, "*/colours-*/*") == set()
    with pytest.raises(UsageError, match="other than its default"):
        store.index("gist", drop=True)


def test_a_new_vocabulary_recomputes_nothing_else_and_the_old_index_answers_meanwhile(store, monkeypatch):
    store.index("words")
    before = store.search(scenery(1), by="words")
    monkeypatch.setattr(Gist, "encode", lambda *_: pytest.fail("gist was computed again"))
    changed = quick_store(store.folder.uri, features__words=25)
    changed.vocabulary()
    with monkeypatch.context() as patch:
        patch.setattr(IvfBuilder, "update", lambda builder: 1 / builder.key.startswith("gist"))
        with pytest.raises(ZeroDivisionError):
            changed.index()
    assert store.search(scenery(1), by="words") == before
    changed.index()
    assert store.search(scenery(1), by="words") != before
    assert len(files(store, "vocabulary/*")) == len(files(store, "features/words-*/*")) == 1
