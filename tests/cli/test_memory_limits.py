"""Under `ulimit -v` or `-d`, a command works, or soon ends with a message about memory."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.stores import FLOBJECT, QUICK_OPTIONS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")


def under(limit, *command):
    """Run a command under a limit. One that spins is ended by a limit on its processor time."""
    script = f'ulimit {limit} -t 200 && exec "$@"'
    env = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    return subprocess.run(["bash", "-c", script, "bash", *map(str, command)], env=env, capture_output=True, text=True)


@pytest.fixture
def extract(corpus, tmp_path):
    return [FLOBJECT, "extract", corpus / "clip0.mp4", "--store", tmp_path / "store", *QUICK_OPTIONS]


def test_extract_works_in_two_gigabytes(extract):
    result = under("-v 2000000", *extract)
    assert result.returncode == 0, result.stderr


def test_a_program_that_imports_the_package_reserves_little_too():
    program = "import flobject_scale.pipeline, scipy.linalg, psutil; print(psutil.Process().memory_info().vms)"
    assert int(under("-v 2000000", sys.executable, "-c", program).stdout) < 10**9


@pytest.mark.parametrize(("limit", "options"), [("-v 600000", []), ("-d 100000", []), ("-v 1500000", ["--workers=2"])])
def test_too_low_a_limit_is_named_in_one_line(extract, limit, options):
    result = under(limit, *extract, *options)
    assert result.returncode == 1
    assert re.fullmatch(f"error: .*`ulimit {limit[:2]}` limits each process.*\n", result.stderr)
