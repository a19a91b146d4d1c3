import json
import os
import pty
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from flobject_scale.settings import Settings, choices_from
from tests.support.films import scenery
from tests.support.s3 import HAS_MINIO, free_port
from tests.support.stores import FLOBJECT, flobject, flobject_process

ROOT = Path(__file__).parents[2]


def assert_one_line(result, status, words):
    assert result.returncode == status
    assert result.stdout == ""
    [line] = result.stderr.splitlines()
    assert words in line


def test_the_demo_finds_its_query(tmp_path):
    result = flobject_process("demo", "--json", "--workers=0", "--set=train.sweeps=5", cwd=tmp_path)
    status, answer, match, analysis = map(json.loads, result.stdout.splitlines())
    best = answer["hits"][0]
    assert status["videos"] == 3
    assert status["images"] == 0
    assert status["quarantined"] == []
    assert best["source"].endswith("bikes.mp4")
    assert best["start"] < 6.1 < best["end"]
    assert match["matches"][0]["start"] == pytest.approx(1.5, abs=0.1)
    assert analysis["objects"]
    assert "Try next" in result.stderr


def test_several_queries_with_a_bad_one(reference, tmp_path):
    for seed in (1, 2):
        Image.fromarray(scenery(seed)).save(tmp_path / f"{seed}.png")
    result = flobject(
        "search", "1.png", "gone.png", "2.png", "--store", reference.folder.uri, "-k2", "--json", cwd=tmp_path
    )
    first, bad, second = map(json.loads, result.stdout.splitlines())
    assert result.returncode == 0
    assert first["query"] == "1.png"
    assert "hits" not in bad
    assert [Path(answer["hits"][0]["source"]).name for answer in (first, second)] == ["clip1.mp4", "clip2.mp4"]
    fields = ["frame_id", "source", "time", "start", "end", "score", "approximate", "same", "ambiguous"]
    assert list(first["hits"][0]) == fields


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("run nowhere --store new", 2, "does not exist"),
        ("run empty --store new", 1, "no videos or images"),
        ("run empty --store new --set train.sweep=3", 2, "did you mean train.sweeps?"),
        ("run empty --store new --set train.sweeps=many", 2, "train.sweeps cannot be 'many'"),
        ("run empty --store new --config text.jpg", 2, "not a TOML file"),
        ("run empty --store .", 2, "not a store"),
        ("status --store new", 2, "no store at"),
        ("search text.jpg --store store", 1, "text.jpg: not an image"),
        ("remove unknown.mp4 --store store", 2, "not a source of this store"),
    ],
)
def test_an_expected_error_is_one_line(store, tmp_path, arguments, status, words):
    (tmp_path / "empty").mkdir()
    (tmp_path / "text.jpg").write_text("some words")
    assert_one_line(flobject_process(*arguments.split(), cwd=tmp_path), status, words)
    assert not (tmp_path / "new").exists()


def test_s3_errors_are_one_line(bucket, tmp_path):
    result = flobject_process("run", "s3://no-such-bucket/films", "--store", tmp_path)
    assert_one_line(result, 1, "no bucket no-such-bucket")
    assert_one_line(flobject_process("status", "--store", "s3://no-such-bucket/store"), 1, "no bucket no-such-bucket")
    closed = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}
    assert_one_line(flobject_process("status", "--store", f"s3://{bucket}", env=closed), 1, "check the endpoint")


@pytest.mark.skipif(not HAS_MINIO, reason="moto accepts any keys")
def test_wrong_keys_are_one_line(bucket, tmp_path):
    result = flobject_process(
        "run", f"s3://{bucket}/films", "--store", tmp_path, env={"AWS_SECRET_ACCESS_KEY": "wrong-secret"}
    )
    assert_one_line(result, 1, "no valid keys")
    assert "wrong-secret" not in result.stderr


def test_a_file_name_cannot_steer_the_terminal(tmp_path):
    (tmp_path / "\x1b[2J\n.mp4").touch()
    result = flobject_process("run", tmp_path, "--store", tmp_path / "store", "--workers=0")
    assert result.returncode == 1
    assert "\\x1b[2J\\n.mp4: the file is empty" in result.stderr


def test_a_terminal_gets_a_bar(store):
    screen, terminal = pty.openpty()
    command = [FLOBJECT, "verify", "--store", store.folder.uri]
    subprocess.run(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True)
    assert "━" in os.read(screen, 10_000).decode()


def test_the_printed_settings_are_a_settings_file(tmp_path):
    (tmp_path / "all.toml").write_text(flobject("settings", "--set", "train.sweeps=7").stdout)
    assert Settings.of(choices_from(tmp_path / "all.toml")) == Settings.of({"train.sweeps": 7})


@pytest.mark.parametrize("config", sorted(ROOT.glob("configs/*.toml")), ids=lambda path: path.name)
def test_the_shipped_configs_load(config):
    assert Settings.of(choices_from(config)) != Settings()


def test_the_reference_page_is_current():
    from docs.generate import PAGE, page

    assert PAGE.read_text() == page(), "run `make docs`"
