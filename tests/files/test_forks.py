"""A store that is used both before and after a fork, as in PyTorch's loader."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import emulators
from tests.support.s3 import upload

pytestmark = pytest.mark.usefixtures("default_threads")

LOADER = """
import json, sys
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
import flobject_scale

store = flobject_scale.open_store(sys.argv[1])

def frame_ids(**share):
    return [sample["frame_id"] for sample in store.samples((32, 32), **share)]

class Frames(IterableDataset):
    def __iter__(self):
        return iter(frame_ids(part=get_worker_info().id, parts=2))

before = frame_ids()
loader = DataLoader(Frames(), batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=120)
print(json.dumps([before, list(loader), list(loader), frame_ids()]))
"""

PLAIN_FORK = """
import os, sys
from flobject_scale.files.storage import Blocks, storage_for
from flobject_scale.media.sandbox.decoder import Readable, shared_decoder
from flobject_scale.settings import Access

uri = sys.argv[1]
blocks = Blocks(storage_for(uri, Access()).stat(uri), Access())

def survey():
    return shared_decoder(60).survey(Readable(blocks.file.size, blocks.fetch)), shared_decoder(60)._child[0].pid

pieces, decoder = survey()
if not os.fork():
    own_pieces, own_decoder = survey()
    sys.exit(own_pieces != pieces or own_decoder == decoder)
assert os.wait()[1] == 0
assert survey() == (pieces, decoder)
"""


def output_of(program, argument):
    result = subprocess.run([sys.executable, "-c", program, argument], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_a_forked_loader_reads_a_store_in_s3(s3, bucket, reference):
    uri = upload(s3, Path(reference.folder.uri), bucket, "store")
    expected = sorted(sample["frame_id"] for sample in reference.samples((32, 32)))
    passes = json.loads(output_of(LOADER, uri))
    assert list(map(sorted, passes)) == [expected] * 4


@pytest.mark.parametrize("place", ["s3", "gs", "az"], indirect=True)
def test_a_child_has_its_own_client_and_decoder_and_ends_without_harming_its_parent(place, corpus):
    output_of(PLAIN_FORK, emulators.upload(corpus, place) + "/clip0.mp4")
