"""The machine's cache of ranges of files in a bucket."""

import errno
import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from flobject_scale.settings import Access
from flobject_scale.store.folder import Folder, Outbox
from flobject_scale.store.ranges import REQUEST_BYTES, RangeCache
from flobject_scale.store.sparse_copies import PAGE, delete_copies
from tests.support.s3 import proxy

CONTENT = np.random.default_rng(0).bytes(100 * PAGE + 7)
PART = (3 * PAGE + 5, 9 * PAGE)
WHOLE = (0, len(CONTENT))
LARGE = 10**9


@pytest.fixture(scope="module")
def server(s3):
    with proxy(s3.meta.endpoint_url) as server:
        yield server


@pytest.fixture
def folder(bucket, server, index_cache):
    return Folder(f"s3://{bucket}/store", Access(endpoint_url=server.url))


def put(folder, suffix="arrow"):
    return Outbox(folder, 0).put("index/gist", suffix, CONTENT)


def reads_right(cache, file, byte_range=PART):
    [mapped] = cache.read([(file, [byte_range])])
    return mapped.data[slice(*byte_range)].tobytes() == CONTENT[slice(*byte_range)]


def is_cached(folder, server, file):
    server.requests.clear()
    list(RangeCache(folder, LARGE).read([(file, [WHOLE])]))
    return not server.requests


def test_only_the_user_can_read_a_copy(folder, index_cache):
    reads_right(RangeCache(folder, LARGE), put(folder))
    [copy] = index_cache.iterdir()
    assert [path.stat().st_mode & 0o077 for path in (index_cache, copy)] == [0, 0]


@pytest.mark.parametrize("loss", ["a page", "the end"])
def test_what_a_power_cut_lost_is_fetched_again(folder, index_cache, loss):
    file = put(folder)
    reads_right(RangeCache(folder, LARGE), file)
    [copy] = index_cache.iterdir()
    with copy.open("r+b") as stream:
        stream.seek(5 * PAGE)
        if loss == "a page":
            stream.write(bytes(PAGE))
        else:
            stream.truncate()
    assert reads_right(RangeCache(folder, LARGE), file)


def test_a_disk_that_fills_up_costs_no_answer(folder, monkeypatch):
    cache = RangeCache(folder, LARGE)
    file = put(folder)
    reads_right(cache, file)
    monkeypatch.setattr(os, "pwrite", Mock(side_effect=OSError(errno.ENOSPC, "full")))
    assert reads_right(cache, file, WHOLE)


def test_a_folder_that_cannot_be_written_gives_one_warning(folder, index_cache):
    index_cache.touch()  # even root cannot write into that
    warnings = []
    cache = RangeCache(folder, LARGE, warnings.append)
    assert all(reads_right(cache, put(folder)) for _ in range(2))
    assert len(warnings) == 1


def test_copies_leave_half_of_a_small_disk_free(folder, index_cache, monkeypatch):
    monkeypatch.setattr("flobject_scale.store.sparse_copies._LEAST_FREE_BYTES", 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=len(CONTENT) // 2))
    reads_right(RangeCache(folder, LARGE), put(folder), WHOLE)
    assert list(index_cache.iterdir()) == []


def test_the_least_recently_used_block_goes_first(folder, server):
    cache = RangeCache(folder, round(3.5 * len(CONTENT)))
    codes = put(folder, "faiss")
    first, second, third = (put(folder) for _ in range(3))
    for file in (codes, first, second, first, third):
        reads_right(cache, file, WHOLE)
    assert [is_cached(folder, server, file) for file in (codes, first, second, third)] == [True, True, False, True]


def test_other_files_in_the_folder_are_left_alone(folder, index_cache):
    index_cache.mkdir()
    (index_cache / "notes.txt").write_bytes(CONTENT)
    reads_right(RangeCache(folder, 1), put(folder))
    assert [path.name for path in index_cache.iterdir()] == ["notes.txt"]


def test_a_copy_that_is_replaced_during_a_read_costs_no_answer(folder):
    file = put(folder)

    def wanted():
        yield file, [PART]
        delete_copies(folder)
        reads_right(RangeCache(folder, LARGE), file, (0, 1))

    [mapped] = RangeCache(folder, LARGE).read(wanted())
    assert mapped.data[slice(*PART)].tobytes() == CONTENT[slice(*PART)]


@pytest.mark.parametrize(("capacity", "expected"), [(LARGE, REQUEST_BYTES), (len(CONTENT) - 1, PAGE)])
def test_batch_work_makes_larger_requests_if_the_index_fits(folder, server, capacity, expected):
    cache = RangeCache(folder, capacity)
    file = put(folder)
    cache.expect_reads_all_over([file])
    reads_right(cache, file, (1, 2))
    *_, header, _ = server.requests[-1]
    assert header == f"bytes=0-{expected - 1}"


def wrong_reads(folder, files, seed):
    cache = RangeCache(folder, len(CONTENT))
    random = np.random.default_rng(seed)
    ranges = np.sort(random.integers(len(CONTENT), size=(40, 2))).tolist()
    return sum(not reads_right(cache, files[random.integers(len(files))], byte_range) for byte_range in ranges)


def test_processes_that_evict_each_others_copies_read_right(folder):
    files = [put(folder) for _ in range(3)]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        assert list(processes.map(wrong_reads, [folder] * 2, [files] * 2, range(2))) == [0, 0]
