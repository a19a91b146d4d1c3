"""Users' columns. tests/stages/test_derived_tables.py has what they share with every derived table."""

import json
import os
import pickle
import re
import shutil
import sys
import threading
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from typer.testing import CliRunner

from flobject_scale import column, open_store
from flobject_scale.cli import app
from flobject_scale.columns.loading import load_function
from flobject_scale.columns.table import ColumnTable
from flobject_scale.errors import ColumnError, FlobjectError, LostTaskError, UsageError
from flobject_scale.media import jpeg
from flobject_scale.media.extraction.rows import content_hash
from flobject_scale.media.sandbox.decoder import Decoder
from flobject_scale.report.page import is_current
from flobject_scale.stages import backlog, filling_task
from flobject_scale.store.column_tables import column_values, stored_columns, type_notes
from flobject_scale.store.writer import Writer
from tests.support.films import shot, write_video
from tests.support.stores import quick_store, rows

PAGE = Path(__file__).parents[2] / "docs/columns.md"
RED = """
import flobject_scale

@flobject_scale.column
def red(frames):
    print("noise")
    return [image[..., 0].mean() for image in frames.images]
"""


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="module")
def frame_ids(reference):
    """In the order of computing."""
    return [row["frame_id"] for row in rows(reference)]


def each(value, name="mine", **options):
    """A column with `value(frame_id)` for each frame."""
    return column(name=name, **options)(lambda frames: [value(frame_id) for frame_id in frames.frame_ids])


def values(store, name="mine"):
    table = column_values(store.reader.catalogue(), [name])
    return dict(zip(*table.to_pydict().values(), strict=True))


def command(store, *words):
    result = CliRunner().invoke(app, [*words, "--store", store.folder.uri], catch_exceptions=False)
    return result.stdout


def test_a_function_sees_each_frame_with_its_source_and_time(store):
    def seen(frames):
        return {"red": [image[..., 0].mean() for image in frames.images], "file": frames.sources, "at": frames.times}

    store.compute(seen)
    found = column_values(store.reader.catalogue(), ["red", "file", "at"]).sort_by("frame_id")
    expected = [
        {
            "frame_id": row["frame_id"],
            "red": jpeg.decode(row["image"])[..., 0].mean(),
            "file": row["source"],
            "at": row["time"],
        }
        for row in rows(store)
    ]
    assert found.to_pylist() == expected


def test_every_kind_of_value_is_stored(store):
    given = {"a": np.int64(3), "b": "it's", "c": np.bool_(True), "d": np.arange(2), "e": None, "f": float("nan")}
    store.compute(each(lambda _: given))
    catalogue = store.reader.catalogue()
    types = [pa.float64(), pa.string(), pa.bool_(), pa.list_(pa.float32()), pa.null(), pa.float64()]
    assert stored_columns(catalogue) == dict(zip(given, types, strict=True))
    [first, *_] = column_values(catalogue, list(given)).drop_columns("frame_id").to_pylist()
    assert first == {"a": 3, "b": "it's", "c": True, "d": [0, 1], "e": None, "f": None}


def test_none_and_integers_do_not_fix_a_type_even_across_merged_files(store, frame_ids, monkeypatch):
    monkeypatch.setattr(backlog, "_TASK_SECONDS", (0, 0))
    given = dict.fromkeys(frame_ids) | {frame_ids[10]: 0, frame_ids[20]: 0.5}
    store.compute(each(given.get))
    assert values(store) == given
    store.compact()
    assert values(store) == given
    assert store.compute(each(given.get)).frames == 0


def test_columns_of_several_functions_are_joined_by_frame(store, corpus, frame_ids):
    store.compute(each(lambda _: [1, 2], "vector"), corpus / "clip0.mp4")
    store.compute(each(str, "own_id"), [corpus / "clip0.mp4", corpus / "clip1.mp4"])
    joined = column_values(store.reader.catalogue(), ["vector", "own_id"])
    assert joined["own_id"].to_pylist() == joined["frame_id"].to_pylist()
    assert len(joined) == 2 * joined["vector"].null_count == len(frame_ids) / 3


