"""The results of a run as annotations of an AnnData object, and results.h5ad."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from amgcn.artifacts.node_results import NodeResults
from amgcn.data.loading import read_section
from amgcn.data.readers.section import import_hdf5_module, read_anndata
from amgcn.runtime.diagnostics import collect_messages
from amgcn.runtime.errors import MissingExtraError
from amgcn.runtime.files import write_atomically

logger = logging.getLogger(__name__)

RESULT_KEY = "amgcn"
RESULT_FILE_NAME = "results.h5ad"


def annotate_anndata(adata: Any, results: NodeResults, key: str = RESULT_KEY) -> None:
    """Store `results` in `adata`, where scanpy's plots look for them.

    Parameters
    ----------
    adata : AnnData
        Its cells must be the nodes of `results`, in the same order. It is modified in place.
    results : NodeResults
    key : str
        The column of `obs` for the prediction, and the prefix of the other keys.
    """
    import pandas as pd

    task, estimates, embedding, attention = results.prediction
    predicted = task.decode_estimates(estimates)
    if not task.classes:
        adata.obs[key] = predicted
    else:
        categories = task.classes if predicted.ndim == 1 else None
        adata.obs[key] = pd.Categorical(task.format_labels(predicted), categories)
        adata.obs[f"{key}_confidence"] = task.get_confidence(estimates)
        adata.obsm[f"{key}_probabilities"] = np.asarray(estimates)
    if (results.parts != "").any():
        adata.obs[f"{key}_split"] = pd.Categorical([part or None for part in results.parts])
    for channel, weights in attention.items():
        # A slash would nest HDF5 groups.
        adata.obs[f"{key}_attention_{channel.replace('/', '_')}"] = weights
    adata.obsm[f"X_{key}"] = np.asarray(embedding)
    adata.uns[key] = {"task": task.name, "classes": np.array(task.classes, dtype=object)}
    adata.uns.pop(f"{key}_colors", None)  # scanpy's palette for the classes of an earlier run


def add_h5ad(output_directory: Path, results: NodeResults) -> None:
    """Write results.h5ad for spatial data. A failure is only logged, since the run is saved."""
    if results.coordinates is None and results.section_path is None:
        return
    try:
        with warnings.catch_warnings(action="ignore"):  # anndata warns about repeated names
            adata = _build_anndata(results)
            with write_atomically(output_directory / RESULT_FILE_NAME) as temporary_path:
                adata.write_h5ad(temporary_path)
    except MissingExtraError as error:
        logger.info(f"{RESULT_FILE_NAME} is not written, because {error}")
    except Exception as error:
        logger.info(f"{RESULT_FILE_NAME} could not be written ({type(error).__name__}: {error})")


def _build_anndata(results: NodeResults) -> Any:
    """Return the section of `results` with them added. Without a section file, it has no X."""
    import pandas as pd

    anndata = import_hdf5_module("anndata")
    path = Path(results.section_path) if results.section_path else None
    if path is None:
        adata = anndata.AnnData(obs=pd.DataFrame(index=results.ids.tolist()))
        if results.sections is not None:
            adata.obs["section"] = pd.Categorical(results.sections)
    elif path.suffix.lower() == ".h5ad":
        adata = read_anndata(path)
    else:
        with collect_messages(propagate=False):
            section = read_section(path)
        adata = anndata.AnnData(section.matrix, section.obs, pd.DataFrame(index=section.genes))
    if results.coordinates is not None and "spatial" not in adata.obsm:
        adata.obsm["spatial"] = results.coordinates
    annotate_anndata(adata, results)
    return adata
