"""What the report and the exit status say of a run, however it ended and whatever came after it."""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st

from flobject_scale import FlobjectError, cli, pipeline
from flobject_scale.report import page
from flobject_scale.store import lease
from flobject_scale.store.log import Record, Run, State, unfinished_runs
from flobject_scale.store.writer import Writer
from tests.support.films import shot, write_video
from tests.support.stores import QUICK_OPTIONS, dying_run, quick_store

FINISHED = "The last run finished."


def verdict_of(store):
    html = BeautifulSoup(Path(store.folder.uri, "report.html").read_bytes(), "html.parser")
    element = html.select_one("#verdict")
    return SimpleNamespace(text=element.text, is_green="bad" not in element["class"], page=html.text)


@contextmanager
def stopped_after_extraction(error):
    def stop(*_):
        raise error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "update", stop)
        with pytest.raises(type(error)):
            yield


@pytest.fixture
def films(tmp_path):
    """A folder with one new video."""
    (tmp_path / "films").mkdir()
    return write_video(tmp_path / "films/good.mp4", shot(9, 30)).parent


@pytest.mark.parametrize(("command", "place"), [("run", "log/0"), ("extract", "features/")])
def test_a_kill_is_reported_until_the_command_is_resumed(store, films, tmp_path, command, place):
    arguments = [command, films, "--store", store.folder.uri, "--workers=0"]
    status, _ = dying_run(arguments, tmp_path / "journal", below=place, at=0, side="after")
    assert status == -9
    assert not verdict_of(store).is_green
    assert FINISHED not in verdict_of(store).text

    for later in (store.report, store.compact, store.index, store.report):
        later()
        assert not verdict_of(store).is_green
        assert "killed" in verdict_of(store).text
    assert [run["command"] for run in store.status().unfinished_runs] == [command]

    store.run(films)
    assert verdict_of(store).is_green


@pytest.mark.parametrize(
    ("error", "words"), [(KeyboardInterrupt(), "was interrupted"), (FlobjectError("<b> broke"), "failed: <b> broke")]
)
def test_an_ending_and_the_failed_inputs_outlast_other_commands(store, films, error, words):
    (films / "bad.mp4").write_text("no video")
    with stopped_after_extraction(error):
        store.run(films)
    for later in (store.status, store.report, store.index, lambda: store.extract(films)):
        later()
        assert words in verdict_of(store).text
        assert "bad.mp4" in verdict_of(store).page
    store.run(films)
    assert FINISHED in verdict_of(store).text


def test_a_rerun_with_nothing_left_to_do_clears_the_verdict_once(store, films):
    with stopped_after_extraction(KeyboardInterrupt()):
        store.extract(films)
    store.index()
    store.extract(films)
    assert verdict_of(store).is_green
    commits = store.reader.state().length
    store.extract(films)
    assert store.reader.state().length == commits


@pytest.mark.parametrize("command", ["annotate", "discover"])
def test_a_dry_run_resumes_nothing(store, monkeypatch, command):
    def stage(work, *arguments):
        if not arguments[-1]:  # whether it is a dry run
            assert work.writer.outbox  # which claims the store
            raise KeyboardInterrupt

    monkeypatch.setattr(pipeline, command, stage)
    with pytest.raises(KeyboardInterrupt):
        getattr(store, command)()
    getattr(store, command)(dry_run=True)
    assert [run["command"] for run in store.status().unfinished_runs] == [command]
    assert "was interrupted" in verdict_of(store).text


def test_extract_puts_its_failures_in_an_existing_report(store, films):
    (films / "bad.mp4").write_text("no video")
    store.extract(films)
    assert "1 input failed" in verdict_of(store).text


def test_a_report_is_not_green_if_a_writer_begins_while_it_is_made(store, monkeypatch):
    render = page.render
    with Writer(store.folder, "run") as writer:

        def render_and_be_overtaken(*arguments):
            html = render(*arguments)
            writer.commit()
            return html

        monkeypatch.setattr(page, "render", render_and_be_overtaken)
        store.report()
        assert not verdict_of(store).is_green


def test_a_damaged_store_is_not_green(store):
    os.remove(f"{store.folder.uri}/{store.reader.state().newest('models').path}")
    store.verify()
    with pytest.raises(FlobjectError, match="missing"):
        store.report()
    assert "damaged" in verdict_of(store).text


OTHER_COMMANDS = st.tuples(st.sampled_from(["extract", "index", "compact", ""]), st.booleans())


@given(st.lists(OTHER_COMMANDS, min_size=25, max_size=50))
def test_no_number_of_other_commands_hides_a_killed_run(commands):
    state = State().after(Record(claim=lease.new_claim(0, "run")))
    for command, is_killed in commands:
        state = state.after(Record(claim=lease.new_claim(state.length, command)))
        if not is_killed:
            run = Run(command=command, started=state.length, seconds={}, workers=1, finished=True)
            state = state.after(Record(release=True, run=run if command else None))
    assert unfinished_runs(state.runs)[0].command == "run"
    assert len(state.runs) <= 22


@pytest.fixture(params=["run", "extract"])
def nightly(request, films, tmp_path, monkeypatch):
    """A function that runs the command over `films`, and returns its exit status."""
    words = [request.param, str(films), f"--store={tmp_path}/store", "--workers=0", "--json", *QUICK_OPTIONS]

    def exit_status(*options):
        monkeypatch.setattr("sys.argv", ["flobject", *words, *options])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code

    return exit_status


def test_a_nightly_job_alerts_once_when_all_that_is_new_fails(nightly, films, capsys):
    (films / "bad.mp4").write_text("no video")
    assert nightly() == 0, "one of the new files is good"

    capsys.readouterr()
    (films / "worse.mp4").write_text("no video either")
    os.utime(films / "good.mp4")
    assert nightly() == 1
    output = capsys.readouterr()
    assert json.loads(output.out)["inputs"]["new_failed"] == 1
    assert output.err.splitlines()[-1].startswith("error: no new input was usable")

    assert nightly() == 0, "nothing is new"
    os.utime(films / "worse.mp4")
    assert nightly("--retry-failed") == 0, "the same failures again"

    (films / "bad.mp4").write_text("still no video")
    assert nightly() == 1, "a bad file has changed"
    (films / "good.mp4").write_text("overwritten")
    assert nightly() == 1, "a good file was spoilt"
    assert nightly() == 0

    (films / "good.mp4").unlink()
    assert nightly() == 0, "only known failures are left in the folder"


def test_a_store_that_never_got_a_frame_fails_each_time(tmp_path):
    (tmp_path / "bad.mp4").write_text("no video")
    store = quick_store(tmp_path / "store")
    for _ in range(2):
        with pytest.raises(FlobjectError, match="no input was usable"):
            store.run(tmp_path / "bad.mp4")
    store.report()
    assert "failed: no input was usable" in verdict_of(store).text