def test_a_class_is_made_once_and_gets_batches_of_its_size(store):
    made, sizes = [], []

    @column(batch_size=5)
    class Model:
        def __init__(self):
            made.append(self)

        def __call__(self, frames):
            sizes.append(len(frames))
            return np.zeros((len(frames), 3))

    assert store.compute(Model).columns == {"Model": "vector of 3"}
    assert len(made) == 1
    assert max(sizes) == 5


def test_an_exception_names_its_frame_and_the_run_resumes_there(store, frame_ids):
    bad = frame_ids[9]
    named = rf"mine failed on frame {bad} \(.*clip\d.mp4 at 0:00:0\S+\): ZeroDiv.* \(test_compute.py, line \d+\)"
    with pytest.raises(ColumnError, match=named) as caught:
        store.compute(each(lambda frame_id: 1 / (frame_id != bad)))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert list(values(store)) == frame_ids[:9]
    assert store.compute(each(lambda _: 1)).frames == len(frame_ids) - 9


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda frames: [1], "a list of 1 for a batch of 32"),
        (lambda frames: {"a": [1] * len(frames), "b": []}, "a list of 0 for a batch of 1"),
        (lambda frames: 1.5, "one float for a batch"),
        (lambda frames: None, "gave None for a batch"),
        (lambda frames: frames.images, "not flat"),
        (lambda frames: [object()] * len(frames), "gave a value of type object"),
        (lambda frames: [2**60] * len(frames), "too large"),
        (lambda frames: [time or "none" for time in frames.times], r"at frame .* a (number|text) for mine, after a"),
        (lambda frames: [[0] * (1 + bool(time)) for time in frames.times], "a vector of . for mine, after a vector"),
        (lambda frames: [{"a" if time else "b": 1} for time in frames.times], "the same keys"),
        (lambda frames: [frames.images[0].sum() / (len(frames) == 1 or sys.exit())], "on none of its frames alone"),
    ],
)
def test_a_wrong_result_is_explained(store, function, message):
    with pytest.raises(ColumnError, match=message):
        store.compute(column(name="mine")(function))


def test_a_type_must_agree_with_earlier_runs_and_other_workers(store, corpus):
    store.compute(each(lambda _: 1), corpus / "clip0.mp4")
    with pytest.raises(ColumnError, match="a text for mine, after a number"):
        store.compute(each(str))
    table = ColumnTable(load_function(each(str)), store.reader.state())
    from_a_worker = store.reader.state().newest("columns").model_copy(update={"notes": type_notes({"mine": "flag"})})
    with pytest.raises(ColumnError, match="a flag for mine, after a number"):
        table.accept(store.folder, from_a_worker)


def test_a_new_version_replaces_the_old_with_its_first_value_and_not_before(store, corpus, frame_ids):
    store.compute(each(lambda _: 1))
    with pytest.raises(ColumnError):
        store.compute(each(lambda _: 1 / 0, version=2))
    assert values(store) == dict.fromkeys(frame_ids, 1)

    store.compute(each(lambda _: "new", version=2), corpus / "clip0.mp4")
    assert {row["mine"] for row in rows(store, "columns")} == {"new"}
    assert store.status().columns["mine"].version == "2"
    assert store.compute(each(lambda _: "new", version=2)).frames == len(frame_ids) * 5 / 6


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (each(str, "duration"), "taken by a column of shots"),
        (each(lambda _: {"Width": 1}), "taken by a column of frames"),
        (each(str, "a"), "taken by the function first"),
        (each(lambda _: {"a": 1}), "taken by the function first"),
        (each(str, "First"), "taken by the function first"),
        (each(lambda _: {"b": 1, "B": 2}), "taken by the column b"),
        (each(lambda _: {"class": 1}), "is a keyword"),
        (each(str, "../frames"), "cannot be named"),
        (each(lambda _: {1: 1}), "cannot be named 1"),
        (lambda frames: frames.times, "cannot be named '<lambda>'"),
    ],
)
def test_a_bad_or_taken_name_is_refused(store, function, message):
    store.compute(each(lambda _: {"a": 1}, "first"))
    with pytest.raises(UsageError, match=message):
        store.compute(function)
    assert list(store.status().columns) == ["first"]


