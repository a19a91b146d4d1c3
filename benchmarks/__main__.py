"""Runs every benchmark at a tiny size, two at a time, and fails if one does. The figures mean nothing."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import data, parser_of, scratch
from benchmarks.tiny_data import make_tiny_data

HERE = Path(__file__).resolve().parent
MOST_SECONDS = 900


def benchmarks(folder):
    """The modules that can be run."""
    return sorted(path.stem for path in folder.glob("[!_]*.py") if '__name__ == "__main__"' in path.read_text())


def passes(name, root, tiny_data):
    """Whether a benchmark ends well. With no arguments it runs all of its parts."""
    environment = os.environ | {"FLOBJECT_TINY": "1", "FLOBJECT_DATA": str(tiny_data), "PYTHONPATH": str(root)}
    command, started = ["timeout", str(MOST_SECONDS), sys.executable, "-m", f"benchmarks.{name}"], time.monotonic()
    with scratch() as folder:  # for the results that a benchmark keeps
        run = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    outcome = f"FAILED with status {run.returncode}\n{run.stdout.decode(errors='replace')}" if run.returncode else "ok"
    print(f"{name}, {time.monotonic() - started:.0f} s: {outcome}", flush=True)
    return run.returncode == 0


def run_all(names, root, tiny_data):
    with ThreadPoolExecutor(2) as threads:
        passed = list(threads.map(lambda name: passes(name, root, tiny_data), names))
    if not all(passed):
        sys.exit("failed: " + ", ".join(name for name, is_ok in zip(names, passed, strict=True) if not is_ok))


def main():
    names = parser_of(__doc__, benchmarks(HERE)).parse_args().parts
    with scratch() as folder:
        make_tiny_data(data(""), folder)
        run_all(names, HERE.parent, folder)


if __name__ == "__main__":
    main()
