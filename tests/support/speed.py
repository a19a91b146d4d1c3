"""A pytest plugin that stops the suite from wasting time. It is loaded before numpy, which reads the environment."""

import ctypes
import gc
import os
import platform
import sys

import pytest

# They start first, so that no process is left to finish one alone at the end.
LONG_FILES = ("test_jobs.py", "test_manual.py", "test_page.py", "test_ray.py", "test_learned.py", "test_autoscaling.py")
_M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
_M_MMAP_MAX = -4

# BLAS threads spin while they wait for each other, which takes long when other tests keep the cores busy.
# Tests about threads ask for more, with `threadpool_limits` or the `default_threads` fixture.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  # or Ray's workers get only what other tests leave

# Hundreds of processes import the package, and each would compile it again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


def pytest_configure():
    os.fsync = lambda descriptor: None  # only a power cut could tell; child processes still sync
    if platform.libc_ver()[0] == "glibc":
        _reuse_freed_memory()


def _reuse_freed_memory():
    """Keep large arrays on the heap, so that the kernel does not have to map and zero each of them."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**28)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    ranks = {name: rank for rank, name in enumerate(LONG_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


def pytest_collection_finish():
    gc.freeze()  # the collector would otherwise walk all of torch, Ray and numba again and again
