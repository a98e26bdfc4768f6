"""Node and edge times, and graphs in which no node reads a later one."""

from datetime import UTC, datetime, timedelta

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray


def drop_later_neighbours(graph: sp.csr_array, times: NDArray) -> sp.csr_array:
    """Return `graph` without the entries (i, j) for which `times[j] > times[i]`."""
    graph = graph.copy()
    graph.data[times[graph.indices] > times.repeat(np.diff(graph.indptr))] = 0
    graph.eliminate_zeros()
    return graph


def format_time(time: float, is_date: bool) -> str:
    """Return `time` as a number or, if `is_date`, as an ISO 8601 date with any time of day."""
    if not is_date:
        return f"{time:.15g}"
    moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=time)
    return moment.isoformat(" ", "seconds").removesuffix("+00:00").removesuffix(" 00:00:00")
