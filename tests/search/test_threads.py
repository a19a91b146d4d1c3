"""Answers do not depend on how many threads BLAS has."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from flobject_scale.cluster.blas import one_blas_thread
from flobject_scale.vision.gist import gist
from tests.support.films import scenery


def numpy_threads():
    [threads] = (library["num_threads"] for library in threadpool_info() if "numpy" in library["filepath"])
    return threads


def set_blas_threads(count):
    """From a thread that then ends. While the thread that set a limit lives, no other can change it."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(threadpool_limits, count, "blas").result()


@pytest.fixture
def two_blas_threads():
    before = numpy_threads()
    set_blas_threads(2)
    yield
    set_blas_threads(before)


def test_overlapping_queries_leave_the_callers_threads_as_they_were(two_blas_threads):
    entered = threading.Event()
    may_leave = threading.Event()

    def first_query():
        with one_blas_thread():
            entered.set()
            may_leave.wait()

    first = threading.Thread(target=first_query)
    first.start()
    entered.wait()
    with one_blas_thread():
        during = numpy_threads()
        may_leave.set()
        first.join()
    assert during == 1
    assert numpy_threads() == 2


def test_a_search_is_the_same_for_any_number_of_threads(reference):
    pictures = [scenery(seed) for seed in range(8)]

    def answers(threads):
        with threadpool_limits(threads):
            encoded = reference.searching(lambda _: np.array([gist(picture) for picture in pictures]))
            return encoded.tobytes(), [reference.search(picture) for picture in pictures]

    assert answers(2) == answers(1)
    assert answers(3) == answers(1)


LATE_IMPORT = """
from threadpoolctl import threadpool_info
from flobject_scale.cluster.pool import one_thread

with one_thread():
    known = len(threadpool_info())
import faiss
before = threadpool_info()
assert len(before) > known
with one_thread():
    assert {library["num_threads"] for library in threadpool_info()} == {1}
assert threadpool_info() == before
"""


def test_a_task_has_one_thread_even_in_a_library_that_was_loaded_after_the_last_task(default_threads):
    subprocess.run([sys.executable, "-c", LATE_IMPORT], check=True)
