from collections import defaultdict

import numpy as np
import pytest

from flobject_scale.encoders import sample
from flobject_scale.encoders.sample import SampleRequest, spread_samples
from flobject_scale.progress import Progress
from flobject_scale.settings import Access
from flobject_scale.store import tables
from flobject_scale.store.entries import Receipt, frame_id
from flobject_scale.store.folder import Folder
from flobject_scale.store.shards import put_frames
from flobject_scale.upkeep.opening import working
from tests.support.vectors import film_rows

SOURCES = 1500


@pytest.fixture(scope="module", params=["distinct", "frozen"])
def corpus(request, tmp_path_factory):
    """An open store of sources that each lie in two shards, and their hashes. A frozen one repeats a single frame."""
    random = np.random.default_rng(0)
    folder = Folder(str(tmp_path_factory.mktemp("sampled")), Access())
    hashes = defaultdict(dict)  # by what is eligible, and then by source
    shards = [[], []]
    rows = []
    for number in range(SOURCES):
        count = int(random.integers(2, 24))
        own = random.integers(-(2**63), 2**63, count)
        own = own if request.param == "distinct" else np.full(count, own[0])
        moves = random.random(count) < 0.7
        source, *_ = film_rows(
            number, [Receipt(piece=0, outcome="done", frames=count, usable=count, moving=moves.sum())]
        )
        rows.append(source)
        hashes["usable"][number] = sorted(own)
        hashes["moving"][number] = sorted(own[moves])
        for time in range(count):
            facts = {"time": time, "content_hash": own[time], "blank": False, "moving": moves[time]}
            shards[time % 2].append({"frame_id": frame_id(source.source_id, time), "width": 8, "height": 8} | facts)
    with working(folder, {"features.set": "classic"}, Progress(quiet=True), workers=0, new=True) as work:
        for serial, frames in enumerate(shards):
            rows.append(put_frames(work.outbox, tables.table_of(frames, tables.FRAMES)).numbered(serial, serial + 1))
        work.commit(put=rows, serial=2)
        yield work, hashes


def by_definition(hashes_by_source, limit):
    turns = sorted((rank, one) for hashes in hashes_by_source.values() for rank, one in enumerate(hashes))
    return sorted(one for _, one in turns[: limit or None])


def test_a_sample_takes_each_sources_lowest_hashes_in_turn(corpus):
    work, hashes = corpus
    requests = [SampleRequest("usable", 20), *(SampleRequest("moving", limit) for limit in (200, 4000, 0))]
    found = [one.content_hash.tolist() for one in spread_samples(work, requests)]
    assert found == [by_definition(hashes[eligible], limit) for eligible, limit, _ in requests]


def test_workers_do_not_report_every_source(corpus):
    work, _ = corpus
    sieve = sample._sieve_for(work.catalogue, SampleRequest("usable", 20))
    [reported] = sample._scan(work.folder, [sieve], [(0, shard.file) for shard in work.catalogue.shards.rows()])
    assert len(reported) < SOURCES / 2
