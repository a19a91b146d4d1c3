"""Runs that are killed at a store operation, and run again."""

import signal

import pytest

from flobject_scale.store import log
from tests.support.films import shot, write_video
from tests.support.s3 import proxy, random_faults
from tests.support.stores import QUICK_OPTIONS, contents, dying_run, quick_store, rows


def command(sources, uri, workers=0):
    return ["run", sources, "--store", uri, "--workers", workers, *QUICK_OPTIONS]


@pytest.fixture(scope="module")
def operations(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("journal")
    return dying_run(command(corpus, folder / "store"), folder / "journal")[1]


def commit_after(operations, kind):
    return next(at + 1 for at, line in enumerate(operations) if kind in line and "log/0" in operations[at + 1])


@pytest.mark.parametrize(
    ("kind", "side"), [("frames", "before"), ("features", "after"), ("counts", "after"), ("models", "after")]
)
def test_the_same_command_resumes(corpus, expected, operations, tmp_path, kind, side):
    store = quick_store(tmp_path / "store")
    status, _ = dying_run(
        command(corpus, store.folder.uri), tmp_path / "journal", at=commit_after(operations, kind), side=side
    )
    assert status == -signal.SIGKILL
    assert bool(log.load(store.folder).of_kind("checkpoints")) == (kind == "counts")
    store.run(corpus)
    assert contents(store) == expected


def test_it_resumes_on_unreliable_s3(s3, bucket, corpus, expected, operations, tmp_path):
    uri = f"s3://{bucket}/store"
    with proxy(s3.meta.endpoint_url, random_faults(0.1, seed=1)) as flaky:
        at, env = commit_after(operations, "counts"), {"AWS_ENDPOINT_URL": flaky.url}
        assert dying_run(command(corpus, uri), tmp_path / "journal", at=at, env=env)[0] == -signal.SIGKILL
        quick_store(uri, store__endpoint_url=flaky.url).run(corpus)
    assert contents(quick_store(uri)) == expected


@pytest.mark.parametrize("cloud", ["gs", "az"])
def test_it_resumes_on_another_unreliable_cloud(request, cloud, corpus, expected, operations, tmp_path):
    server = request.getfixturevalue(cloud)
    uri = server.new_bucket("resumed") + "/store"
    with proxy(server.url, random_faults(0.1, seed=1)) as flaky:
        at, env = commit_after(operations, "counts"), server.variables(flaky.url)
        assert dying_run(command(corpus, uri), tmp_path / "journal", at=at, env=env)[0] == -signal.SIGKILL
    quick_store(uri).run(corpus)
    assert contents(quick_store(uri)) == expected


def test_a_long_film_resumes_at_its_missing_pieces(tmp_path, decoded):
    film = write_video(tmp_path / "film.mp4", shot(1, 250 * 2, 96, 64), rate=2)
    store, whole = (quick_store(tmp_path / name, extract__every=20) for name in ("store", "whole"))
    arguments = [*command(film, store.folder.uri), "--set=extract.every=20"]
    dying_run(arguments, tmp_path / "journal", at=3, side="after")
    assert store.status().unfinished == 1
    assert store.status().frames == 6
    assert store.extract(film).processed == 1
    assert decoded.count("piece") == 2
    whole.extract(film)
    assert rows(store) == rows(whole)


def test_a_film_that_moved_while_unfinished_is_finished(tmp_path):
    film = write_video(tmp_path / "in/film.mp4", shot(1, 250 * 2, 96, 64), rate=2)
    store = quick_store(tmp_path / "store", extract__every=20)
    dying_run([*command(film, store.folder.uri), "--set=extract.every=20"], tmp_path / "journal", at=3, side="after")
    store.extract(film.parent.rename(tmp_path / "moved"))
    assert store.status().frames == 13
