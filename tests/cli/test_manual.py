"""The manual's own examples."""

import re
import shutil
from pathlib import Path

import duckdb
from PIL import Image

from tests.support.films import scenery

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_python_page_runs(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(corpus, "videos")
    Image.fromarray(scenery(2)).save("picture.jpg")
    for code in blocks("docs/python.md", "python"):
        exec(code.replace("workers=2", "workers=0"), {})
    first, *_, flow, learnt = capsys.readouterr().out.splitlines()
    assert ("clip2.mp4" in first, flow.startswith("[8. 0.]"), float(learnt) > 0.95) == (True, True, True)
    assert len(duckdb.sql(blocks("docs/store.md", "sql")[0]).fetchall()) == 6


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, _, heading in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", page.read_text())):
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert not heading or heading in [text.lower().replace(" ", "-") for text in headings], (page, heading)
