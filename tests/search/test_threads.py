"""Answers do not depend on how many threads BLAS has."""

import threading

from threadpoolctl import threadpool_info

from flobject_scale.cluster.blas import one_blas_thread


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
