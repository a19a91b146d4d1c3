"""Random numbers that follow from a seed and a key alone, and so do not change as a corpus grows."""

import hashlib
from collections.abc import Iterable

import numpy as np


def draws(seed: int, purpose: str, keys: Iterable[bytes]) -> np.ndarray:
    """Return a number from 0 up to 1 for each key. Those for another purpose are independent of them."""
    prefix = f"{purpose} {seed} ".encode()
    hashes = (int.from_bytes(hashlib.blake2b(prefix + key, digest_size=8).digest()) >> 11 for key in keys)
    return np.fromiter(hashes, float) / 2**53
