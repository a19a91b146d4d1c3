"""Outlives the driver by a moment, to end what is left of its embedded Ray and delete that Ray's folder.

After `kill -9`, Ray's agents would otherwise linger for a minute.
"""

import select
import shutil
import signal
import sys
from contextlib import suppress

import psutil


def main(folder: str, driver_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    ours: set[psutil.Process] = set()
    pause = 0.25  # Ray's lasting processes all appear early, and looking for them is not free
    while not select.select([sys.stdin], [], [], pause)[0]:  # until the driver's end of the pipe closes
        pause = min(pause * 1.05, 30)
        with suppress(psutil.Error):
            for process in psutil.Process(driver_pid).children(recursive=True):
                with suppress(psutil.Error):
                    if process != psutil.Process() and (
                        process.parent() in ours or folder in " ".join(process.cmdline())
                    ):
                        ours.add(process)
    for process in ours:
        with suppress(psutil.Error):
            process.kill()  # psutil checks that the id still means the same process
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