def test_other_code_under_one_name_and_version_is_not_mixed_in_silence(store, capsys):
    Path("one.py").write_text(RED)
    store.compute("one.py:red")
    Path("moved.py").write_text(RED)
    assert store.compute("moved.py:red").frames == 0

    Path("other.py").write_text(RED.replace("mean", "max"))
    with pytest.raises(UsageError, match=r"taken by one\.py:red"):
        store.compute("other.py:red")
    shutil.copy("other.py", "one.py")
    open_store(store.folder.uri, workers=0).compute("one.py:red")
    assert "its code has changed, but not its version" in capsys.readouterr().err


def test_the_note_of_changed_code_stays_once_the_values_are_mixed(store, corpus, capsys):
    Path("one.py").write_text(RED)
    store.compute("one.py:red", corpus / "clip0.mp4")
    Path("one.py").write_text(RED.replace("mean", "max"))
    store.compute("one.py:red")
    store.compact()
    open_store(store.folder.uri, workers=0).compute("one.py:red")
    assert "its code has changed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "version", "message"), [("other.py", 3, "is taken by one"), ("one.py", 1, "the store has version 2")]
)
def test_neither_a_stranger_nor_an_older_version_replaces_a_column(store, frame_ids, file, version, message):
    code = "import flobject_scale\n@flobject_scale.column(version={})\ndef score(frames): return frames.times"
    Path("one.py").write_text(code.format(2))
    store.compute("one.py:score")
    Path(file).write_text(code.format(version))
    with pytest.raises(UsageError, match=message):
        store.compute(f"{file}:score")
    assert store.status().columns["score"].frames == len(frame_ids)


def test_an_empty_vector_is_refused(store):
    with pytest.raises(ColumnError, match="gave an empty list"):
        store.compute(each(lambda _: []))


def test_a_task_that_kills_its_workers_is_named_by_its_source(store, corpus, monkeypatch):
    def lose(table, job, task):
        error = LostTaskError("5 workers were lost")
        error.task = task
        raise error

    monkeypatch.setattr(filling_task, "run_task", lose)
    with pytest.raises(FlobjectError, match=r"mine, on frames of \S*clip2.mp4: 5 workers"):
        store.compute(each(str), corpus / "clip2.mp4")


def test_the_report_stays_current_without_drawing_its_pictures_again(store, monkeypatch):
    pictures = Path(store.report()).read_text().count("<img")
    monkeypatch.delattr("flobject_scale.report.gallery.panels")
    store.compute(each(str))
    assert is_current(store.folder, store.reader.state())
    assert store.folder.read("report.html").decode().count("<img") == pictures > 0


