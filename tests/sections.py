"""Generated tissue sections, and writers of their file formats."""

import gzip
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.io import mmwrite


class Tissue(NamedTuple):
    counts: np.ndarray
    genes: list[str]
    ids: list[str]
    coordinates: np.ndarray
    domains: np.ndarray


def make_tissue(seed=0, side=15, gene_count=24):
    """Return a square grid of cells in three bands. Only the counts depend on `seed`."""
    coordinates = np.column_stack(np.divmod(np.arange(side**2), side)).astype(float)
    bands = (3 * coordinates[:, 0] // side).astype(int)
    means = np.random.default_rng(100).gamma(1, 2, (3, gene_count))
    generator = np.random.default_rng(seed)
    counts = generator.poisson(means[bands] * generator.uniform(0.5, 2, (side**2, 1)))
    genes = [f"gene{index}" for index in range(gene_count)]
    ids = [f"cell{index}" for index in range(side**2)]
    return Tissue(counts, genes, ids, coordinates, np.array(["L1", "L2", "WM"])[bands])


def to_frame(tissue):
    x, y = tissue.coordinates.T
    annotations = pd.DataFrame({"id": tissue.ids, "x": x, "y": y, "domain": tissue.domains})
    return annotations.join(pd.DataFrame(tissue.counts, columns=tissue.genes))


def to_anndata(tissue):
    import anndata

    return anndata.AnnData(
        sp.csr_matrix(tissue.counts.astype(np.float32)),
        pd.DataFrame({"domain": pd.Categorical(tissue.domains)}, index=tissue.ids),
        pd.DataFrame(index=tissue.genes),
        obsm={"spatial": tissue.coordinates},
    )


def write_matrix_directory(tissue, directory, prefix=""):
    """Write the three gzipped files of Cell Ranger, with one antibody feature after the genes."""
    directory = Path(directory)
    directory.mkdir(parents=True)
    counts = np.column_stack([tissue.counts, np.full(len(tissue.ids), 1000)])
    features = [f"ENSG{index}\t{gene}\tGene Expression" for index, gene in enumerate(tissue.genes)]
    with gzip.open(directory / f"{prefix}matrix.mtx.gz", "wb") as file:
        mmwrite(file, sp.coo_array(counts.T))
    for name, lines in (
        ("barcodes", tissue.ids),
        ("features", [*features, "CD3\tCD3\tAntibody Capture"]),
    ):
        text = "\n".join(lines) + "\n"
        (directory / f"{prefix}{name}.tsv.gz").write_bytes(gzip.compress(text.encode()))


def write_visium(tissue, directory, has_header=True):
    """Write Space Ranger's output. The positions are reversed, and include a spot off tissue."""
    directory = Path(directory)
    write_matrix_directory(tissue, directory / "filtered_feature_bc_matrix")
    x, y = tissue.coordinates.T.astype(int)
    positions = pd.DataFrame(
        {
            "barcode": [*tissue.ids, "outside"],
            "in_tissue": 1,
            "array_row": 0,
            "array_col": 0,
            "pxl_row_in_fullres": [*y, 99],
            "pxl_col_in_fullres": [*x, 99],
        }
    )
    name = "tissue_positions.csv" if has_header else "tissue_positions_list.csv"
    (directory / "spatial").mkdir()
    positions[::-1].to_csv(directory / "spatial" / name, header=has_header, index=False)
