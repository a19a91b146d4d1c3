"""Each hand-written kernel against library calls that do its job, and the saving as a share of the kernel's stage.

A stage runs on real data. Whenever it calls a kernel, the library gets the same arguments, and both are timed.
"""

import pkgutil
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from unittest import mock

import numpy as np

from benchmarks import _library_calls as library
from benchmarks.alignment import scenes
from benchmarks.common import cpu_seconds, data, decoded, parser_of, scratch, sized, table
from benchmarks.extraction import BUNNY, DASHCAM, looped
from flobject_scale import evaluate, open_store, sift_flow
from flobject_scale.cluster.pool import one_thread
from flobject_scale.encoders.vocabulary import vocabulary_of
from flobject_scale.media.extraction.piece import extract_piece
from flobject_scale.media.pieces import Piece
from flobject_scale.settings import Extract, Features
from flobject_scale.vision.gist import gist
from flobject_scale.vision.patches import patch_descriptors
from flobject_scale.vision.picture import resized, working_size
from flobject_scale.vision.textons import WORDS, texton_descriptors

BIKES = "clips/movies/bikes.mp4"  # 640 x 272, with its own cuts
FEATURES = Features(set="classic", words=sized(1000, 20))


@dataclass
class Comparison:
    """A kernel and its library version, with the CPU seconds that each has taken so far."""

    path: str  # of the kernel, within the package
    library_version: object
    output: int | None = None  # which argument the kernel fills, if it returns nothing
    kernel_seconds: float = 0.0
    library_seconds: float = 0.0
    differences: list = field(default_factory=list)  # for each call

    def installed(self):
        """A context in which every call of the kernel is also made to the library."""
        target = f"flobject_scale.{self.path}"
        return mock.patch(target, partial(self._call_both, pkgutil.resolve_name(target)))

    def _call_both(self, kernel, *arguments):
        # They take turns at going first, since the second finds the input in the cache.
        order = (kernel, self.library_version) if len(self.differences) % 2 else (self.library_version, kernel)
        results, seconds = {}, {}
        for function in order:
            started = time.thread_time()
            results[function] = function(*arguments)
            seconds[function] = time.thread_time() - started
        self.kernel_seconds += seconds[kernel]
        self.library_seconds += seconds[self.library_version]
        expected = results[kernel] if self.output is None else arguments[self.output]
        self.differences.append(relative_difference(expected, results[self.library_version]))
        return results[kernel]


def relative_difference(expected, actual):
    """The summed absolute difference of two arrays, or tuples of arrays, as a share of the first one's sum."""
    if isinstance(expected, tuple):
        return max(map(relative_difference, expected, actual))
    expected = np.asarray(expected, float)
    return np.abs(expected - actual).sum() / max(np.abs(expected).sum(), 1e-9)


def pictures():
    """Frames of three clips, at working size."""
    frames = (frame for clip in (BUNNY, BIKES, DASHCAM) for frame in islice(decoded(data(clip)), sized(33, 1)))
    return [resized(frame, *working_size(*frame.shape[1::-1], Extract().size)) for frame in frames]


def extraction(clip, folder):
    """One piece, from its file to its rows: decoding, shots, flow and JPEG."""
    film = looped(data(clip), sized(110, 1), folder)

    def run():
        with film.open("rb") as file:
            extract_piece(file, Piece(), Extract())

    return run, [
        Comparison("media.video.render.shrunk", library.shrunk),
        Comparison("vision.tracking.grid_flow", library.grid_flow),
        Comparison("vision.fitting._ransac_homography", library.homography),
    ]


def features(_):
    """Gist and words."""
    frames = pictures()
    describe = partial(patch_descriptors, kind=FEATURES.patches)
    vocabulary = vocabulary_of(enumerate(map(describe, frames)), len(frames), FEATURES)

    def run():
        for frame in frames:
            gist(frame)
            vocabulary.words(describe(frame))

    return run, [
        Comparison("vision.hog._cell_histograms", library.cell_histograms),
        Comparison("vision.patches._cell_means", library.cell_means),
        Comparison("vision.patches._densities", library.densities),
        Comparison("vision.nearest.nearest_centres", library.nearest_centres),
    ]


