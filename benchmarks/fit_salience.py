"""Trains the segmentation head by which a rerank weights patches. It is that of a default `run`, and needs no labels.

It writes salience.npz here; the package's copy is in `flobject_scale/alignment`.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.common import WORKERS, data, sized
from flobject_scale import open_store
from flobject_scale.alignment.salience import HEADS_FILE

FOOTAGE = sized(("motion-masks/videos", "davis-train/videos", "msvd/videos", "clips"), ("davis-train/videos",))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", type=Path, default=Path("salience-store"), help="kept, so that a run can resume")
    store = open_store(parser.parse_args().store, settings=sized({}, {"extract.size": 96}), workers=WORKERS)
    store.run([data(name) for name in FOOTAGE])
    analyzer = store.analyzer()
    np.savez(HEADS_FILE.name, **{analyzer.settings.features.weights: analyzer.head.weights})


if __name__ == "__main__":
    main()
