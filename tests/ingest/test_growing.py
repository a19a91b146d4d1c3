"""A store as videos come, change and go."""

import shutil
from contextlib import suppress
from pathlib import Path

import duckdb
import numpy as np
import pytest
from PIL import Image

from flobject_scale import FlobjectError, open_store
from flobject_scale.errors import UsageError
from flobject_scale.media.sandbox.decoder import Decoder
from tests.support.films import scenery, shot, write_video
from tests.support.stores import contents, flobject_process, make_corpus, quick_store, rows


def files(store, kind):
    return set(store.folder.paths(kind))


def found(store, seed):
    return [Path(hit.source).name for hit in store.search(scenery(seed), k=20)]


def test_duckdb_sees_exactly_the_dataset(reference):
    query = f"select count(*), count(distinct frame_id), count(flow) from '{reference.folder.uri}/frames/**/*.parquet'"
    status = reference.status()
    assert duckdb.sql(query).fetchall()[0] == (status.frames, status.frames, status.pairs) == (36, 36, 36)


def test_nothing_new_opens_no_video_writes_nothing_and_starts_no_ray(store, corpus):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in Path(store.folder.uri).rglob("*")}

    before = stamps()
    result = flobject_process("run", corpus, "--store", store.folder.uri, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "0 processed" in result.stdout
    assert "pyarrow" in imported
    assert not imported & {"ray", "av", "numba"}
    assert stamps() == before


def test_new_videos_are_appended_until_the_corpus_doubles(store, corpus, tmp_path):
    before = {kind: files(store, kind) for kind in ("frames", "index", "vocabulary", "models")}
    assert store.run([corpus, make_corpus(tmp_path / "more", [6])]).processed == 1
    assert all(before[kind] < files(store, kind) for kind in ("frames", "index"))
    assert all(before[kind] == files(store, kind) for kind in ("vocabulary", "models"))
    assert found(store, 6)[0] == "clip6.mp4"

    store.run(make_corpus(tmp_path / "more", range(7, 12)))
    fresh = quick_store(tmp_path / "fresh")
    fresh.run([corpus, tmp_path / "more"])
    assert store.status().vocabulary["frames"] == 72
    assert contents(store) == contents(fresh)


def test_the_model_does_not_depend_on_names_or_shards(corpus, expected, tmp_path):
    for number, clip in enumerate(sorted(corpus.iterdir(), reverse=True)):
        shutil.copy(clip, tmp_path / f"{number}.MP4")
    store = quick_store(tmp_path / "store")
    store.run(tmp_path)
    assert contents(store)["model"] == expected["model"]


def test_a_changed_file_replaces_its_rows_and_a_missing_one_keeps_them(tmp_path):
    folder, store = make_corpus(tmp_path / "films", range(9)), quick_store(tmp_path / "store")
    store.run(folder)
    write_video(folder / "clip0.mp4", shot(77, 10))
    (folder / "clip1.mp4").unlink()
    assert store.run(folder).processed == 1
    assert len(rows(store)) == len(contents(store)["indexed"]) == 8 * 6 + 2
    assert [found(store, seed)[0] for seed in (77, 1)] == ["clip0.mp4", "clip1.mp4"]


def test_removal_lasts_until_it_is_undone(store, corpus, expected):
    assert store.remove(corpus / "clip[23].*") == [f"{corpus}/clip2.mp4", f"{corpus}/clip3.mp4"]
    assert store.run(corpus).excluded == 2
    assert sorted(found(store, 2)) == ["clip0.mp4", "clip1.mp4", "clip4.mp4", "clip5.mp4"]
    assert {row["frame_id"] for row in rows(store)} == {row["frame_id"] for row in rows(store, "features")}
    store.remove(corpus, undo=True)
    store.run(corpus)
    assert contents(store) == expected


def test_conflicting_settings_are_refused_with_the_way_forward(store, corpus):
    for setting, cure in (
        ("extract.size", "new store"),
        ("features.words", "vocabulary --set"),
        ("train.seed", "train --set"),
    ):
        with pytest.raises(UsageError, match=cure):
            open_store(store.folder.uri, settings={setting: 64}).run(corpus)

    quick_store(store.folder.uri, features__words=25).vocabulary()
    remembering = open_store(store.folder.uri, workers=0, quiet=True)
    remembering.run(corpus)
    assert remembering.analyzer().model.word_counts.shape == (25, 8)


def test_training_is_capped_spread_and_blind_to_still_hours(corpus, tmp_path):
    write_video(tmp_path / "long/still.mp4", shot(7, 200, speed=0))
    write_video(tmp_path / "long/busy.mp4", shot(8, 200, width=180))
    store = quick_store(tmp_path / "store", train__max_pairs=14)
    store.run([corpus, tmp_path / "long"])
    assert store.status().models["default"]["tokens"] == 12 * 12 * 21 + 2 * 12 * 12  # two frames of each moving video
    assert found(store, 7)[0] == "still.mp4"


def test_stills_pairs_and_blanks(tmp_path, capsys):
    for name, picture in zip("abcd", [*shot(1, 2), scenery(2), np.zeros((50, 50, 3), np.uint8)], strict=True):
        Image.fromarray(picture).save(tmp_path / f"{name}.png")
    (tmp_path / "list.csv").write_text("image,next_image\na.png,b.png\nc.png,\nd.png,\n")
    store = quick_store(tmp_path / "store", extract__keep_pairs=True)
    store.run(tmp_path / "list.csv")
    status, [pair] = store.status(), [row for row in rows(store) if row["flow"]]
    assert status.images == 3
    assert status.frames == 3
    assert status.pairs == 1
    assert status.indexed == 2
    assert len(pair["dense_flow"]) == 2 * pair["width"] * pair["height"]
    assert [(Path(hit.source).name, hit.time) for hit in store.search(tmp_path / "c.png")] == [
        ("c.png", None),
        ("a.png", None),
    ]

    store.extract(tmp_path)
    assert store.status().images == 4
    assert store.status().pairs == 1
    (tmp_path / "list.csv").write_text("image,next_image\na.png,\n")
    store.run(tmp_path / "list.csv")
    assert store.status().pairs == 0
    Image.fromarray(scenery(3)).save(tmp_path / "e.png")
    store.extract(tmp_path)
    open_store(store.folder.uri).search(tmp_path / "c.png")
    assert "the index lacks 1 stored frames" in capsys.readouterr().err


def test_a_long_run_is_searchable_as_it_goes_and_ends_the_same(corpus, expected, tmp_path, monkeypatch):
    store, hits, piece = quick_store(tmp_path / "store", cluster__index_seconds=1e-6), [], Decoder.piece

    def watched(*arguments):
        with suppress(FlobjectError):
            hits.append(len({hit.source for hit in store.search(scenery(0))}))
        return piece(*arguments)

    monkeypatch.setattr(Decoder, "piece", watched)
    store.run(corpus)
    assert 0 < hits[0] < hits[-1] < 6
    assert contents(store) == expected
