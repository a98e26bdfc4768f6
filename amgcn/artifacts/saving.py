"""Writing the output directory of a run, atomically and without overwriting another."""

import errno
import json
import logging
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amgcn.artifacts.node_results import NodeResults
from amgcn.artifacts.trained_model import TrainedModel
from amgcn.runtime.files import write_atomically
from amgcn.runtime.scratch import iterate_row_blocks

logger = logging.getLogger(__name__)


def save_run(
    output_directory: Path,
    results: NodeResults,
    document: Mapping[str, Any],
    model: TrainedModel | None = None,
) -> Path:
    """Write run.json, predictions.csv, embeddings.npy, nodes.json and model.pt.

    Parameters
    ----------
    output_directory : Path
    results : NodeResults
    document : mapping
        The contents of run.json.
    model : TrainedModel, optional
        Without it, no model.pt is written.

    Returns
    -------
    Path
        The result of `save_directory`.
    """
    return save_directory(output_directory, document, partial(_write_node_files, results, model))


def save_directory(
    output_directory: Path, document: Mapping[str, Any], write_files: Callable[[Path], object]
) -> Path:
    """Write `document` as run.json, and call `write_files` with the directory for the other files.

    Returns
    -------
    Path
        `output_directory` or, if another process has filled it in the meantime, the first free
        sibling `NAME-2`, `NAME-3`, ..., so that a finished run is never lost.
    """
    for attempt in count(1):
        target = output_directory
        if attempt > 1:
            target = target.resolve().with_name(f"{target.resolve().name}-{attempt}")
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            continue
        try:
            with write_atomically(target) as temporary_directory:
                temporary_directory.mkdir()
                text = json.dumps(document, indent=1)
                (temporary_directory / "run.json").write_text(text, encoding="utf-8")
                write_files(temporary_directory)
            break
        except OSError as error:
            is_collision = error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR)
            if not (is_collision and target.exists()):
                raise
    return target


def _write_node_files(results: NodeResults, model: TrainedModel | None, directory: Path) -> None:
    if model:
        model.save(directory / "model.pt")
    with (directory / "predictions.csv").open("w", encoding="utf-8", newline="") as file:
        results.write_csv(file)
    _write_npy(directory / "embeddings.npy", results.prediction.embedding)
    (directory / "nodes.json").write_text(json.dumps(results.ids.tolist()), encoding="utf-8")


def _write_npy(path: Path, array: NDArray) -> None:
    # `np.save` writes a column slice of a larger array element by element, which takes 3 times
    # as long: 0.22 s against 0.08 s for 200,000 × 32 floats.
    header = np.lib.format.header_data_from_array_1_0(array) | {"fortran_order": False}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(array[rows].tobytes() for rows in iterate_row_blocks(array))


def add_report(
    output_directory: Path, results: NodeResults | None, document: Mapping[str, Any]
) -> None:
    """Draw report.png in `output_directory`. A failure is only logged, since the run is saved.

    Link prediction has no `results`.
    """
    try:
        from amgcn.artifacts import link_report, report  # matplotlib is slow to import

        if results is None:
            link_report.draw_link_report(output_directory / "report.png", document)
        else:
            report.draw_report(output_directory / "report.png", results, document)
    except Exception as error:
        logger.info(f"report.png could not be drawn ({type(error).__name__}: {error})")
