"""What is checked on each node of a cluster before its workers take any work."""

import platform
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from flobject_scale.cluster.gpu_access import holds_gpu
from flobject_scale.cluster.worker import UnusableGpuError, node_id
from flobject_scale.encoders.models.keeping import pinned_models
from flobject_scale.encoders.models.runtimes import gpu_problem
from flobject_scale.encoders.models.weights import find_weights
from flobject_scale.errors import FlobjectError, StorageError
from flobject_scale.files.clouds import cloud_of
from flobject_scale.files.storage import Info, storage_for
from flobject_scale.locks import making
from flobject_scale.settings import Access, Settings
from flobject_scale.store import log
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import Folder, Outbox
from flobject_scale.store.reader import Reader
from flobject_scale.store.weight_files import StoredWeights, offer

# Results depend on these, and a mixed cluster would make them depend on which node had which task.
_LIBRARIES = ("av", "faiss-cpu", "numba", "numpy", "opencv-python-headless", "pillow", "pyarrow", "pydantic", "scipy")
_TRIED_SOURCES = 4


class Expected(NamedTuple):
    """What the driver has and can reach, for a worker to check its own node against."""

    outbox: Outbox
    settings: Settings
    versions: dict[str, str]
    sources: list[Info]  # a few of this run's inputs
    weights: Sequence[StoredWeights] = ()
    run_id: str = ""  # random, and the same for all workers of one command


def versions(settings: Settings) -> dict[str, str]:
    """Return this machine's versions of Python and of the libraries that results depend on. A missing one has ""."""
    uses_model = settings.features.weights or settings.features.text_weights
    libraries = (*_LIBRARIES, "openvino") if uses_model else _LIBRARIES
    python = ".".join(platform.python_version_tuple()[:2])
    return {"python": python} | {name: _version_of(name) for name in libraries}


def _version_of(library: str) -> str:
    """Return an installed library's version without any local label, or "" if it is missing."""
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(library).partition("+")[0]
    return ""


def some_sources(catalogue: Catalogue, access: Access) -> list[Info]:
    """Return a few of a store's sources that this machine can read, and that the nodes should therefore read too."""
    readable = []
    for source in islice(catalogue.sources.rows(), _TRIED_SOURCES):
        with suppress(StorageError):
            storage = storage_for(source.source, access)
            storage.read(source.source, 0, 1)
            readable.append(storage.stat(source.source))
    return readable


def check_node(expected: Expected) -> None:
    """Raise, naming this node, unless it has the driver's libraries and can use the store, sources and models.

    A node's first worker checks for all. The others wait for it, and then test only their own share of a GPU.
    """
    offer(*expected.weights)
    if node := node_id():
        passed = Path(tempfile.gettempdir()) / f"flobject-{expected.run_id}-{node}"
        with making(passed):
            if not passed.exists():
                _check_machine(expected)
                with suppress(OSError):
                    passed.touch()
    else:
        _check_machine(expected)
    if holds_gpu():
        _check_gpu()


def _check_machine(expected: Expected) -> None:
    """Check all that a node's workers have in common. That copies the store's models into the node's cache."""
    with _naming_this_node():
        _check_libraries(versions(expected.settings), expected.versions)
        _check_store(expected.outbox)
        _check_sources(expected.sources, expected.settings)
        for model in pinned_models(expected.settings.features):
            find_weights(*model)


def check_exporting_node(settings: Settings, manifest: str, sources: list[Info]) -> None:
    """Raise, naming this node, unless it can read the sources and see the manifest that the driver has written."""
    with _naming_this_node():
        _check_sources(sources, settings)
        if not storage_for(manifest, settings.store).find([manifest]):
            raise FlobjectError(f"it does not see {manifest}; {_advice_for(manifest)}")


def check_searching_node(folder: Folder, settings: Settings, expected: dict[str, str], pictures: list[Info]) -> None:
    """Raise, naming this node, unless it has the `expected` versions and can read the store and the query pictures."""
    with _naming_this_node():
        _check_libraries(versions(settings), expected)
        _check_sources(pictures, settings)
    check_reading_node(folder)


def check_reading_node(folder: Folder) -> None:
    """Raise, naming this node, unless it can read the store."""
    with _naming_this_node():
        try:
            Reader(folder).state()
        except FlobjectError as error:
            raise FlobjectError(f"it cannot read the store ({error}); {_advice_for(folder.uri)}") from None


@contextmanager
def _naming_this_node() -> Iterator[None]:
    """Put this machine's name before the message of an error in the block."""
    try:
        yield
    except FlobjectError as error:
        raise FlobjectError(f"node {socket.gethostname()}: {error}") from None


def _check_gpu() -> None:
    """Raise `UnusableGpuError` unless a small model runs on this worker's GPU."""
    if problem := gpu_problem():
        raise UnusableGpuError(
            f"node {socket.gethostname()}: torch cannot use its GPU ({problem}), so the model runs on CPUs; "
            "for an NVIDIA GPU, install its driver, and this package's `gpu` extra with a build of torch for that card"
        )


def _check_libraries(installed: dict[str, str], expected: dict[str, str]) -> None:
    """Raise if any installed version differs from the driver's, and say what to install."""
    wrong = {name: version for name, version in installed.items() if version != expected[name]}
    if wrong:
        has = ", ".join(f"{name} {version}" if version else f"no {name}" for name, version in wrong.items())
        pins = " ".join(f"{name}=={expected[name]}" for name in wrong)
        raise FlobjectError(f"it has {has}, unlike the driver; install {pins} there, or use one image for all nodes")


def _check_store(outbox: Outbox) -> None:
    """Raise unless this node can read the driver's claim in the store, and write and delete a file there."""
    try:
        outbox.folder.read(log.record_path(outbox.claim))
        outbox.folder.delete(outbox.put("lease", "txt", b"probe").path)
    except FlobjectError as error:
        raise FlobjectError(f"it cannot use the store ({error}); {_advice_for(outbox.folder.uri)}") from None


def _check_sources(sources: list[Info], settings: Settings) -> None:
    """Raise if this node can read none of the files. One may have gone without the node being to blame."""
    errors: list[FlobjectError] = []
    for file in sources:
        try:
            storage_for(file.uri, settings.source).read(file.uri, 0, 1)
        except FlobjectError as error:
            errors.append(error)
    if errors and len(errors) == len(sources):
        raise FlobjectError(f"it cannot read the sources ({errors[0]}); {_advice_for(sources[0].uri)}")


def _advice_for(uri: str) -> str:
    """Return how to give a node access to a URI: keys for a bucket, or a mount for a path."""
    if cloud := cloud_of(uri):
        return f"keys never travel, so on every node check {cloud.keys}, and also {cloud.server}"
    return "mount it at the same path on every node, or use a bucket"