def sift_pyramid(_):
    """The words of dense SIFT that an index by `sift-pyramid` stores."""
    frames = pictures()
    textons = vocabulary_of(enumerate(map(texton_descriptors, frames)), len(frames), Features(words=sized(WORDS, 20)))

    def run():
        for frame in frames:
            textons.words(texton_descriptors(frame))

    return run, [Comparison("vision.dense_sift._direction_planes", library.direction_planes)]


def alignment(_):
    """SIFT Flow on one pair."""
    return partial(sift_flow, *scenes()), [
        Comparison("vision.dense_sift._direction_planes", library.direction_planes),
        Comparison("vision.dense_sift._assemble", library.assemble, output=2),
        Comparison("vision.dense_sift._halve", library.halve, output=2),
        Comparison("alignment.sift._fill_costs", library.fill_costs, output=5),
    ]


def detect(folder):
    """One street, with classic features and a tenth of the SIFT Flow set's training images."""
    root = data("siftflow-lmo")
    names = (root / "train.txt").read_text().split()[:: sized(10, 1)]
    (folder / "names.txt").write_text("\n".join(names))
    store = open_store(folder / "labelled", features="classic", settings={"features.words": 20}, workers=0, quiet=True)
    store.import_labels(root / "labels", root / "images", classes=root / "classes.txt", only=folder / "names.txt")
    query = next(path for path in sorted(root.glob("images/street_*")) if path.stem not in names)
    return partial(store.detect, query), [Comparison("labels.methods.boxes._pool", library.pool, output=2)]


def classify(_):
    """One split of `evaluate classify`."""
    settings = {"features.set": "classic", "extract.size": sized(128, 64), "features.words": FEATURES.words}
    options = {"group": "scene", "repeats": 1, "curves": False, "settings": settings, "quiet": True}
    return partial(evaluate.classify, data("presence/cars-video/labels.csv"), **options), [
        Comparison("evaluation.classifiers.intersections", library.intersections)
    ]


def measure(name, run, comparisons):
    """Yield a row for each kernel of a stage."""
    run()  # loads the kernels
    repeats = sized(1 if name == "classify" else 3, 1)
    stage_seconds = cpu_seconds(run, repeats)
    with ExitStack() as stack:
        for comparison in comparisons:
            stack.enter_context(comparison.installed())
        for _ in range(repeats):
            run()
    for comparison in comparisons:
        if not comparison.differences:
            raise RuntimeError(f"{name} never called {comparison.path}")
        kernel_seconds = comparison.kernel_seconds / repeats
        library_seconds = comparison.library_seconds / repeats
        times = (f"{1000 * seconds:.1f}" for seconds in (stage_seconds, kernel_seconds, library_seconds))
        saving = (library_seconds - kernel_seconds) / stage_seconds
        yield name, f"`{comparison.path}`", *times, f"{saving:.0%}", f"{np.mean(comparison.differences):.1g}"


def main():
    # Each gives a function that runs the stage once, and its kernels' comparisons.
    stages = {
        "extract-720p": partial(extraction, BUNNY),
        "extract-272p": partial(extraction, BIKES),
        "features": features,
        "sift-pyramid": sift_pyramid,
        "sift-flow": alignment,
        "detect": detect,
        "classify": classify,
    }
    names = parser_of(__doc__, stages).parse_args().parts
    with scratch() as folder, one_thread():
        rows = (row for name in names for row in measure(name, *stages[name](folder)))
        table(["stage", "kernel", "stage, ms", "kernel, ms", "library, ms", "saving", "difference"], rows)


if __name__ == "__main__":
    main()
