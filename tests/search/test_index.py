"""Large shards, against exact search."""

import shutil
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from flobject_scale.errors import DamagedStoreError, StorageError
from flobject_scale.search.build import build, type_for
from flobject_scale.search.index_rows import Among
from flobject_scale.search.shard import Shard, put_shard
from flobject_scale.settings import Access, Index
from flobject_scale.store import mirror
from flobject_scale.store.folder import Folder, Outbox

COUNT = 12_000
RANDOM = np.random.default_rng(0)
BASIS = RANDOM.normal(size=(12, 160))
VECTORS, QUERIES = (np.float32(RANDOM.normal(size=(count, 12)) @ BASIS) for count in (COUNT, 40))
TIMES, SOURCES = np.arange(COUNT) % 100.0, np.array([f"film{n // 100}" for n in range(COUNT)])
ROWS = pa.table(
    {
        "frame_id": [f"{source}-{round(time * 1e6):013d}" for source, time in zip(SOURCES, TIMES, strict=True)],
        "source": SOURCES,
        **dict.fromkeys(("time", "shot_start", "shot_end"), TIMES),
        "shard": ["frames/a"] * COUNT,
        "row": np.arange(COUNT),
    }
)


@pytest.fixture(scope="module", params=["ivf", "compact"])
def built(request):
    return build(VECTORS, None, request.param, 0.98)


def stored(uri, built):
    folder = Folder(str(uri), Access())
    return folder, put_shard(Outbox(folder, 0), "gist", ("", ""), built, ROWS, [])


@pytest.mark.parametrize(
    ("among", "allowed"),
    [
        (Among(), np.ones(COUNT, bool)),
        (Among(start=10, end=14), (TIMES >= 10) & (TIMES <= 14)),
        (Among(sources=pa.array(["film7"]), start=88), (SOURCES == "film7") & (TIMES >= 88)),
    ],
)
def test_recall_holds_under_filters(built, tmp_path, among, allowed):
    shard, found = Shard(*stored(tmp_path, built)), []
    for query in QUERIES:
        exact = np.flatnonzero(allowed)[np.argsort(np.linalg.norm(VECTORS[allowed] - query, axis=1))[:10]]
        rows = [row for _, row in shard.nearest(query, 10, among)]
        assert [row["frame_id"] for row in rows] == ROWS["frame_id"].take([row["row"] for row in rows]).to_pylist()
        assert allowed[[row["row"] for row in rows]].tolist() == [True] * 10
        found.append(np.isin(exact, [row["row"] for row in rows]).mean())
    assert np.mean(found) >= 0.95
    assert (built.notes["recall"] >= 0.98, built.notes["probes"] < built.notes["lists"] / 2) == (True, True)


def test_distances_of_every_type_can_be_merged(tmp_path):
    noisy = VECTORS + np.random.default_rng(1).normal(size=VECTORS.shape).astype(np.float32)
    distances, numbers, _ = Shard(*stored(tmp_path, build(noisy, None, "compact", 0.9))).search(
        QUERIES[0] + noisy[0] - VECTORS[0], 50
    )
    true = np.linalg.norm(noisy[numbers] - (QUERIES[0] + noisy[0] - VECTORS[0]), axis=1)
    assert np.mean(distances) == pytest.approx(true.mean(), rel=0.02)


def test_the_type_follows_the_row_count():
    assert [type_for(rows, Index()) for rows in (10**6, 10**8)] == ["ivf", "compact"]
    assert build(VECTORS[:500], None, "ivf", 0.98).notes == {"type": "flat"}


def test_a_shard_in_s3_is_copied_once_checked_and_let_go(built, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder, files = stored(f"s3://{bucket}/store", built)
    with monkeypatch.context() as full:
        full.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        with pytest.raises(StorageError, match="point XDG_CACHE_HOME at a larger disk"):
            mirror.make_room(folder, files.both, files.both)
    first = Shard(folder, files).nearest(QUERIES[0], 3, Among())
    folder.write(files.vectors.path, bytes(files.vectors.size))
    assert (Shard(folder, files).nearest(QUERIES[0], 3, Among()), mirror.make_room(folder, files.both, files.both)) == (
        first,
        0,
    )
    mirror.make_room(folder, [files.rows], [files.rows])
    with pytest.raises(DamagedStoreError):
        Shard(folder, files)
    assert [path.name for path in tmp_path.glob("flobject/*/*")] == [files.rows.sha256]
