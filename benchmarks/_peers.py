"""Builds and times Lance or autofaiss for `benchmarks.vectors`. It runs in their own environment, on one thread."""

import json
import sys
import time
from pathlib import Path

import numpy as np

EFFORTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096)


def lance_searches(vectors, folder):
    """Inverted lists of byte codes, which is its nearest type to ours, with and without rescoring."""
    import lance
    import pyarrow as pa

    if not folder.exists():
        table = pa.table({"vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])})
        lists = round(2 * len(vectors) ** 0.5)
        lance.write_dataset(table, folder).create_index("vector", "IVF_SQ", num_partitions=lists)
    dataset = lance.dataset(folder, index_cache_size_bytes=2**33)
    yield

    def search(query, effort, refine):
        nearest = {"column": "vector", "q": query, "k": 10, "nprobes": effort, "refine_factor": refine}
        return dataset.to_table(columns=["_distance"], with_row_id=True, nearest=nearest)["_rowid"].to_numpy()

    yield from (lambda query, effort, refine=refine: search(query, effort, refine) for refine in (None, 2))


def autofaiss_searches(vectors, folder):
    """The type that it chooses when memory is no object."""
    import autofaiss
    import faiss

    if not (folder / "index").exists():
        folder.mkdir(parents=True, exist_ok=True)
        paths = {"index_path": str(folder / "index"), "index_infos_path": str(folder / "infos.json")}
        memory = {"max_index_memory_usage": "8G", "current_memory_available": "16G"}
        autofaiss.build_index(vectors, **paths, **memory, metric_type="l2", nb_cores=1, verbose=40)
    faiss.omp_set_num_threads(1)
    index = faiss.read_index(str(folder / "index"))
    yield

    def search(query, effort):
        is_graph = isinstance(index, faiss.IndexHNSW)
        parameters = faiss.SearchParametersHNSW(efSearch=effort) if is_graph else None
        return index.search(query[None], 10, params=parameters)[1][0]

    yield search


def cheapest(search, queries, truth, recall):
    """The recall and queries a second at the least effort that reaches the recall, or else at the most."""
    for effort in EFFORTS:
        reached = np.mean(
            [np.isin(wanted, search(query, effort)) for query, wanted in zip(queries, truth, strict=True)]
        )
        if reached >= recall:
            break
    started = time.perf_counter()
    for query in queries:
        search(query, effort)
    return {"recall": float(reached), "rate": len(queries) / (time.perf_counter() - started), "effort": effort}


def main():
    name, root, recall = sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])
    vectors, queries, truth = (np.load(root / f"{part}.npy", mmap_mode="r") for part in ("vectors", "queries", "truth"))
    searches, started = globals()[f"{name}_searches"](vectors, root / name), time.process_time()
    next(searches)
    if not (seconds := root / f"{name}.seconds").exists():
        seconds.write_text(str(time.process_time() - started))
    results = [cheapest(search, np.array(queries), truth, recall) for search in searches]
    best = max(results, key=lambda result: (min(result["recall"], recall), result["rate"]))
    size = sum(path.stat().st_size for path in (root / name).rglob("*") if path.is_file())
    print(json.dumps(best | {"seconds": float(seconds.read_text()), "bytes": size}))


if __name__ == "__main__":
    main()
