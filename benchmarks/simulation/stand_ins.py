"""What a stand-in for a kind of task is, and what it may use to make up a result."""

import hashlib
import inspect
import random
import secrets
from abc import ABC, abstractmethod
from functools import partial

from flobject_scale.store.folder import File

STAND_INS = {}


def name_of(function):
    """A task function's name, as "module.function". After ":" comes any bound table's stage, or wrapped function."""
    bound = function.args if isinstance(function, partial) else ()
    while isinstance(function, partial):
        function = function.func
    name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
    if bound and inspect.isfunction(bound[0]):
        return f"{name}:{bound[0].__name__}"
    return f"{name}:{bound[0].stage}" if bound and hasattr(bound[0], "stage") else name


class StandIn(ABC):
    """Takes the place of one task function. A function that has none is really run, and takes the time that it took."""

    name: str
    command = "run"  # after whose real run it can be tried
    work: tuple[str, ...]  # the amounts that its time grows with
    driver_module = None  # the function's, if the driver calls it itself. Its last argument then counts as the task

    def __init_subclass__(cls):
        if "name" in vars(cls):
            STAND_INS[cls.name] = cls()

    @property
    def function_name(self):
        return self.name.partition(".")[2]

    @abstractmethod
    def amounts(self, function, task, result):
        """Named quantities of a task and its result, whether that is real or made up."""

    @abstractmethod
    def result(self, world, function, task):
        """Make up what the function would return."""

    def note_seconds(self, result, seconds):
        """Put a task's simulated seconds into a result that reports its own."""
        return

    def trials(self, work):
        """Further (function, tasks) to time after the real run, where its own tasks are too few or too small."""
        return ()


class World:
    """What the simulated workers know. It lives in their process, so that the driver's memory is its own."""

    def __init__(self, calibration, corpus):
        self.calibration = calibration
        self.corpus = corpus
        self.random = random.Random(0)
        self.bytes_written = 0
        self.contents = {}  # by the path of a made-up file: whatever a later stand-in needs to know of it

    def file(self, outbox, place, suffix, size, **fields):
        """The log's entry for a file that is only counted, and not written. A driver that reads it fails."""
        self.bytes_written += round(size)
        path = f"{place}/c{outbox.claim:010d}-{secrets.token_hex(8)}.{suffix}"
        return File(path=path, size=round(size), sha256=hashlib.sha256(path.encode()).hexdigest(), **fields)
