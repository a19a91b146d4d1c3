"""The decoder's process, stopped, killed and starved in the middle of an input."""

import io
import random
import resource
import signal
from contextlib import closing

import cv2
import psutil
import pytest
from PIL import Image

from flobject_scale.errors import BadInputError, StorageError, UnavailableError
from flobject_scale.media.pieces import Piece
from flobject_scale.media.sandbox.decoder import Decoder, Readable
from flobject_scale.settings import Extract
from tests.support.films import scenery, shot, write_video


@pytest.fixture
def decoder():
    decoder = Decoder(stall_seconds=0.5)
    yield decoder
    decoder.close()


@pytest.fixture
def patient():
    decoder = Decoder(stall_seconds=60)
    yield decoder
    decoder.close()


def newest_child():
    return max(psutil.Process().children(), key=lambda process: (process.create_time(), process.pid))


def readable(data):
    return Readable(len(data), lambda start, stop: data[start:stop])


def cursed(data, signals):
    """A video whose first read in each attempt sends the next signal to the decoder."""
    waiting, hit = list(signals), set()

    def read(start, stop):
        child = newest_child()
        if waiting and child.pid not in hit:
            hit.add(child.pid)
            child.send_signal(waiting.pop(0))
        return data[start:stop]

    return Readable(len(data), read)


@pytest.mark.parametrize(
    ("signals", "error", "message"),
    [
        ([signal.SIGSEGV] * 2, BadInputError, "crashed"),
        ([signal.SIGSTOP] * 2, BadInputError, "hung"),
        ([signal.SIGKILL, signal.SIGSEGV], UnavailableError, "killed"),
        ([signal.SIGABRT] * 2, UnavailableError, "memory"),
    ],
)
def test_only_two_faults_of_its_own_condemn_an_input(decoder, corpus, signals, error, message):
    data = (corpus / "clip0.mp4").read_bytes()
    with pytest.raises(error, match=message):
        decoder.survey(cursed(data, signals))
    assert len(decoder.survey(cursed(data, [signal.SIGSEGV]))) == 1


def test_a_fault_of_the_storage_is_not_blamed_on_the_video(decoder):
    def read(start, stop):
        raise StorageError("the network is down")

    with pytest.raises(StorageError, match="network"):
        decoder.survey(Readable(1000, read))


def test_a_fault_of_our_own_is_not_blamed_on_the_video(patient, corpus):
    with pytest.raises(UnavailableError, match=r"a fault of this program.*TypeError"):
        patient.piece(readable((corpus / "clip0.mp4").read_bytes()), Piece(number="first"), Extract())


def starved(data, megabytes):
    """A file at whose first read the decoder is left only so much more memory."""
    limited = set()

    def read(start, stop):
        if (child := newest_child()).pid not in limited:
            limited.add(child.pid)
            child.rlimit(resource.RLIMIT_AS, (child.memory_info().vms + megabytes * 2**20,) * 2)
        return data[start:stop]

    return Readable(len(data), read)


@pytest.fixture(scope="module")
def large():
    return cv2.resize(scenery(1), (3840, 2160))


@pytest.mark.parametrize("megabytes", [8, 24])
@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.mpg", "mpeg2video")])
def test_a_lack_of_memory_is_not_blamed_on_the_video(patient, tmp_path, large, name, codec, megabytes):
    data = write_video(tmp_path / name, [large] * 3, codec=codec).read_bytes()
    with pytest.raises(UnavailableError, match="memory"):
        patient.piece(starved(data, megabytes), Piece(), Extract())


@pytest.mark.parametrize(("kind", "options"), [("JPEG", {"progressive": True}), ("WEBP", {"method": 0})])
def test_a_lack_of_memory_is_not_blamed_on_the_image(patient, large, kind, options):
    Image.fromarray(large).save(file := io.BytesIO(), kind, **options)
    with pytest.raises(UnavailableError, match="memory"):
        patient.still([starved(file.getvalue(), 16)], Extract())


@pytest.fixture(scope="module")
def lasting():
    """One decoder for the tests that leave its process alone."""
    with closing(Decoder(stall_seconds=60)) as decoder:
        yield decoder


@pytest.mark.parametrize("name", ["mp4", "mkv", "avi", "flv", "ts", "jpg", "png", "webp", "tiff"])
def test_damage_is_blamed_on_the_file(lasting, tmp_path, name):
    path, chance, refused = tmp_path / f"a.{name}", random.Random(1), 0
    if is_image := name in ("jpg", "png", "webp", "tiff"):
        Image.fromarray(scenery(1, 96, 64)).save(path)
    else:
        write_video(path, shot(1, 5, 96, 64))
    for _ in range(15):
        data = bytearray(path.read_bytes())
        for _ in range(10):
            data[chance.randrange(chance.choice([200, len(data)]))] = chance.randrange(256)
        file = readable(bytes(data[: chance.choice([100, len(data)])]))
        try:
            if is_image:
                lasting.still([file], Extract(size=64))
            else:
                lasting.piece(file, lasting.survey(file)[0], Extract(size=64))
        except BadInputError:
            refused += 1
    assert refused
