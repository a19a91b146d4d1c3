"""The manual's own examples."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import requests
from PIL import Image
from typer.main import get_command

from flobject_scale.cli import app
from tests.support.films import scenery, shot, write_video
from tests.support.stores import FLOBJECT

ROOT = Path(__file__).parents[2]
TUTORIALS = ("docs/curating.md", "docs/archive.md", "docs/learning.md")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def shell_lines(pages):
    return [line for page in pages for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]


def write_cars(folder):
    """Five pictures with a box each, as a tool exports them for YOLO."""
    for name in ("images", "annotations"):
        (folder / name).mkdir()
    (folder / "annotations/classes.txt").write_text("car")
    for number in range(5):
        Image.fromarray(scenery(40 + number)).save(folder / f"images/{number}.jpg")
        (folder / f"annotations/{number}.txt").write_text("0 0.5 0.5 0.3 0.3")


def test_the_python_page_runs(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(corpus, "videos")
    Image.fromarray(scenery(2)).save("picture.jpg")
    for code in blocks("docs/python.md", "python"):
        exec(code.replace("workers=2", "workers=0"), {})
    first, *_, flow, learnt = capsys.readouterr().out.splitlines()
    assert "clip2.mp4" in first
    assert flow.startswith("[8. 0.]")
    assert float(learnt) > 0.95
    assert len(duckdb.sql(blocks("docs/store.md", "sql")[0]).fetchall()) == 6


def test_the_readme_and_the_tutorials_run_as_typed(corpus, tmp_path):
    shutil.copytree(corpus, tmp_path / "Videos")
    shutil.copy(next(corpus.rglob("clip2.mp4")), tmp_path / "clip.mp4")
    Image.fromarray(scenery(2)).save(tmp_path / "picture.jpg")
    write_cars(tmp_path)
    write_video(tmp_path / "Videos/long.mp4", shot(7, 45), rate=10)  # enough for one window
    lines = shell_lines([*TUTORIALS, "README.md"])
    env = os.environ | {"HOME": str(tmp_path), "PATH": f"{Path(FLOBJECT).parent}{os.pathsep}{os.environ['PATH']}"}
    env.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    said = {}
    for line in dict.fromkeys(line.partition("#")[0].strip() for line in lines):
        if line.startswith("make "):  # it would install the project again, or run this test
            subprocess.run([*line.split(), "--dry-run"], cwd=ROOT, check=True, capture_output=True)
            continue
        with subprocess.Popen(
            f"exec {line}", shell=True, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True
        ) as run:
            if line.startswith("flobject serve"):
                said[line] = requests.get(run.stdout.readline().split()[-1]).text
                run.terminate()
            else:
                said[line] = run.stdout.read()
                assert run.wait() == 0, line
    assert "clip2.mp4" in said["flobject search picture.jpg --store my-store"].splitlines()[2]
    assert "drop a picture" in said["flobject serve --store my-store"]
    assert "clip2.mp4" in said["flobject match clip.mp4 --store my-store"]
    assert len(list(tmp_path.glob("set/*/*.tar"))) == 1
    for page in TUTORIALS:
        for name in re.findall(r"`((?:results|set|my-store)/[\w.]+)`", (ROOT / page).read_text()):
            assert (tmp_path / name).exists(), name


def test_every_command_in_the_manual_parses():
    lines = shell_lines(ROOT.glob("docs/*.md"))
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("flobject ")]
    for words in commands:
        command = get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(command.name, words)
    assert len(commands) > 25


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, _, heading in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", page.read_text())):
            linked = page.parent / target if target else page
            headings = re.findall(r"^#+ (.*)", linked.read_text(errors="replace"), re.MULTILINE)
            assert not heading or heading in [
                re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
            ], (page, heading)


def test_the_dataset_recipe_runs(reference, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("my-store").symlink_to(reference.folder.uri)
    exec(blocks("docs/shots.md", "python")[1], {})
    assert "clip2.mp4" in capsys.readouterr().out


def test_the_pytorch_recipe_runs(reference, tmp_path):
    (tmp_path / "my-store").symlink_to(reference.folder.uri)
    (tmp_path / "recipe.py").write_text(blocks("docs/shots.md", "python")[0])
    run = subprocess.run([sys.executable, "recipe.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert run.stdout.strip() == "torch.Size([3, 224, 224]) torch.Size([2, 224, 224])"
