"""The key by which a file's contents are known: its size, the digest of its first block, and that of all its blocks.

Blocks are hashed as they are read, by whichever worker reads them, so a film need not be fetched again to be known.
Until all have been, the last part is empty. A pair's key is its two files' keys.
"""

import hashlib
from collections.abc import Mapping, Sequence

from flobject_scale.files.storage import BLOCK, CACHED_BLOCKS, Blocks

SMALL_BYTES = BLOCK * CACHED_BLOCKS  # such a file can be hashed and then decoded, and is still fetched only once
SAMPLED_MARK = "~"
_SPOTS, _SPOT_BYTES = 8, 4096

Digests = Mapping[int, bytes]  # by block


def content_key(sizes: Sequence[int], digests: Sequence[Digests]) -> str:
    def key(size: int, blocks: Digests) -> str:
        count = _block_count(size)
        whole = hashlib.sha256(b"".join(blocks[n] for n in range(count))).hexdigest() if len(blocks) == count else ""
        return f"{size_prefix(size)}{blocks[0].hex()[:16]}-{whole[:32]}"

    return "+".join(map(key, sizes, digests))


def read_key(files: Sequence[Blocks], *, whole: bool) -> str:
    """Return the key of some files, after reading the first block or every block that has yet to be read."""
    for blocks in files:
        for number in range(_block_count(blocks.file.size) if whole else 1):
            if number not in blocks.digests:
                blocks.block(number)
    return content_key([blocks.file.size for blocks in files], [blocks.digests for blocks in files])


def read_sampled_hash(blocks: Blocks) -> str:
    """Return a digest of a few small parts, spread from the first block to the end of the file."""
    rest = max(blocks.file.size - BLOCK, 0)
    ends = (BLOCK + rest * (number + 1) // _SPOTS for number in range(_SPOTS if rest else 0))
    return hashlib.sha256(b"".join(blocks.fetch(max(end - _SPOT_BYTES, 0), end) for end in ends)).hexdigest()[:32]


def sampled_key(key: str, spots: str) -> str:
    """Return the key that keeps a removed file out when only a key-frame pass has seen it."""
    return f"{key}{SAMPLED_MARK}{spots}"


def size_prefix(size: int) -> str:
    return f"{size:016x}-"


def size_in(key: str) -> int:
    return int(key.partition("-")[0], 16)


def first_block_of(key: str) -> str:
    return key.split("-")[1]


def head_of(key: str) -> str:
    """Return the part of a key that the size and the first block give."""
    return first_file(key).rpartition("-")[0]


def first_file(key: str) -> str:
    return key.partition("+")[0]


def second_file(key: str) -> str:
    return key.partition("+")[2]


def is_whole(key: str) -> bool:
    return all(all(part.split("-")) for part in key.split("+"))


def new_source_id(key: str, name: str, replaced: str, key_frames_only: bool = False) -> str:
    """Return an id that follows from the content.

    A pair can outlive its second image, and must not meet its own id. Nor must a full extraction meet its key frames',
    or an older extractor's.
    """
    text = f"{key}\0{name}\0{replaced}" if "+" in key else f"{key}\0key" if key_frames_only else key
    plain, again = (hashlib.sha256(each.encode()).hexdigest()[:32] for each in (text, f"{text}\0{replaced}"))
    return again if plain == replaced else plain


def _block_count(size: int) -> int:
    return max(-(-size // BLOCK), 1)
