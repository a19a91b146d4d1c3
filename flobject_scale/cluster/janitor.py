"""Outlives the driver by a moment, to end what is left of its embedded Ray and delete that Ray's folder.

After `kill -9`, Ray's agents would otherwise linger for a minute.
"""

import select
import shutil
import signal
import sys
from contextlib import suppress

import psutil

# Seconds between looks. Ray's lasting processes all appear early, and looking for them is not free.
_FIRST_PAUSE = 0.25
_PAUSE_GROWTH = 1.05
_LONGEST_PAUSE = 30


def main(folder: str, driver_pid: int) -> None:
    """Track Ray's processes until the driver closes our stdin, or dies. Then kill them, and delete Ray's folder."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    ray_processes: set[psutil.Process] = set()
    pause = _FIRST_PAUSE
    while not select.select([sys.stdin], [], [], pause)[0]:
        pause = min(pause * _PAUSE_GROWTH, _LONGEST_PAUSE)
        with suppress(psutil.Error):
            _add_ray_processes(ray_processes, psutil.Process(driver_pid), folder)
    for process in ray_processes:
        with suppress(psutil.Error):
            process.kill()  # psutil checks that the id still means the same process
    shutil.rmtree(folder, ignore_errors=True)


def _add_ray_processes(ray_processes: set[psutil.Process], driver: psutil.Process, folder: str) -> None:
    """Add the driver's descendants that have Ray's folder on their command line, or whose parent is in the set."""
    for process in driver.children(recursive=True):
        with suppress(psutil.Error):
            if process == psutil.Process():
                continue
            if process.parent() in ray_processes or folder in " ".join(process.cmdline()):
                ray_processes.add(process)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
