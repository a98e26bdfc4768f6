"""The lines that describe a clustering: its smoothing, its clusters and their stability."""

from collections.abc import Iterator, Sequence

import numpy as np

from amgcn.runtime.terminal import escape_controls
from amgcn.training.document import RunRecord

MAX_CLUSTER_ROWS = 30
PRINTED_MARKER_COUNT = 5
MAX_NAME_LENGTH = 24


def iterate_cluster_lines(runs: Sequence[RunRecord]) -> Iterator[str]:
    """Yield the description of the clusters of the first of `runs`, which is the saved one."""
    run = runs[0]
    if smoothing := run.get("smoothing"):
        weights = ", ".join(f"{name} {weight:.2f}" for name, weight in smoothing["weights"].items())
        yield f"Selected without labels: {smoothing['hops']} hop(s), with the weights {weights}."
    yield "cluster      nodes  stability  marker columns"
    for cluster in run["clusters"][:MAX_CLUSTER_ROWS]:
        markers = ", ".join(
            escape_controls(" ".join(marker["column"].split()))[:MAX_NAME_LENGTH]
            for marker in cluster["markers"][:PRINTED_MARKER_COUNT]
        )
        row = f"{cluster['cluster']:<7}{cluster['size']:11,}{cluster['stability']:11.2f}  {markers}"
        yield row.rstrip()
    if len(run["clusters"]) > MAX_CLUSTER_ROWS:
        yield f"run.json lists the other {len(run['clusters']) - MAX_CLUSTER_ROWS} clusters."
    line = (
        f"Stability (adjusted Rand index): {run['stability']:.2f} across the seeds within the run"
    )
    if len(runs) > 1:
        agreement = np.mean([other["agreement_with_first_run"] for other in runs[1:]])
        yield f"{line}, and {agreement:.2f} between the first run and the {len(runs) - 1} other(s)."
    else:
        yield f"{line}; --runs 5 also compares entire runs."