def test_a_refresh_that_changes_the_pictures_leaves_the_column_behind(store, frame_ids, monkeypatch):
    store.compute(each(str))
    for name, module in list(sys.modules.items()):
        if name.startswith("flobject_scale.") and hasattr(module, "READER_VERSION"):
            monkeypatch.setattr(module, "READER_VERSION", 99)
    extract = Decoder.piece

    def darker(*arguments, **options):
        extracted = extract(*arguments, **options)
        for row in extracted.rows:
            row["image"] = jpeg.encode(jpeg.decode(row["image"]) // 2, 90)
            row["content_hash"] = content_hash(row["image"])
        return extracted

    monkeypatch.setattr(Decoder, "piece", darker)
    store.extract(refresh=True)
    assert store.compute(each(str), dry_run=True).frames == len(frame_ids)


@pytest.mark.parametrize(
    ("text", "given", "message"),
    [
        (RED, "code.py", "write FILE.py:NAME or MODULE:NAME"),
        (RED, "absent.py:red", "there is no file"),
        (RED, "no_such_module:red", "No module named"),
        (RED, "code.py:blue", "it defines no blue"),
        ("red = 1", "code.py:red", "not a function or a class"),
        ("def red(:", "code.py:red", r"SyntaxError.*code\.py, line 1"),
        ("\nraise SystemExit(3)", "code.py:red", r"SystemExit: 3 \(code\.py, line 2\)"),
        ("class Red:\n def __init__(self, size): ...", "code.py:Red", "Red cannot start: TypeError"),
    ],
)
def test_code_that_cannot_be_loaded_is_explained(text, given, message):
    Path("code.py").write_text(text)
    with pytest.raises((UsageError, ColumnError), match=message):
        load_function(given).started()


def test_a_worker_needs_no_file_and_what_cannot_reach_it_is_explained():
    Path("code.py").write_text(RED)
    sent = pickle.dumps(load_function("code.py:red"))
    os.remove("code.py")
    assert pickle.loads(sent).started().__name__ == "red"
    lock = threading.Lock()
    with pytest.raises(ColumnError, match="cannot be sent to workers"):
        pickle.dumps(load_function(each(lambda _: lock.locked())))


def test_the_command_estimates_computes_and_drops(store, corpus, frame_ids):
    Path("my_colours.py").write_text(RED)
    assert json.loads(command(store, "compute", "my_colours:red", "--dry-run", "--json"))["frames"] == len(frame_ids)
    assert store.status().columns == {}
    assert json.loads(command(store, "compute", "my_colours.py:red", "--json"))["columns"] == {"red": "number"}

    assert command(store, "compute", "red", str(corpus / "clip0.mp4"), "--drop") == "dropped the values of 6 frames\n"
    assert "behind by 6 frames, which `flobject compute my_colours.py:red` adds" in command(store, "status")
    assert store.compute("my_colours.py:red").frames == 6
    command(store, "compute", "my_colours.py:red", "--drop")
    assert rows(store, "columns") == []


def test_run_computes_only_the_columns_that_its_caller_names(store, tmp_path, capsys):
    Path("code").mkdir()
    Path("code/colours.py").write_text(RED)
    Path("code/my.toml").write_text('columns.functions = ["colours.py:red"]')
    store.compute("code/colours.py:red")
    with Writer(store.folder) as writer:  # a log that points to code
        writer.commit(settings=writer.state.settings | {"columns.functions": ["code/colours.py:red"]})

    open_store(store.folder.uri, workers=0).run(write_video(tmp_path / "new.mp4", shot(9, 30)))
    assert "column red is behind by 6 frames" in capsys.readouterr().err
    assert store.status().columns["red"].behind == 6

    Path("more.py").write_text(RED.replace("red", "more"))
    status = json.loads(command(store, "run", "new.mp4", "--config=code/my.toml", "--column=more.py:more", "--json"))
    assert {name: own["behind"] for name, own in status["columns"].items()} == {"more": 0, "red": 0}


ON_A_GPU = """
import os, ray, flobject_scale

@flobject_scale.column(gpus=0.5)
class Share:
    def __call__(self, frames):
        if os.environ["BAD_FRAME"] in frames.frame_ids:
            raise ValueError("no good")
        return [ray.get_runtime_context().get_assigned_resources()["GPU"]] * len(frames)
"""


def test_a_worker_gets_the_share_of_a_gpu_and_its_failure_loses_nothing(store, frame_ids, monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
    monkeypatch.setenv("BAD_FRAME", frame_ids[-1])
    Path("code.py").write_text(ON_A_GPU)
    with pytest.raises(ColumnError, match=rf"{frame_ids[-1]}.*ValueError: no good \(code\.py, line 8\)"):
        quick_store(store.folder.uri, workers=1).compute("code.py:Share")
    assert values(store, "Share") == dict.fromkeys(frame_ids[:-1], 0.5)


def test_the_examples_in_the_manual_run(store, frame_ids):
    blocks = dict(reversed(re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL)))
    Path("colours.py").write_text(blocks["python"])
    Path("my-store").symlink_to(store.folder.uri)
    store.compute("colours.py:greenness")
    assert len(duckdb.sql(blocks["sql"]).fetchall()) == len(frame_ids)
