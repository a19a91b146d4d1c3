"""A submitted job's entry point. It needs nothing but Ray, so that it can say what else the cluster lacks."""

import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

NEEDS = "flobject-needs.txt"  # in the job's folder: the requirements of the package that came with it
STDOUT_MARK = "result: "  # a job has one log, so this starts each line of results


def unmet(requirements: list[str]) -> list[str]:
    """Return the pip requirements that this Python lacks, or has in a version that does not fit."""
    lacking = []
    for requirement in map(Requirement, requirements):
        installed = next(iter(metadata.distributions(name=requirement.name)), None)
        if not (installed and requirement.specifier.contains(installed.version, prereleases=True)):
            lacking.append(str(requirement))
    return lacking


class _Marked:
    """Stands in for stdout, and writes each whole line there after the mark."""

    def __init__(self) -> None:
        self._stdout = sys.stdout
        self._unfinished_line = ""

    def write(self, text: str) -> int:
        *lines, self._unfinished_line = (self._unfinished_line + text).split("\n")
        self._stdout.write("".join(f"{STDOUT_MARK}{line}\n" for line in lines))
        return len(text)

    def flush(self) -> None:
        self._stdout.flush()


def main() -> None:
    """Check that the cluster has what the package needs, and then run the command line with its results marked."""
    if lacking := unmet(Path(NEEDS).read_text().splitlines()):
        sys.exit(
            f"error: the cluster lacks {', '.join(lacking)}; build its image from deploy/Dockerfile, or install those"
        )
    from flobject_scale import cli

    sys.stdout = _Marked()
    cli.main()


if __name__ == "__main__":
    main()
