"""`Explainer`: the entry point that the command line and the estimators share."""

import logging
from functools import cached_property
from typing import NamedTuple

import numpy as np

from amgcn.artifacts.trained_model import TrainedModel
from amgcn.data.dataset import Dataset
from amgcn.data.values import match_values
from amgcn.explanations.effects import Effect, NodeExplainer
from amgcn.explanations.importance import Importance, compute_importances
from amgcn.explanations.predictor import SubgraphPredictor
from amgcn.runtime.arrays import Index
from amgcn.runtime.errors import InputError, format_examples

logger = logging.getLogger(__name__)

DEFAULT_TOP = 10
MIN_NODE_COUNT = 20


class NodeExplanation(NamedTuple):
    """One node's prediction, and what moved it.

    Attributes
    ----------
    node : str
        The node's id.
    prediction : str
    output : float
        The explained output: a probability, or the predicted number.
    summary : str
        `prediction` and `output`, for display.
    effects : list of Effect
        From the most supportive to the most opposed.
    edges : list of (str, str)
        The edges among the node, the nodes of `effects`, and those that connect them.
    """

    node: str
    prediction: str
    output: float
    summary: str
    effects: list[Effect]
    edges: list[tuple[str, str]]


def find_nodes(dataset: Dataset, ids: list[str]) -> Index:
    """Return the index in `dataset` of each of `ids`, or raise InputError if one is unknown."""
    if dataset.nodes is None:  # the ids are row numbers, which need no search
        numbers = [int(text) if text.isdecimal() else -1 for text in ids]
        rows = np.array([row if row < dataset.node_count else -1 for row in numbers], np.int64)
        valid_ids = f"the row numbers 0 to {dataset.node_count - 1}"
    else:
        rows = match_values(ids, dataset.nodes.tolist())
        valid_ids = format_examples(dataset.nodes, 3)
    if unknown := [text for text, row in zip(ids, rows, strict=True) if row < 0]:
        raise InputError(
            f"unknown node id {format_examples(unknown)}; the data's ids are {valid_ids}",
            parameter="nodes",
            value=unknown,
        )
    return rows


class Explainer:
    """Explain what `model` predicts for `dataset`, overall and for single nodes.

    `device` and `same_graph` are as in `run_inference`.
    """

    def __init__(
        self, model: TrainedModel, dataset: Dataset, device: str, same_graph: bool | None = None
    ) -> None:
        if dataset.node_count < MIN_NODE_COUNT:
            logger.info(
                f"columns are compared with their values in only {dataset.node_count} row(s), so "
                "their effects are unreliable; pass the nodes together with typical ones"
            )
        self.dataset = dataset
        self.predictor = SubgraphPredictor(model, dataset, device, same_graph)

    @cached_property
    def importances(self) -> list[Importance]:
        """The importance of each column, in the data's order, and then of each graph."""
        return compute_importances(self.predictor)

    def explain_node(self, row: int, top: int = DEFAULT_TOP) -> NodeExplanation:
        """Return the `top` effects of each kind on the node at index `row` of the dataset."""
        predictor = self.predictor
        node = int(predictor.input_rows[row])
        explainer = NodeExplainer(predictor, node)
        effects = explainer.compute_effects(top)
        task = predictor.task
        estimates = predictor.estimates[[node]]
        prediction = str(task.format_labels(task.decode_estimates(estimates))[0])
        output = float(estimates[0] @ explainer.output_weights)
        summary = f"{prediction} (probability {output:.3f})"
        if task.name == "regression":
            summary = f"{output:.4g}"
        elif not prediction:
            output += 1  # the mean probability that a label is absent
            summary = f"no label (probability {output:.3f})"
        return NodeExplanation(
            node=str(predictor.node_ids[node]),
            prediction=prediction,
            output=output,
            summary=summary,
            effects=effects,
            edges=explainer.list_edges(effects),
        )
