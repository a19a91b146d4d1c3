"""The lexicon's vectors, which a machine computes once for all of its stores."""

import hashlib
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from flobject_scale.cluster.blas import one_blas_thread
from flobject_scale.encoders.lexicon import Lexicon, word_lists
from flobject_scale.encoders.models.runtimes import cpu_units
from flobject_scale.encoders.prompts import prompt_for
from flobject_scale.encoders.text import text_tower
from flobject_scale.errors import StorageError
from flobject_scale.files.disk import Disk
from flobject_scale.files.room import cache_folder
from flobject_scale.locks import making
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.store import tables

_LIBRARIES = ("numpy", "openvino", "tokenizers")


def cached_lexicon(settings: Settings, progress: Progress) -> Lexicon:
    """Return the lexicon under the settings' text model: from the machine's cache, or else encoded and cached now."""
    path = _cache_path(settings)
    with making(path):
        # An .npz file is a zip archive, whose checksums reveal damage.
        with suppress(OSError, EOFError, ValueError, KeyError, RuntimeError, BadZipFile):
            arrays = tables.unpacked(path.read_bytes())
            return Lexicon(*(arrays[name] for name in Lexicon._fields))
        lexicon = _encoded(settings, progress)
        with suppress(StorageError):
            Disk().write(str(path), tables.packed(lexicon._asdict()))
    return lexicon


def _cache_path(settings: Settings) -> Path:
    """Return the lexicon's file in the cache, which is named after all that the vectors depend on."""
    code = b"".join(file.read_bytes() for file in sorted(Path(__file__).with_name("models").glob("*.py")))
    prompts = {word: prompt_for(word) for word in word_lists().words()}
    model = (settings.features.text_weights, settings.backbone.precision)
    machine = (sorted(cpu_units()), [version(library) for library in _LIBRARIES])
    digest = hashlib.sha256(code + repr((prompts, model, machine)).encode()).hexdigest()
    return cache_folder() / "models" / f"lexicon-{digest[:32]}.npz"


def _encoded(settings: Settings, progress: Progress) -> Lexicon:
    """Run the text tower on each of the lexicon's words."""
    words = word_lists().words()
    tower = text_tower(settings)
    vectors = []
    with one_blas_thread(), progress.task("lexicon", len(words), "descriptions") as advance:
        for word in words:
            vectors.append(tower.vector(prompt_for(word)))
            advance(1)
    return Lexicon(np.array(words), np.array(vectors), np.array(tower.scale, np.float32))
