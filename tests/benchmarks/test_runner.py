import pytest

from benchmarks.__main__ import benchmarks, run_all

MAIN = 'if __name__ == "__main__":\n    '


def test_the_runner_finds_every_benchmark_and_names_those_that_fail(tmp_path):
    folder = tmp_path / "benchmarks"
    folder.mkdir()
    (folder / "__init__.py").touch()
    (folder / "helper.py").write_text("raise SystemExit(1)")
    (folder / "rotten.py").write_text(f"import no_such_module\n{MAIN}pass")
    (folder / "sound.py").write_text(f"import os\n{MAIN}assert os.environ['FLOBJECT_TINY']")
    with pytest.raises(SystemExit, match=r"^failed: rotten$"):
        run_all(benchmarks(folder), tmp_path, tmp_path)
