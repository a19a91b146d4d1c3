import contextlib
import os
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.main import get_command

from flobject_scale.cli import app
from flobject_scale.cli.packing import batch_commands, packed
from flobject_scale.cluster.pool import LocalPool
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.ingest.listing.csv_list import read_rows
from flobject_scale.ingest.listing.inputs import list_inputs
from flobject_scale.job import NEEDS, unmet
from flobject_scale.settings import Access
from flobject_scale.upkeep import node_check, opening
from tests.support.stores import quick_store
from tests.support.streets import write_streets

COMMANDS = get_command(app).commands
JOBS = Path(__file__).parents[2] / "jobs"


def as_received(words, folder):
    name, *arguments = shlex.split(shlex.join(packed(COMMANDS[words[0]], words, folder)))
    return COMMANDS[name].make_context(name, arguments).params


@given(st.text(st.characters(exclude_characters="\0/", codec="utf-8"), min_size=1))
def test_arguments_arrive_as_typed(tmp_path_factory, text):
    words = ["run", f"s3://b/{text}", "--store", f"s3://s/{text}", "--exclude", text, "--retry-failed"]
    got = as_received(words, tmp_path_factory.mktemp("job"))
    assert list(got["sources"]) == [words[1]]
    assert got["store"] == words[3]
    assert list(got["exclude"]) == [text]
    assert got["retry_failed"] is True


def test_the_files_of_columns_travel_and_are_not_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("job")
    Path("it's $HOME.py").write_text("raise SystemExit")
    Path("my.toml").write_text("""columns.functions = ["it's $HOME.py:red"]""")
    got = as_received(["run", "--store=here", "--config=my.toml", "--column=tools.colours:blue"], tmp_path / "job")
    from_file, from_module = got["columns"]
    assert Path("job", from_file.removesuffix(":red")).resolve().is_relative_to(tmp_path / "job")
    assert Path("job", from_file.removesuffix(":red")).read_text() == "raise SystemExit"
    assert from_module == "tools.colours:blue"
    assert not got["sets"]


def test_local_paths_lists_and_settings_travel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("job", "lists"):
        os.mkdir(folder)
    Path("lists/pairs.csv").write_text("image;next_image\na,1.jpg;b.jpg\nc.jpg;\n", "utf-16")
    Path("my.toml").write_text("[train]\nsweeps = 7\nseed = 1")
    words = ["run", "lists/pairs.csv", "films", "--store=here", "--config=my.toml", "--set=train.seed=2"]
    got = as_received(words, tmp_path / "job")
    assert got["store"] == str(tmp_path / "here")
    assert got["sources"][1] == str(tmp_path / "films")
    assert got["config"] is None
    assert list(got["sets"]) == ["train.sweeps=7", "train.seed=2"]
    rows = read_rows(Path("job", got["sources"][0]).read_bytes(), "/elsewhere/list.csv")
    assert [(row.path, row.partner) for row in rows] == [
        (f"{tmp_path}/lists/a,1.jpg", f"{tmp_path}/lists/b.jpg"),
        (f"{tmp_path}/lists/c.jpg", ""),
    ]
    assert unmet([*Path("job", NEEDS).read_text().splitlines(), "numpy<1", "no-such-thing"]) == [
        "numpy<1",
        "no-such-thing",
    ]
    with pytest.raises(UsageError, match="holds a secret"):
        as_received(["index", "--store=s", "--set=store.endpoint_url=http://me:secret@host"], tmp_path / "job")


