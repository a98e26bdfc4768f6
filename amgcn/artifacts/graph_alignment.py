"""Matching the graphs of new data, and their edge weights, to those of a saved model."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from amgcn.artifacts.schema import Schema
from amgcn.data.dataset import Dataset
from amgcn.data.values import match_values
from amgcn.runtime.errors import InputError

logger = logging.getLogger(__name__)


def align_graphs(
    dataset: Dataset, graph_names: list[str], schema: Schema | None, source: dict[str, Any]
) -> tuple[Dataset, list[str]]:
    """Return `dataset` with the model's graph names and order, and the graphs' input names.

    `graph_names`, `schema` and `source` are those of the `TrainedModel`.
    """
    input_names = list(dataset.graphs)
    if len(input_names) != len(graph_names):
        raise InputError(
            f"the model was trained on {len(graph_names)} graph(s), got {len(input_names)}"
        )
    # Graphs are matched by name first, and the remaining ones by position.
    indices = match_values(graph_names, input_names)
    is_unmatched = indices < 0
    indices[is_unmatched] = np.setdiff1d(range(len(indices)), indices)[: is_unmatched.sum()]
    input_names = [input_names[index] for index in indices]
    if is_unmatched.any():
        logger.info(f"the graphs {', '.join(input_names)} are used as {', '.join(graph_names)}")

    edge_weights = schema.edge_weights if schema else {}
    if not schema and "weight" in source and not dataset.weights:
        edge_weights = dict.fromkeys(graph_names, source["weight"])
    graphs = {}
    for name, input_name in zip(graph_names, input_names, strict=True):
        if name in edge_weights and input_name not in dataset.weights:
            raise InputError(
                f"the model requires edge weights ({edge_weights[name]}), "
                f"but graph {input_name} has none"
            )
        graphs[name] = dataset.graphs[input_name]
        if schema and name not in edge_weights and input_name in dataset.weights:
            logger.info(
                f"the edge weights of graph {input_name} are ignored, "
                "since the model was trained without them"
            )
            graphs[name] = graphs[name].sign()
    return replace(dataset, graphs=graphs), input_names
