"""The decoder's process, stopped and killed in the middle of an input."""

import signal

import psutil
import pytest

from flobject_scale.errors import BadInputError, StorageError, UnavailableError
from flobject_scale.media.decoder import Decoder, Readable


@pytest.fixture
def decoder():
    decoder = Decoder(stall_seconds=0.5)
    yield decoder
    decoder.close()


def cursed(data, signals):
    """A video whose first read in each attempt sends the next signal to the decoder."""
    waiting, hit = list(signals), set()

    def read(start, stop):
        child = max(psutil.Process().children(), key=lambda process: (process.create_time(), process.pid))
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
