"""Search indexes of format 1, presented as today's blocks until a writer rebuilds them.

Such an index lies in `index/ENCODER/`. Each of its shards is a whole FAISS index, with an Arrow table of its frames.
"""

import numpy as np
import pyarrow as pa

from flobject_scale.store.folder import File, Folder
from flobject_scale.store.log import State

_TEXTONS_A_FRAME = 32 * 32
_DECODED_ROWS = 2**16  # at a time, which bounds the memory for vectors in single precision


class ConvertedBlock(File, frozen=True):
    """A shard's FAISS file, in the place of a block's file.

    If it was reduced by PCA, its note `residual` is the mean squared length of what the vectors lost.
    """

    table: File  # which frame each vector is

    def columns(self, folder: Folder) -> tuple[pa.Table, np.ndarray, np.ndarray | None]:
        """Return the shard's n frames, their (n, d) float16 vectors and, for a SIFT pyramid, (n, 1024) textons."""
        frames = pa.ipc.open_file(folder.fetch(self.table)).read_all()
        frames = frames.append_column("source_id", frames["identity"].cast(pa.string()))
        textons = None
        if "cell" in frames.column_names:
            textons = frames["cell"].combine_chunks().flatten().to_numpy().reshape(-1, _TEXTONS_A_FRAME)
        return frames, self._vectors(folder), textons

    def _vectors(self, folder: Folder) -> np.ndarray:
        """Decode the FAISS index to (n, d) float16 vectors, undoing its PCA if it has one."""
        import faiss  # only a search needs it

        index = faiss.deserialize_index(np.frombuffer(folder.fetch(self), np.uint8))
        pca = None
        codes = index
        if isinstance(index, faiss.IndexPreTransform):
            pca = faiss.downcast_VectorTransform(index.chain.at(0))
            codes = index.index
        vectors = np.empty((index.ntotal, index.d), np.float16)
        for start in range(0, index.ntotal, _DECODED_ROWS):
            decoded = codes.reconstruct_n(start, min(_DECODED_ROWS, index.ntotal - start))
            if pca is not None:  # FAISS's own inverse would lose the part of the mean outside the principal axes
                axes = faiss.vector_to_array(pca.A).reshape(-1, pca.d_in)[: pca.d_out]
                decoded = decoded @ axes + faiss.vector_to_array(pca.mean)
            vectors[start : start + len(decoded)] = decoded
        return vectors


def old_files(state: State, by: str) -> list[File]:
    """Return all that is left of an encoder's index of format 1."""
    return state.of_kind(f"index/{by}")


def converted_blocks(state: State, by: str) -> list[ConvertedBlock]:
    """Present each FAISS file of a format-1 index as one of today's blocks. Any other index gives none.

    `by` is the encoder's name. A FAISS file's one input is the table that says which frame each vector is.
    """
    blocks: list[ConvertedBlock] = []
    for file in old_files(state, by):
        if file.path.endswith(".faiss") and file.inputs[0] in state.files:
            table = state.files[file.inputs[0]]
            # Such a file may have frames of any serial, so its span covers them all. A search tells blocks apart by
            # the starts of their spans, so those are 0, -1, -2 and so on.
            span = (-len(blocks), state.serial or 0)
            blocks.append(ConvertedBlock(**dict(file) | {"table": table, "counts": table.counts, "span": span}))
    return blocks
