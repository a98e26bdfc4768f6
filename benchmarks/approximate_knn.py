"""The approximate kNN search against faiss at the same recall. Requires faiss-cpu."""

import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sklearn.neighbors import NearestNeighbors

from amgcn.neighbors.search import MIN_RECALL, find_nearest_neighbours
from benchmarks.generated import generate_low_rank_graph
from benchmarks.timing import print_header, print_row

NODE_COUNT = 200_000
NEIGHBOUR_COUNT = 7
SAMPLE_SIZE = 2000  # the recall is measured on the first nodes, whose order is random
REFINEMENT_FACTOR = 10  # candidates per neighbour that the quantised index re-ranks exactly
# Each index, and its parameter that trades time for recall.
FAISS_INDICES = {
    "IVF447,PQ64x4fs,RFlat": "nprobe",
    "IVF447,Flat": "nprobe",
    "IVF1788,Flat": "nprobe",
    "HNSW16": "efSearch",
}


def benchmark_approximate_knn(device: str, scratch_directory: Path) -> None:
    """Time the approximate kNN search against faiss's indices. Requires faiss-cpu."""
    import faiss

    features = generate_low_rank_graph(NODE_COUNT).features
    vectors = features / np.linalg.norm(features, axis=1, keepdims=True)
    exact_search = NearestNeighbors(n_neighbors=NEIGHBOUR_COUNT + 1).fit(vectors)
    expected = exact_search.kneighbors(vectors[:SAMPLE_SIZE], return_distance=False)[:, 1:]

    def compute_recall(neighbours: NDArray) -> float:
        matches = expected[:, :, None] == neighbours[:SAMPLE_SIZE, None]
        return float(matches.any(axis=2).mean())

    title = f"Building an index of {NODE_COUNT:,} × 128 features, and querying all of them."
    print_header(title, "Index", "Seconds", "Recall")
    start_time = time.perf_counter()
    pairs = find_nearest_neighbours(features, NEIGHBOUR_COUNT, True, "approximate", None)
    seconds = time.perf_counter() - start_time
    print_row("Ours", seconds, compute_recall(pairs[:, 1].reshape(NODE_COUNT, NEIGHBOUR_COUNT)))

    for description, parameter in FAISS_INDICES.items():
        start_time = time.perf_counter()
        index = faiss.index_factory(vectors.shape[1], description, faiss.METRIC_INNER_PRODUCT)
        index.train(vectors[: 40 * getattr(faiss.try_extract_index_ivf(index), "nlist", 1)])
        index.add(vectors)
        build_seconds = time.perf_counter() - start_time
        set_parameter = faiss.ParameterSpace().set_index_parameter
        if description.endswith("RFlat"):
            set_parameter(index, "k_factor_rf", REFINEMENT_FACTOR)
        for value in range(1, 100):  # this tuning is not timed, which favours faiss
            set_parameter(index, parameter, value)
            _, neighbours = index.search(vectors[:SAMPLE_SIZE], NEIGHBOUR_COUNT + 1)
            if compute_recall(neighbours) >= MIN_RECALL:
                break
        start_time = time.perf_counter()
        _, neighbours = index.search(vectors, NEIGHBOUR_COUNT + 1)
        seconds = build_seconds + time.perf_counter() - start_time
        print_row(f"faiss {description}", seconds, compute_recall(neighbours))
