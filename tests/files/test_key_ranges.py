"""Listing in ranges, against a list of keys with pages of a few, and against a real server."""

import random
from bisect import bisect_right
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from flobject_scale.errors import StorageError
from flobject_scale.files.key_ranges import Page, in_ranges
from flobject_scale.files.s3 import S3, _parse_objects
from flobject_scale.files.storage import Info
from flobject_scale.settings import Access
from tests.support.s3 import HAS_MINIO

PREFIX = "s3://bucket/folder/"
NUMBERED = [f"{PREFIX}clip{number:05d}.mp4" for number in range(2000)]


class Server:
    """Serves URIs in the order given, and notes where each request started."""

    def __init__(self, uris, page_size=10, ignores_start=False, order=str):
        self.uris = uris
        self.order = order
        self.page_size = page_size
        self.ignores_start = ignores_start
        self.starts = []

    def fetch(self, after, token):
        self.starts.append(after)
        start = int(token or 0)
        if after and not token and not self.ignores_start:
            start = bisect_right(self.uris, self.order(after), key=self.order)
        stop = start + self.page_size
        return Page([Info(uri, 0, "") for uri in self.uris[start:stop]], str(stop) if stop < len(self.uris) else None)

    def listed(self):
        return [file.uri for file in in_ranges(self.fetch, PREFIX)]


@given(st.sets(st.text("019/.aZé猫😀", max_size=6), min_size=20, max_size=200), st.integers(1, 5))
def test_every_key_comes_once_and_in_order(names, page_size):
    uris = sorted(PREFIX + name for name in names)
    assert Server(uris, page_size).listed() == uris


def test_a_small_folder_takes_no_more_requests_than_it_has_pages():
    server = Server(NUMBERED[:40])
    server.listed()
    assert len(server.starts) == 4


def test_a_large_folder_is_split_with_few_requests_to_spare():
    server = Server(NUMBERED)
    assert server.listed() == NUMBERED
    assert len(set(server.starts)) > 20
    assert len(server.starts) < 1.3 * 200


def test_a_server_that_keeps_no_order_is_listed_page_by_page():
    uris = random.Random(0).sample(NUMBERED, len(NUMBERED))
    assert Server(uris).listed() == uris


@given(st.sets(st.text("0a-/", max_size=6), min_size=20, max_size=200), st.integers(1, 5))
@example({f"{folder}/{number:03d}" for folder in ("a", "a-b", "c") for number in range(100)}, 5)
def test_a_server_that_walks_its_folders_loses_no_key(names, page_size):
    """It gives the folder `a` before `a-b`, though "/" sorts after "-". The first pages need not show that."""
    by_folder = partial(str.split, sep="/")
    uris = sorted((PREFIX + name for name in names), key=by_folder)
    assert Server(uris, page_size, order=by_folder).listed() == uris


def test_a_server_that_gives_nothing_after_a_key_loses_no_key():
    def fetch(after, token):
        return Page([], None) if after else Server(NUMBERED).fetch(after, token)

    assert [file.uri for file in in_ranges(fetch, PREFIX)] == NUMBERED


def test_a_server_that_cannot_start_at_a_key_gives_no_key_twice():
    assert Server(NUMBERED, ignores_start=True).listed() == NUMBERED


def test_a_range_that_fails_fails_the_listing():
    def fetch(after, token):
        if after:
            raise StorageError("down")
        return Server(NUMBERED).fetch(after, token)

    with pytest.raises(StorageError, match="down"):
        list(in_ranges(fetch, PREFIX))


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_real_server_gives_the_same_in_ranges(s3, bucket, is_flat):
    keys = [f"f/{stem}{number}{end}" for stem in ("", "a b+", "é%20") for number in range(8) for end in (".x", "/y")]
    for key in [*keys, "g"]:
        s3.put_object(Bucket=bucket, Key=key)
    fetch = partial(S3(Access())._page, f"s3://{bucket}/f", is_flat=is_flat, size=3)
    listed = [file.uri for file in in_ranges(lambda *at: fetch(*at)._replace(can_split=True), f"s3://{bucket}/f/")]
    assert listed == sorted(f"s3://{bucket}/{key}" for key in keys if key.endswith(".x") or not is_flat)


def test_minio_alone_is_not_listed_in_ranges(s3, bucket):
    for key in "ab":
        s3.put_object(Bucket=bucket, Key=key)
    assert S3(Access())._page(f"s3://{bucket}", "", None, is_flat=False, size=1).can_split != HAS_MINIO


def test_a_page_with_escaped_keys_is_left_to_botocore():
    body = b"<R><Contents><Key>a&amp;b</Key><Size>1</Size><ETag>e</ETag></Contents></R>"
    response = {"body": body}
    _parse_objects(SimpleNamespace(name="ListObjectsV2"), response, {})
    assert response["body"] == body
