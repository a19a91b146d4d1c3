"""Paged tables, against a dictionary."""

import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flobject_scale.settings import Access
from flobject_scale.store import pages
from flobject_scale.store.entries import Name, Source
from flobject_scale.store.folder import Folder
from flobject_scale.store.reader import Reader
from flobject_scale.store.writer import Writer

KEYS = st.text("ab/é", min_size=1, max_size=3)
COMMIT = st.dictionaries(KEYS, st.none() | st.integers(0, 2), max_size=12)


@pytest.fixture(autouse=True, scope="module")
def small_pages():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pages, "PAGE_ROWS", 3)
        patch.setattr("os.fsync", lambda _: None)
        yield


def assert_same(table, expected, probe):
    ordered = sorted(expected.values(), key=lambda row: row.name)
    assert list(table.rows()) == ordered
    assert list(table.backwards()) == ordered[::-1]
    assert list(table.rows(probe)) == [row for row in ordered if row.name >= probe]
    assert table.get_many([probe, *expected]) == expected
    with_prefix = [row for row in ordered if row.name.startswith(probe)]
    assert [row for part in table.scan(probe) for row in table.rows_in(part)] == with_prefix
    assert sorted(table.starting_with([probe]), key=lambda row: row.name) == with_prefix
    assert table.total("with frames") == sum(bool(row.frames) for row in ordered)


@given(st.lists(st.lists(COMMIT, min_size=1, max_size=2), min_size=1, max_size=3), KEYS)
def test_a_table_is_its_commits_before_and_after_they_are_folded_into_pages(runs, probe):
    with tempfile.TemporaryDirectory() as uri:
        folder, expected = Folder(uri, Access()), {}
        reader = Reader(folder)
        for commits in runs:
            with Writer(folder) as writer:
                for changes in commits:
                    rows = {key: Name(name=key, frames=frames or 0) for key, frames in changes.items()}
                    deleted = [rows.pop(key) for key, frames in changes.items() if frames is None]
                    writer.commit(put=rows.values(), delete=deleted)
                    expected = {key: row for key, row in (expected | rows).items() if changes.get(key, 0) is not None}
                    assert_same(reader.catalogue().names, expected, probe)
            assert_same(reader.catalogue().names, expected, probe)
            assert set(folder.paths("catalogue")) == reader.state().listed().keys()


def test_one_change_rewrites_one_page(tmp_path):
    folder = Folder(str(tmp_path), Access())
    with Writer(folder) as writer:
        writer.commit(put=[Name(name=f"{number:02d}") for number in range(30)])
    before = set(folder.paths("catalogue/names"))
    with Writer(folder) as writer:
        writer.commit(put=[Name(name="17", frames=1)])
    assert len(before - set(folder.paths("catalogue/names"))) == 1


def test_a_page_that_lacks_a_later_column_gives_none_for_it(tmp_path, monkeypatch):
    folder, source = Folder(str(tmp_path), Access()), Source(source_id="a", source="a", names=("a",), kind="video")
    encoded = pages.tables.encoded
    monkeypatch.setattr(
        pages.tables, "encoded", lambda rows, **options: encoded(rows.drop_columns("timecode"), **options)
    )
    with Writer(folder) as writer:
        writer.commit(put=[source])
    assert Reader(folder).state().pages()
    assert next(Reader(folder).catalogue().sources.scan())["timecode"].to_pylist() == [None]


def test_a_catalogue_from_before_condensing_is_readable_until_the_release(tmp_path, monkeypatch):
    folder = Folder(str(tmp_path), Access())
    with Writer(folder) as writer:
        writer.commit(put=[Name(name="a")])
    with Writer(folder) as writer:
        writer.commit(put=[Name(name="b")])
        earlier = writer.catalogue
        monkeypatch.setattr("flobject_scale.store.writer._LEAST_PENDING_ROWS", 1)
        monkeypatch.setattr("flobject_scale.store.writer._LISTED_ALWAYS", -1)  # or the release would list all files
        writer.condense()
        assert earlier.state.listed().keys() <= set(folder.paths("catalogue"))
    assert set(folder.paths("catalogue")) == writer.state.listed().keys()
