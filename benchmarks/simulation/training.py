"""Training in a simulated run. Its sample is of a fixed size, so it is replayed from a real one."""

from contextlib import contextmanager
from unittest import mock

from benchmarks.simulation.running import current_simulation
from flobject_scale.objects.training import driver
from flobject_scale.settings import Access
from flobject_scale.store import log
from flobject_scale.store.folder import Folder


@contextmanager
def replayed_training(calibration, real_uri):
    """In the block, training takes the time that it took in the real store, and gives that store's model."""
    real_folder = Folder(real_uri, Access())

    def copy(work, kind):
        clock, _ = current_simulation()
        with clock.stopped():
            file = log.load(real_folder).newest(kind)
            work.folder.write(file.path, real_folder.fetch(file))
        work.commit([file])

    def learn_vocabulary(work):
        if not work.state.newest("vocabulary"):
            copy(work, "vocabulary")

    def train(work, *_):
        clock, _ = current_simulation()
        clock.leap(calibration.facts["training_seconds"])
        copy(work, "models")

    with mock.patch.multiple(driver, learn_vocabulary=learn_vocabulary, _train=train):
        yield
