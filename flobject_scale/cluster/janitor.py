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
    while True:
        with suppress(psutil.Error):
            for child in psutil.Process(driver_pid).children():
                with suppress(psutil.Error):
                    if child != psutil.Process() and folder in " ".join(child.cmdline()):
                        ours |= {child, *child.children(recursive=True)}
        if select.select([sys.stdin], [], [], 0.25)[0]:  # the driver's end of the pipe has closed
            break
    for process in ours:
        with suppress(psutil.Error):
            process.kill()  # psutil checks that the id still means the same process
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
