"""Simulated time: it runs while the driver works, stops for the simulation's own work, and leaps over waits."""

import sys
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

# These talk to the real storage server, and so keep real time.
_ON_REAL_TIME = ("flobject_scale.files", "flobject_scale.store")


class Clock:
    def __init__(self):
        self._offset = -time.monotonic()
        self._stopped_at = None
        self._cpu_offset = -time.process_time()

    def now(self):
        return time.monotonic() + self._offset if self._stopped_at is None else self._stopped_at

    def cpu_seconds(self):
        """The driver's CPU time so far."""
        return time.process_time() + self._cpu_offset

    def leap(self, seconds, *, is_cpu=False):
        """Let time pass at once. With `is_cpu`, the driver counts as having computed meanwhile."""
        self._offset += seconds
        if self._stopped_at is not None:
            self._stopped_at += seconds
        if is_cpu:
            self._cpu_offset += seconds

    @contextmanager
    def stopped(self):
        self._stopped_at = self.now()
        cpu_before = time.process_time()
        try:
            yield
        finally:
            self._offset = self._stopped_at - time.monotonic()
            self._stopped_at = None
            self._cpu_offset -= time.process_time() - cpu_before

    @contextmanager
    def in_force(self):
        """Have the package's loaded modules read this clock."""
        simulated = SimpleNamespace(**vars(time) | {"monotonic": self.now})
        with ExitStack() as patches:
            for name, module in list(sys.modules.items()):
                is_ours = name.startswith("flobject_scale.") and not name.startswith(_ON_REAL_TIME)
                if is_ours and vars(module).get("time") is time:
                    patches.enter_context(mock.patch.object(module, "time", simulated))
            yield
