"""Prints how near each pair of videos' third nearest frames are by Thorn's `perception`, in the peers' environment."""

import json
import sys
from itertools import combinations

import numpy as np
from perception.hashers import FramewiseHasher, PHash

hasher = FramewiseHasher(PHash(hash_size=16), interframe_threshold=0, frames_per_second=5, quality_threshold=10)
hashes = {
    path: np.float32(hasher.compute(path, hash_format="vector", use_ffmpeg=True)).reshape(-1, 256) * 2 - 1
    for path in sys.argv[1:]
}
pairs = (
    (a, b, float(np.sort((1 - hashes[a] @ hashes[b].T / 256).min(axis=1) / 2)[2]))
    for a, b in combinations([path for path, own in hashes.items() if len(own) > 2], 2)
)
print(json.dumps([pair for pair in pairs if pair[2] < 0.4]))
