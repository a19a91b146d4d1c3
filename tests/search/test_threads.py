"""Answers do not depend on how many threads BLAS has."""

import threading

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from flobject_scale.cluster.blas import one_blas_thread
from flobject_scale.vision.gist import gist
from tests.support.films import scenery


def numpy_threads():
    [threads] = (library["num_threads"] for library in threadpool_info() if "numpy" in library["filepath"])
    return threads


def test_overlapping_queries_leave_the_callers_threads_as_they_were():
    before = numpy_threads()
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
    assert numpy_threads() == before


def test_a_search_is_the_same_for_any_number_of_threads(reference):
    pictures = [scenery(seed) for seed in range(8)]

    def answers(threads):
        with threadpool_limits(threads):
            encoded = reference.searching(lambda _: np.array([gist(picture) for picture in pictures]))
            return encoded.tobytes(), [reference.search(picture) for picture in pictures]

    assert answers(2) == answers(1)
    assert answers(3) == answers(1)
