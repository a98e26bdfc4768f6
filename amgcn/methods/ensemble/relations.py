"""Sums over the nodes that share an end of a path, in time that is linear in the entries."""

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.utils import normalize


class RelationLabels:
    """Summarises the labels of the nodes that share an end with each node, such as its payer.

    Parameters
    ----------
    incidence : csr_array of shape (n_nodes, n_ends)
        One of `Dataset.relations`.
    times : ndarray of shape (n_nodes,) or None
        If given, a node reads only the labels of earlier nodes.
    """

    def __init__(self, incidence: sp.csr_array, times: NDArray | None) -> None:
        self.incidence = incidence.sign().astype(np.float32)
        self.mean_operator = normalize(incidence.astype(np.float32))
        self.has_times = times is not None
        if times is None:
            return
        # Each entry then has its own summary, of the entries that precede it at its end.
        entries = self.mean_operator.tocoo()
        first_keys = entries.col.astype(np.int64) * len(times)
        keys = first_keys + np.unique(times, return_inverse=True)[1][entries.row]
        order = np.argsort(keys, kind="stable")
        self.sorted_nodes = entries.row[order]
        self.starts = np.searchsorted(keys[order], first_keys[order])
        self.stops = np.searchsorted(keys[order], keys[order])
        coordinates = self.sorted_nodes, np.arange(len(order), dtype=self.sorted_nodes.dtype)
        shape = len(times), len(order)
        self.mean_operator = sp.csr_array((entries.data[order], coordinates), shape)

    def summarise_labels(self, label_matrix: NDArray, prior: NDArray) -> NDArray:
        """Average, over each node's ends, their mean label and the logarithm of their label count.

        Parameters
        ----------
        label_matrix : ndarray of shape (n_nodes, n_scores + 1)
            A labelled node's target followed by 1, and zeros for any other node.
        prior : ndarray of shape (n_scores,)
            The mean target. It counts as one label of each end, and is subtracted from the means.

        Returns
        -------
        ndarray of shape (n_nodes, n_scores + 1)
        """
        if self.has_times:
            totals = np.cumulative_sum(
                label_matrix[self.sorted_nodes], axis=0, dtype=np.float64, include_initial=True
            )
            sums = (totals[self.stops] - totals[self.starts]).astype(np.float32)
        else:
            sums = self.incidence.T @ label_matrix
        counts = sums[:, -1:]
        deviations = (sums[:, :-1] - counts * prior) / (counts + 1)
        return self.mean_operator @ np.hstack([deviations, np.log1p(counts)])
