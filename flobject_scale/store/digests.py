"""The content key of a file: `SIZE-FIRST-ALL`, in hex, where FIRST hashes its first block and ALL every block.

Blocks are hashed as they are read, by whichever worker reads them, so a film need not be fetched again to be known.
Until all have been, ALL is empty: the key is partial, and not whole. A pair's key joins its files' keys with "+".
"""

import hashlib
import math
from collections.abc import Mapping, Sequence

from flobject_scale.files.storage import BLOCK, CACHED_BLOCKS, Blocks

SMALL_BYTES = BLOCK * CACHED_BLOCKS  # such a file can be hashed and then decoded, and is still fetched only once
SAMPLED_MARK = "~"  # between a partial key and a sampled hash
_SAMPLES = 8
_SAMPLE_BYTES = 4096

Digests = Mapping[int, bytes]  # by block


def content_key(sizes: Sequence[int], digests: Sequence[Digests]) -> str:
    """Return the key of a file or a pair, from each file's size and the digests of its blocks."""
    return "+".join(map(_file_key, sizes, digests))


def _file_key(size: int, digests: Digests) -> str:
    """Return one file's key, which is partial unless every block has a digest. The first block must have one."""
    count = _block_count(size)
    of_all = ""
    if len(digests) == count:
        of_all = hashlib.sha256(b"".join(digests[number] for number in range(count))).hexdigest()
    return f"{size_prefix(size)}{digests[0].hex()[:16]}-{of_all[:32]}"


def read_key(files: Sequence[Blocks], *, whole: bool) -> str:
    """Return the content key of a file or a pair, reading only the blocks that have no digest yet.

    With `whole`, the key covers every block. Without, only the first is read, and the key may be partial.
    """
    for blocks in files:
        for number in range(_block_count(blocks.file.size) if whole else 1):
            if number not in blocks.digests:
                blocks.block(number)  # reading a block records its digest
    return content_key([blocks.file.size for blocks in files], [blocks.digests for blocks in files])


def read_sampled_hash(blocks: Blocks) -> str:
    """Return a hash of a few small parts of a file, evenly spread from the end of its first block to its own end."""
    digest = hashlib.sha256()
    rest = blocks.file.size - BLOCK
    if rest > 0:
        for number in range(1, _SAMPLES + 1):
            end = BLOCK + rest * number // _SAMPLES
            digest.update(blocks.fetch(max(end - _SAMPLE_BYTES, 0), end))
    return digest.hexdigest()[:32]


def sampled_key(key: str, sampled_hash: str) -> str:
    """Join a partial key and a sampled hash. That keeps a removed file out when it was never hashed whole."""
    return f"{key}{SAMPLED_MARK}{sampled_hash}"


def size_prefix(size: int) -> str:
    """Return how the keys of all files of that size begin."""
    return f"{size:016x}-"


def size_in(key: str) -> int:
    """Return the size in bytes that a key gives for its first file."""
    return int(key.partition("-")[0], 16)


def first_block_of(key: str) -> str:
    """Return the digest of the first block in a key, or "" if the source was stored without digests."""
    return key.split("-")[1]


def head_of(key: str) -> str:
    """Return the part of a key that the size and the first block give."""
    return first_file(key).rpartition("-")[0]


def first_file(key: str) -> str:
    """Return the key of a pair's first image. Any other key is returned as it is."""
    return key.partition("+")[0]


def second_file(key: str) -> str:
    """Return the key of a pair's second image, or "" if the key is not a pair's."""
    return key.partition("+")[2]


def is_whole(key: str) -> bool:
    """Tell whether a key covers every block of its files, which is when none of its parts is empty."""
    return "" not in key.replace("+", "-").split("-")


def new_source_id(key: str, name: str, replaced_id: str, key_frames_only: bool = False) -> str:
    """Return a new source's id, which is a hash of its content key. It is never that of the source it replaces.

    `replaced_id` is the id of the source that the path `name` has had until now, or "".
    """
    is_pair = "+" in key
    if is_pair:
        # A pair that loses its second image stays in the store as a still, with its id. If the same pair is added
        # again, it needs another id, so more than its content is hashed.
        text = f"{key}\0{name}\0{replaced_id}"
    elif key_frames_only:
        text = f"{key}\0key"  # the plain id is left for the full extraction
    else:
        text = key
    source_id = hashlib.sha256(text.encode()).hexdigest()[:32]
    if source_id == replaced_id:  # the same content is extracted again
        source_id = hashlib.sha256(f"{text}\0{replaced_id}".encode()).hexdigest()[:32]
    return source_id


def _block_count(size: int) -> int:
    """Return the number of blocks in a file of that size. An empty file has one."""
    return max(math.ceil(size / BLOCK), 1)
