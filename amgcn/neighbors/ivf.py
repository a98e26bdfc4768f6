"""Approximate nearest neighbours of dense rows: a self-join over an inverted file (IVF) index.

Two levels of k-means partition the nodes into regions and then into cells. Each node probes the
cells with the nearest centroids. All nodes that probe one cell are scored against it in one matrix
product, so the time is proportional to the number of nodes.

faiss is slower at the same recall; see docs/performance.md. This index also keeps large vector
arrays in a memory-mapped float16 file, so the input may exceed RAM, and divides its work among the
ranks of torchrun.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from math import ceil

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from amgcn.kernels.products import HAS_AVX512, apply_affine
from amgcn.kernels.sparse import SparseMatrix
from amgcn.neighbors.top_k import RunningTopK, select_top_k
from amgcn.runtime.arrays import Index, Matrix, build_csr, to_dense
from amgcn.runtime.blockwise import build_array_in_blocks, map_blocks
from amgcn.runtime.deadline import check_deadline
from amgcn.runtime.distributed import get_world_size
from amgcn.runtime.scratch import allocate_array, iterate_row_blocks, iterate_slices, release_pages
from amgcn.runtime.threads import compute_in_threads, get_worker_count

CELL_SIZE = 256  # target number of nodes in a cell
# A node selects its probes among the cells nearest to its own cell.
CANDIDATE_CELLS_PER_PROBE = 64
CANDIDATE_CELL_RANGE = 256, 1024
MAX_PROBE_COUNT = 96
# If even MAX_PROBE_COUNT misses the target recall by over 0.1, a node keeps only as many probes as
# add MIN_RECALL_GAIN each, within this range, and the search is completed by reverse neighbours.
FALLBACK_PROBE_RANGE = 8, 16
MIN_RECALL_GAIN = 0.01
MAX_REGION_SIZE = 2**18
MIN_QUERIES_PER_WORKER = 2**18  # in one block
MAX_QUERY_BLOCK_SIZE = 2**22
ROW_BLOCK_SIZE = 2**15  # rows read from the input at a time
PRODUCT_ROW_COUNT = 1024  # rows in one product, so that its result stays in the CPU cache


class IvfIndex:
    """IVF index for the approximate kNN graph of a matrix with few columns.

    A *position* is a row index of `vectors`, and `nodes` maps it to a row index of `matrix`.

    Parameters
    ----------
    matrix : ndarray or csr_array of shape (n_nodes, n_features)
        Read in dense blocks, so it may be memory-mapped.
    k : int
        Number of neighbours of each node.
    cosine : bool
        Whether to use cosine similarity or Euclidean distance.

    Attributes
    ----------
    nodes : ndarray of shape (n_indexed,)
        Node indices, sorted by cell. With `cosine`, zero rows are omitted.
    vectors : Tensor of shape (n_indexed, n_features), dtype float16
        The standardised rows of `nodes`.
    biases : Tensor of shape (n_indexed,)
        −‖v‖²/2 for each row v of `vectors`.
    cells : list of slice
        The positions of each cell.
    centroids : Tensor of shape (n_cells, n_features)
    cell_indices : ndarray of shape (n_indexed,)
        The cell of each position.
    """

    def __init__(self, matrix: Matrix, k: int, cosine: bool) -> None:
        self.matrix = matrix
        self.node_count = matrix.shape[0]
        self.k = k
        self.cosine = cosine
        rng = np.random.RandomState(0)
        sample = self._load_raw_rows(np.sort(rng.permutation(self.node_count)[:ROW_BLOCK_SIZE]))
        self.mean = sample.mean(dim=0)
        self.scale = float((sample - self.mean).std()) or 1.0
        self.nodes, regions = self._partition_into_regions((sample - self.mean) / self.scale)
        self.cells = self._partition_into_cells(regions)
        self.vectors = torch.from_numpy(
            build_array_in_blocks(
                "kNN: rows",
                (len(self.nodes), matrix.shape[1]),
                ROW_BLOCK_SIZE,
                partial(compute_in_threads, self._load_vectors),
                np.float16,
            )
        )
        self.centroids = torch.empty(len(self.cells), matrix.shape[1], dtype=torch.float32)
        self.biases = torch.empty(len(self.nodes), dtype=torch.float32)
        for index, cell in enumerate(self.cells):
            vectors = self.vectors[cell].float()
            self.centroids[index] = vectors.mean(dim=0)
            self.biases[cell] = _compute_biases(vectors)
        cell_sizes = [cell.stop - cell.start for cell in self.cells]
        self.cell_indices = np.repeat(np.arange(len(self.cells), dtype=np.int32), cell_sizes)
        release_pages()

    def find_neighbours(self, sample: Index, min_recall: float) -> tuple[NDArray, float]:
        """Search for the neighbours of every node, with the fewest probes that reach `min_recall`.

        Parameters
        ----------
        sample : ndarray of shape (n_sampled,)
            Ascending positions of the queries on which recall is measured.
        min_recall : float
            Target recall.

        Returns
        -------
        neighbours : ndarray of shape (n_nodes, k)
            Node indices, with −1 where a node has fewer than `k` neighbours.
        recall : float
            Recall on `sample`.
        """
        true_neighbours = build_array_in_blocks(
            "kNN",
            (len(sample), self.k),
            ceil(len(sample) / get_world_size()),
            lambda block: self._search_cells(sample[block], probes=None).candidates,
            np.int64,
        )
        gains = self._measure_recall_gains(sample, true_neighbours)
        is_reachable = gains.sum() >= min_recall - 0.1
        if is_reachable:
            probe_count = int(np.searchsorted(gains.cumsum(), min_recall)) + 1
        else:
            probe_count = int(np.clip(np.sum(gains >= MIN_RECALL_GAIN), *FALLBACK_PROBE_RANGE))

        def search_block(block: slice) -> NDArray:
            """Return the (n_queries, 2, k) positions and, with the same bits, the distances."""
            queries = np.arange(block.start, block.stop)
            best = self._search_cells(queries, self._select_probes(queries, probe_count))
            distances = -self.biases[block, None].numpy() - best.scores
            return np.stack([best.candidates, distances.view(np.int32)], axis=1)

        # With more cells, a block needs more queries for each cell's product to stay large.
        max_block_size = max(
            MIN_QUERIES_PER_WORKER * get_worker_count(),
            min(len(self.nodes) // 4, MAX_QUERY_BLOCK_SIZE),
        )
        block_count = get_world_size() * ceil(len(self.nodes) / (max_block_size * get_world_size()))
        blocks = iterate_slices(len(self.nodes), ceil(len(self.nodes) / block_count))
        results = allocate_array((len(self.nodes), 2, self.k), np.int32)
        for block, rows in map_blocks(
            "kNN: search", blocks, partial(compute_in_threads, search_block)
        ):
            results[block] = rows
        positions = results[:, 0]
        if not is_reachable:
            positions = _merge_reverse_neighbours(positions, results[:, 1].view(np.float32))
        neighbours = np.full((self.node_count, self.k), -1, np.int32)
        for block in iterate_row_blocks(positions):
            block_positions = positions[block]
            block_neighbours = self.nodes[block_positions]
            block_neighbours[block_positions < 0] = -1
            block_nodes = self.nodes[block]
            neighbours[block_nodes] = block_neighbours
        correct_count = self._count_correct(sample, positions[sample], true_neighbours)
        return neighbours, correct_count / true_neighbours.size

    def _load_raw_rows(self, index: slice | Index) -> Tensor:
        rows = torch.tensor(to_dense(self.matrix[index]), dtype=torch.float32)
        return F.normalize(rows) if self.cosine else rows

    def _load_rows(self, index: slice | Index) -> Tensor:
        """Return `matrix[index]` as float32, standardised and clamped to the range of float16."""
        return self._load_raw_rows(index).sub_(self.mean).div_(self.scale).clamp_(-6e4, 6e4)

    def _load_vectors(self, positions: slice) -> NDArray:
        return self._load_rows(self.nodes[positions]).half().numpy()

    def _partition_into_regions(self, sample: Tensor) -> tuple[Index, list[slice]]:
        """Return the indexed nodes sorted by region, and the positions of each region."""
        centroids = _fit_kmeans(sample, round((self.node_count / CELL_SIZE) ** 0.5))
        region_count = len(centroids)

        def assign_regions(block: slice) -> NDArray:
            # With cosine, a zero row has no neighbours. Its label sorts after every region's.
            is_indexed = find_indexed_rows(self.matrix[block], self.cosine)
            return np.where(
                is_indexed, _assign_clusters(self._load_rows(block), centroids), region_count
            )

        blocks = iterate_slices(self.node_count, ROW_BLOCK_SIZE)
        results = map_blocks("kNN: regions", blocks, partial(compute_in_threads, assign_regions))
        labels = np.concatenate([block_labels for _, block_labels in results])
        sizes = np.bincount(labels)[:region_count]
        nodes = np.argsort(labels, kind="stable")[: sizes.sum()]
        return nodes, _slice_clusters(sizes, start=0, max_size=MAX_REGION_SIZE)

    def _partition_into_cells(self, regions: list[slice]) -> list[slice]:
        """Sort `nodes` by cell within each region, and return the positions of each cell."""

        def assign_cells(region: slice) -> NDArray:
            rows = self._load_rows(self.nodes[region])
            return _assign_clusters(rows, _fit_kmeans(rows[::4], len(rows) // CELL_SIZE))

        cells = []
        for region, labels in map_blocks("kNN: cells", regions, assign_cells):
            self.nodes[region] = self.nodes[region][np.argsort(labels, kind="stable")]
            cells += _slice_clusters(np.bincount(labels), region.start, max_size=4 * CELL_SIZE)
        return cells

    def _measure_recall_gains(self, sample: Index, true_neighbours: Index) -> NDArray:
        """Return the recall that the first, second, ... probe adds."""
        probes = self._select_probes(sample, MAX_PROBE_COUNT)
        is_hit = probes[:, None] == self.cell_indices[true_neighbours][:, :, None]
        return is_hit.mean(axis=(0, 1))

    def _select_probes(self, queries: Index, probe_count: int) -> NDArray:
        """Return the nearest cells of each of the ascending positions `queries`, its own first."""
        score_centroids = _make_scorer(self.centroids)
        max_candidate_count = np.clip(
            CANDIDATE_CELLS_PER_PROBE * probe_count, *CANDIDATE_CELL_RANGE
        )
        candidate_count = min(int(max_candidate_count), len(self.cells))
        groups = np.split(queries, np.flatnonzero(np.diff(self.cell_indices[queries])) + 1)
        probes = []
        for batch in iterate_slices(len(groups), 256):
            first_nodes = [group[0] for group in groups[batch]]
            cells = self.cell_indices[first_nodes]
            cell_scores = score_centroids(self.centroids[cells]).numpy()
            cell_scores[np.arange(len(cells)), cells] = np.inf
            nearest = np.argpartition(cell_scores, -candidate_count, axis=1)[:, -candidate_count:]
            for group, cell, candidates in zip(groups[batch], cells, nearest, strict=True):
                scores = _make_scorer(self.centroids[candidates])(self.vectors[group]).numpy()
                scores[:, candidates == cell] = np.nextafter(
                    scores.max(axis=1, keepdims=True), np.inf
                )
                top = select_top_k(scores, min(probe_count, candidate_count))
                order = np.argsort(-np.take_along_axis(scores, top, axis=1), axis=1)
                probes.append(candidates.astype(np.int32)[np.take_along_axis(top, order, axis=1)])
        return np.concatenate(probes)

    def _search_cells(self, queries: Index, probes: NDArray | None) -> RunningTopK:
        """Return the positions and scores of each query's k nearest neighbours.

        `probes` holds the cells to scan for each query. With None, the search is exhaustive.
        """
        best = RunningTopK(len(queries), self.k)

        def scan_cell(cell: slice, cell_rows: NDArray, is_first: bool) -> None:
            """Offer the nodes of `cell` to `queries[cell_rows]`."""
            check_deadline()  # one block of queries can take many seconds
            scorer = _make_scorer(self.vectors[cell], self.biases[cell])
            for block in iterate_slices(len(cell_rows), PRODUCT_ROW_COUNT):
                rows = cell_rows[block]
                positions = queries[rows]
                scores = scorer(self.vectors.index_select(0, torch.from_numpy(positions))).numpy()
                if is_first or probes is None:  # no node is its own neighbour
                    in_cell = np.flatnonzero((positions >= cell.start) & (positions < cell.stop))
                    scores[in_cell, positions[in_cell] - cell.start] = -np.inf
                if is_first:
                    best.add_first_block(rows, scores, cell.start)
                else:
                    best.add_block(rows, scores, cell.start)

        if probes is None:
            for block in iterate_slices(len(self.nodes), 16 * CELL_SIZE):
                scan_cell(block, np.arange(len(queries)), is_first=block.start == 0)
            best.flush()
            return best
        # The nearest cells come first, so that later ones rarely exceed the k-th best score.
        for start, stop in (0, 1), (1, 4), (4, None):
            query_rows, indptr = _group_by_cell(probes[:, start:stop], len(self.cells))
            for cell in np.flatnonzero(np.diff(indptr)):
                scan_cell(self.cells[cell], query_rows[indptr[cell] : indptr[cell + 1]], start == 0)
            best.flush()
        return best

    def _count_correct(self, queries: Index, neighbours: Index, true_neighbours: Index) -> int:
        """Count the `neighbours` that are as near as the true k-th, so that ties are correct."""
        query_vectors = self.vectors[queries, None].float()
        distances, true_distances = (
            (query_vectors - self.vectors[positions].float()).square().sum(dim=2).numpy()
            for positions in (neighbours, true_neighbours)
        )
        radius = true_distances.max(axis=1, keepdims=True)
        return int(np.sum((distances <= 1.0001 * radius + 1e-3) & (neighbours >= 0)))


def find_indexed_rows(matrix: Matrix, cosine: bool) -> NDArray:
    """Return the mask of the rows that can have neighbours: with `cosine`, the non-zero ones."""
    if not cosine:
        return np.ones(matrix.shape[0], bool)
    return matrix.count_nonzero(axis=1) > 0 if sp.issparse(matrix) else matrix.any(axis=1)


def _merge_reverse_neighbours(neighbours: NDArray, distances: NDArray) -> NDArray:
    """Return each row's k nearest among its `neighbours` and the rows that have it as a neighbour.

    With a low recall, two nodes rarely probe each other's cells, so this nearly doubles the number
    of candidates. Both arguments and the result have the shape (n_rows, k), and −1 is padding.
    """
    row_count, k = neighbours.shape
    is_found = neighbours >= 0
    similarities = 1 / (1 + distances[is_found].clip(min=0))
    indptr = np.append(0, is_found.sum(axis=1).cumsum())
    graph = build_csr((similarities, neighbours[is_found], indptr), (row_count, row_count))
    graph.sort_indices()
    graph = graph.maximum(graph.T)

    def select_nearest(block: slice) -> NDArray:
        rows = graph[block]
        row_indices = np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr))
        order = np.argsort(row_indices - rows.data.astype(np.float64) / 2)
        ranks = np.arange(rows.nnz) - rows.indptr[row_indices]
        nearest = np.full((rows.shape[0], k), -1, np.int32)
        nearest[row_indices[ranks < k], ranks[ranks < k]] = rows.indices[order[ranks < k]]
        return nearest

    select_in_threads = partial(compute_in_threads, select_nearest)
    return build_array_in_blocks(
        "kNN", neighbours.shape, ROW_BLOCK_SIZE, select_in_threads, np.int32
    )


def _group_by_cell(probes: NDArray, cell_count: int) -> tuple[NDArray, NDArray]:
    """Return the row indices of `probes`, grouped by probed cell, and the offset of each group."""
    indptr = np.arange(len(probes) + 1) * probes.shape[1]
    components = np.ones(probes.size, bool), probes.ravel(), indptr
    incidence = build_csr(components, (len(probes), cell_count)).tocsc()
    return incidence.indices, incidence.indptr


def _compute_biases(targets: Tensor) -> Tensor:
    return targets.square().sum(dim=1) / -2


def _make_scorer(targets: Tensor, biases: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """Return a function from queries q to the scores q·t − ‖t‖²/2, highest for the nearest t."""
    if biases is None:
        biases = _compute_biases(targets)
    if not HAS_AVX512:
        weight = targets.float()
        return lambda queries: apply_affine(queries.float(), weight, biases)
    # oneDNN compiles a kernel for each new shape, which takes longer than such a product.
    weight = _pad_rows(targets, 32)
    bias = F.pad(biases, (0, len(weight) - len(targets)))
    return lambda queries: apply_affine(_pad_rows(queries, 64), weight, bias)[
        : len(queries), : len(targets)
    ]


def _pad_rows(rows: Tensor, multiple: int) -> Tensor:
    """Return `rows` as float32, with zero rows appended up to a multiple of `multiple`."""
    padding = -len(rows) % multiple
    return (F.pad(rows, (0, 0, 0, padding)) if padding else rows).float()


def _assign_clusters(rows: Tensor, centroids: Tensor) -> Index:
    scorer = _make_scorer(centroids)
    return np.concatenate(
        [scorer(batch).numpy().argmax(axis=1) for batch in rows.split(PRODUCT_ROW_COUNT)]
    )


def _fit_kmeans(rows: Tensor, cluster_count: int, iteration_count: int = 6) -> Tensor:
    """Return the centroids of Lloyd's algorithm, from evenly spaced rows, without empty ones."""
    rows = rows.contiguous()
    cluster_count = max(cluster_count, 1)
    centroids = rows[:: max(len(rows) // cluster_count, 1)][:cluster_count]
    for _ in range(iteration_count):
        labels = _assign_clusters(rows, centroids)
        members = np.ones(len(rows), np.float32), (labels, np.arange(len(rows)))
        membership = SparseMatrix(build_csr(members, (len(centroids), len(rows))))
        sizes = membership.indptr.diff()
        centroids = (membership @ rows / sizes[:, None])[sizes > 0]
    return centroids


def _slice_clusters(sizes: Index, start: int, max_size: int) -> list[slice]:
    """Return the positions of consecutive clusters of `sizes`, from `start`, without empty ones.

    k-means cannot separate identical rows, so a cluster above `max_size` is split by position.
    """
    slices = []
    for first, last in pairwise(start + np.append(0, sizes.cumsum())):
        bounds = np.linspace(first, last, ceil((last - first) / max_size) + 1).astype(int)
        slices += [slice(*pair) for pair in pairwise(bounds.tolist())]
    return slices
