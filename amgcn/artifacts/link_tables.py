"""The tables of scored pairs: links.csv, pairs.csv and test_links.csv."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from amgcn.methods.links.candidates import Candidates
from amgcn.runtime.csv_writer import format_csv_fields
from amgcn.runtime.scratch import iterate_slices

ROW_BLOCK_SIZE = 2**18


class PairRows(NamedTuple):
    """A table with the columns source, target and score, and then `integers`.

    Attributes
    ----------
    ids : ndarray of shape (n_nodes,)
    pairs : ndarray of shape (n_pairs, 2)
        Indices into `ids`.
    scores : ndarray of shape (n_pairs,)
    integers : mapping of str to ndarray of shape (n_pairs,)
    """

    ids: NDArray
    pairs: NDArray
    scores: NDArray
    integers: Mapping[str, NDArray] = {}

    @classmethod
    def from_candidates(cls, ids: NDArray, candidates: Candidates) -> Self:
        """Return the table of links.csv."""
        return cls(ids, candidates.pairs, expit(candidates.logits), {"rank": candidates.ranks})

    def to_columns(self) -> dict[str, NDArray]:
        """Return the columns by name."""
        sources, targets = self.ids[self.pairs.T]
        return {"source": sources, "target": targets, "score": self.scores, **self.integers}

    def iterate_csv(self) -> Iterator[str]:
        """Yield the CSV text in parts. Scores keep all digits, since most are close to 0."""
        import pyarrow as pa
        import pyarrow.compute as pc

        yield ",".join(["source", "target", "score", *self.integers]) + "\n"
        ids = format_csv_fields(self.ids)
        for rows in iterate_slices(len(self.pairs), ROW_BLOCK_SIZE):
            numbers = [self.scores, *self.integers.values()]
            lines = pc.binary_join_element_wise(
                *(ids.take(np.ascontiguousarray(nodes)) for nodes in self.pairs[rows].T),
                *(pa.array(column[rows]).cast(pa.string()) for column in numbers),
                ",",
            )
            yield "\n".join([*lines.to_pylist(), ""])

    def save(self, path: Path) -> None:
        """Write the table to the CSV file `path`."""
        with path.open("w", encoding="utf-8", newline="") as file:
            file.writelines(self.iterate_csv())
