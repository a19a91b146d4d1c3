"""The report and the exports."""

import csv
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
from bs4 import BeautifulSoup
from PIL import Image
from typer.main import get_command

from flobject_scale import FlobjectError, cli
from tests.support.films import scenery, shot, write_video
from tests.support.stores import flobject, quick_store


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def test_run_writes_a_report_that_stands_alone_and_keeps_names_as_text(store, tmp_path):
    (tmp_path / "films").mkdir()
    (tmp_path / "films/<script>alert(1).mp4").write_text("no video")
    write_video(tmp_path / "films/good.mp4", shot(9, 30))
    store.run(tmp_path / "films")
    report = Path(store.folder.uri, "report.html")
    page = BeautifulSoup(report.read_bytes(), "html.parser")
    assert "<script>alert(1).mp4" in page.text
    assert page.find_all(["script", "link"]) == []
    assert {image["src"][:5] for image in page.find_all("img")} == {"data:"}
    assert len(page.select("img.strip")) == 8
    assert len(page.select("polyline")) == 2
    assert [caption.text for caption in page.select(".panels")[0].select("figcaption")] == [
        *("frame", "flow", "independent motion", "objects")
    ]
    assert {"extract", "train"} <= {cell.text for cell in page.find_all("th")}
    store.remove(tmp_path / "films/good.mp4")
    assert not report.exists()


def test_a_report_needs_no_model(tmp_path):
    Image.fromarray(scenery(0)).save(tmp_path / "still.png")
    store = quick_store(tmp_path / "store")
    store.extract(tmp_path / "still.png")
    assert "There is no model yet" in Path(store.report(tmp_path / "r.html")).read_text()


def test_hits_as_csv_hold_no_formula(reference, tmp_path):
    Image.fromarray(scenery(3)).save(tmp_path / "=1+1.png")
    flobject("export", "hits", "=1+1.png", "--store", reference.folder.uri, "-k2", "--out=hits.csv", cwd=tmp_path)
    assert [(row["query"], row["rank"], row["frame_id"]) for row in read_csv(tmp_path / "hits.csv")] == [
        ("'=1+1.png", str(rank), hit.frame_id) for rank, hit in enumerate(reference.search(scenery(3), 2), 1)
    ]


def test_exported_pairs_have_the_true_flow_and_can_be_extracted(reference, tmp_path):
    with pytest.raises(FlobjectError, match=r"extract\.keep_pairs=true"):
        reference.export_pairs(tmp_path / "out")
    write_video(tmp_path / "a/=pan.mp4", [np.roll(scenery(0, 128, 96), 3 * n, axis=1) for n in range(8)])
    write_video(tmp_path / "b/=pan.mp4", [np.roll(scenery(1, 128, 96), 3 * n, axis=1) for n in range(8)])
    store = quick_store(tmp_path / "store", extract__keep_pairs=True)
    store.extract([tmp_path / "a", tmp_path / "b"])
    assert store.export_pairs(tmp_path / "out") == len(list(tmp_path.glob("out/*/*.flo"))) == 4
    flow = cv2.readOpticalFlow(str(tmp_path / "out" / read_csv(tmp_path / "out/pairs.csv")[0]["flow"]))
    np.testing.assert_allclose(np.median(flow, axis=(0, 1)), [3, 0], atol=0.1)
    again = quick_store(tmp_path / "again")
    again.extract(tmp_path / "out/pairs.csv")
    assert again.status().pairs == 4


def test_a_run_whose_every_input_fails_leaves_a_report_of_them(tmp_path):
    (tmp_path / "bad.mp4").write_text("no video")
    with pytest.raises(FlobjectError):
        quick_store(tmp_path / "store").run(tmp_path / "bad.mp4")
    page = BeautifulSoup((tmp_path / "store/report.html").read_bytes(), "html.parser")
    assert re.search(r"The run failed.*1 input failed.*As of 20\d\d", page.select_one("#verdict").text, re.DOTALL)
    assert "bad.mp4" in page.find("table").text


@pytest.mark.parametrize("module", cli.COMMANDS_BY_MODULE)
def test_a_command_is_declared_with_those_of_its_module_alone(module):
    names = cli.COMMANDS_BY_MODULE[module].split()
    assert sorted(get_command(cli.app_for(names[:1])).commands) == sorted(names)


def test_help_lists_every_command_under_one_job():
    assert sorted(" ".join(cli.HELP_SECTIONS.values()).split()) == sorted(get_command(cli.app).commands)