def test_a_job_excludes_what_a_local_run_would(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("job", "films"):
        os.mkdir(folder)
    for name in ("films/a.mp4", "films/b.mp4"):
        Path(name).touch()
    Path("films/list.csv").write_text("path\na.mp4\nb.mp4")
    for source, pattern, count in (
        ("films", "films/a.mp4", 1),
        ("films/list.csv", "films", 2),
        ("films/list.csv", "b.*", 1),
    ):
        local, got = (
            list_inputs([source], Access(), exclude=[pattern]),
            as_received(["run", source, "--store=s", f"--exclude={pattern}"], tmp_path / "job"),
        )
        with contextlib.chdir("job"):
            assert list_inputs(got["sources"], Access(), exclude=got["exclude"] or ()).inputs == local.inputs
        assert len(local.inputs) == count
    with pytest.raises(UsageError, match="with no keys"):
        as_received(["index", "--store=s3://me:secret@bucket/store"], tmp_path / "job")


def test_a_job_names_what_the_cluster_lacks(tmp_path):
    (tmp_path / NEEDS).write_text("numpy>=999")
    result = subprocess.run([sys.executable, "-m", "flobject_scale.job"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert "lacks numpy>=999" in result.stderr


def test_the_probe_names_each_fault_and_its_fix(store, tmp_path):
    from flobject_scale.files.storage import Info
    from flobject_scale.store.folder import Folder, Outbox

    fine = node_check.Expected(Outbox(store.folder, 0), store.settings(), node_check.versions(store.settings()), [])
    node_check.check_node(fine)
    assert not sys.modules["ray"].is_initialized()
    for change, message in (
        ({"versions": fine.versions | {"numpy": "1.0"}}, r"has numpy 2.*install numpy==1\.0"),
        (
            {"outbox": Outbox(Folder(str(tmp_path / "unmounted"), store.folder.access), 0)},
            "cannot use the store.*mount",
        ),
        ({"sources": [Info(str(tmp_path / "gone.mp4"), 1, "1")]}, "cannot read the sources.*mount"),
    ):
        with pytest.raises(FlobjectError, match=message):
            node_check.check_node(fine._replace(**change))


def test_the_nodes_of_duplicates_must_read_the_sources_that_the_driver_can(tmp_path, corpus, monkeypatch):
    films = Path(shutil.copytree(corpus, tmp_path / "films", ignore=shutil.ignore_patterns("clip[2-9]*")))
    store = quick_store(tmp_path / "store")
    store.extract(films)
    (films / "clip0.mp4").unlink()
    probes = []
    monkeypatch.setattr(opening, "pool_of", lambda *arguments: probes.append(arguments[-1]) or LocalPool())
    with opening.working(store.folder, {}, store.progress, workers=0, command="duplicates"):
        check = probes[0]()
        check()
        films.rename(tmp_path / "unmounted")
        with pytest.raises(FlobjectError, match="cannot read the sources"):
            check()


def test_the_example_jobs_run(store, corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("flobject_scale.open_store", lambda uri, config=None: store, raising=False)
    streets = write_streets(tmp_path)
    for path in sorted(streets.glob("masks/*"))[6:]:
        path.unlink()
    for script, *arguments in (
        ("ingest.py", corpus, "--compact"),
        ("label_corpus.py", streets / "masks", streets / "images", "--task=detect"),
    ):
        monkeypatch.setattr(sys, "argv", [script, store.folder.uri, *map(str, arguments)])
        runpy.run_path(str(JOBS / script), run_name="__main__")
    first, *counts = capsys.readouterr().out.splitlines()
    assert first == f"0 inputs processed, 0 failed; {store.status().frames - 6} frames in the store"
    assert len(counts) == 3


def test_every_command_with_workers_can_be_submitted():
    names = {" ".join(words) for words in batch_commands(get_command(app))}
    assert names >= {"run", "extract", "train", "index", "vocabulary", "compact", "import-labels", "annotate"}
    assert names >= {"discover", "track", "compute", "duplicates", "export clips"}
    assert names >= {"verify", "remove"}
    assert names.isdisjoint({"submit", "demo", "match"})


def test_the_paths_of_duplicates_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    got = as_received(["duplicates", "train", "--against=test", "--against=s3://b/k", "--store=s"], tmp_path)
    assert list(got["sources"]) == [f"{tmp_path}/train"]
    assert list(got["against"]) == [f"{tmp_path}/test", "s3://b/k"]


def test_an_export_arrives_with_its_filters_and_its_query_pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("job", "a", "b"):
        os.mkdir(folder)
        Path(folder, "q.png").write_text(folder)
    command = COMMANDS["export"].commands["clips"]
    words = [
        "--store",
        "s",
        "--out",
        "clips",
        "--source",
        "films/*.mp4",
        "--like",
        "a/q.png",
        "--like",
        "b/q.png",
        "--text",
        "a/b",
        "-k",
        "3",
    ]
    words += ["--start", "0.00001", "--end", "1:30", "--min-score", "0.25", "--no-flag", "black", "--no-repeats"]
    _, *arguments = packed(command, ["export clips", *words], tmp_path / "job")

    got = command.make_context("clips", arguments).params
    assert [Path("job", name).read_text() for name in got.pop("like")] == ["a", "b"]
    expected = command.make_context("clips", words).params
    del expected["like"]
    expected |= {"store": f"{tmp_path}/s", "out": f"{tmp_path}/clips", "sources": [f"{tmp_path}/films/*.mp4"]}
    assert got == expected
