"""Prediction with a `TrainedModel`: validation of the data, node matching and inference."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from amgcn.artifacts import migrations
from amgcn.artifacts.graph_alignment import align_graphs
from amgcn.artifacts.matching import compute_canonical_order
from amgcn.artifacts.node_origins import NodeOrigins, get_parts, mark_known_nodes
from amgcn.artifacts.schema import check_numeric_columns, check_unseen_values
from amgcn.artifacts.trained_model import TrainedModel
from amgcn.data.dataset import Dataset, make_empty_labels
from amgcn.data.values import match_values
from amgcn.methods.base import Method
from amgcn.methods.problem import Problem
from amgcn.methods.registry import digest_user_code, get_method_class
from amgcn.runtime.arrays import Index
from amgcn.runtime.errors import InputError, format_option
from amgcn.settings.keys import Settings
from amgcn.training.devices import isolate_torch_state, select_device
from amgcn.training.experiment import PreparedData
from amgcn.training.prediction import Prediction, combine_predictions, predict
from amgcn.training.trainers import FullBatchTrainer, build_trainer

logger = logging.getLogger(__name__)


class InferenceResult(NamedTuple):
    """The result of `run_inference`.

    Attributes
    ----------
    prediction : Prediction
    parts : list of str
        Each node's part of the model's split: "train", "validation", "test" or "". A node
        outside the first two whose label was passed as known is "known".
    is_uncertain : bool ndarray of shape (n_nodes,)
        Whether a node without a part may nevertheless be a node of the training graph.
    inputs : PreparedData
        The data in the node order in which it was predicted, which the input's order cannot affect.
    problem : Problem
        The method's view of `inputs`.
    order : ndarray of shape (n_nodes,)
        For each node of `inputs`, its index in the dataset.
    is_new : bool ndarray of shape (n_nodes,) or None
        Whether each node is outside the training data, if that is known.
    """

    prediction: Prediction
    parts: list[str]
    is_uncertain: NDArray
    inputs: PreparedData
    problem: Problem
    order: Index
    is_new: NDArray | None = None

    @property
    def new_node_count(self) -> int | None:
        """The number of nodes outside the training data, if it is known."""
        return None if self.is_new is None or self.is_uncertain.any() else int(self.is_new.sum())


def run_inference(
    model: TrainedModel,
    dataset: Dataset,
    device: str = "auto",
    same_graph: bool | None = None,
    known_labels: NDArray | None = None,
) -> InferenceResult:
    """Validate `dataset`, match its nodes to the training graph, and predict them.

    Parameters
    ----------
    model : TrainedModel
    dataset : Dataset
    device : str
        A torch device, or "auto".
    same_graph : bool or None
        Whether equal ids denote the same nodes. None decides from the data.
    known_labels : ndarray of shape (n_nodes,) or (n_nodes, n_classes), optional
        Labels that were confirmed since training, like `Dataset.labels` for `model.classes`.
        They are inputs of a model that reads labels.
    """
    if model.period:
        model.period.get_times(dataset)
    elif dataset.times is not None:
        raise InputError(
            f"{format_option('time')} has no effect on a model that was trained without it",
            parameter="time",
        )
    if known_labels is not None and not model.reads_labels():
        logger.info(
            f"this {model.settings.name} model reads no labels, so the known labels only "
            "exclude their nodes from the score"
        )
    dataset, input_graph_names = align_graphs(
        dataset, model.graph_names, model.schema, model.source
    )
    if model.task.name == "clustering":  # Its explanations must not take labels for clusters.
        dataset = replace(dataset, labels=make_empty_labels(dataset.node_count, None))
    inputs = PreparedData(dataset, model.preparation)
    check_unseen_values(dataset, model.preparation, model.schema)
    check_numeric_columns(dataset, model.preparation, inputs.features)
    if model.schema is None:
        result = _run_inference_without_schema(model, inputs, device, same_graph)
        return result._replace(parts=mark_known_nodes(result.parts, known_labels))

    rows, parts, is_uncertain, is_new = _identify_nodes(model, inputs, same_graph)
    model.schema.check_graph_order(dataset, rows, input_graph_names)

    order = np.arange(dataset.node_count)
    if not model.period:  # With times, the kNN search has its own order.
        order = compute_canonical_order(dataset, inputs.features, rows)
    if (order != np.arange(dataset.node_count)).any():
        inputs = PreparedData(dataset.reorder_nodes(order), model.preparation)
    problem = replace(
        _bind_inputs(model, inputs, rows[order], device),
        known_labels=None if known_labels is None else known_labels[order],
        is_in_split=(np.array(parts, dtype=object) != "")[order],
    )
    task, estimates, embedding, attention = predict_problem(model, problem)
    inverse = np.argsort(order)
    attention = {name: weights[inverse] for name, weights in attention.items()}
    return InferenceResult(
        prediction=Prediction(task, estimates[inverse], embedding[inverse], attention),
        parts=mark_known_nodes(parts, known_labels),
        is_uncertain=is_uncertain,
        inputs=inputs,
        problem=problem,
        order=order,
        is_new=is_new,
    )


def _identify_nodes(
    model: TrainedModel, inputs: PreparedData, same_graph: bool | None
) -> NodeOrigins:
    """Match the nodes of `inputs` to the training data, as strictly as the model requires."""
    assert model.schema is not None
    dataset = inputs.dataset
    if model.period:
        match = model.period.match_nodes(model.schema, dataset, inputs.features, same_graph)
    else:
        match = model.schema.match_nodes(dataset, inputs.features, same_graph)
    if model.depends_on_node_identity():
        match.require_unambiguous(model.schema.feature_sketch.node_count)
    if model.preparation.uses_adjacency_features:
        match.require_mostly_known()
    origins = NodeOrigins.from_match(match, model.schema.ids, model.split_ids)
    if model.period:
        return origins.add_later_nodes(dataset, model.period, match.status, model.split_ids)
    return origins


def _run_inference_without_schema(
    model: TrainedModel, inputs: PreparedData, device: str, same_graph: bool | None
) -> InferenceResult:
    """Run a model of format 1, which has no sketches to confirm a match."""
    dataset = inputs.dataset
    may_match = same_graph is not False
    has_same_graphs = may_match and bool(model.graph_names) and model.has_training_graphs(dataset)
    rows = np.arange(dataset.node_count) if has_same_graphs else np.full(dataset.node_count, -1)
    row_hashes = model.fitted_weights[0].weights.get("known")
    if may_match and row_hashes is not None:
        rows = migrations.match_by_row_hashes(inputs.features, row_hashes)
    problem = _bind_inputs(model, inputs, rows, device)

    parts = [""] * dataset.node_count
    is_uncertain = np.full(dataset.node_count, same_graph is None)
    has_ids = model.has_node_ids and dataset.nodes is not None
    if may_match and (same_graph or has_ids or has_same_graphs):
        ids = [node for nodes in model.split_ids.values() for node in nodes]
        parts = get_parts(model.split_ids, ids, match_values(dataset.ids.tolist(), ids))
        is_uncertain[:] = False
    prediction = predict_problem(model, problem)
    order = np.arange(dataset.node_count)
    return InferenceResult(prediction, parts, is_uncertain, inputs, problem, order)


def _adapt_settings(model: TrainedModel, dataset: Dataset) -> Settings:
    """Return the settings, with kNN keys that are valid for `dataset`."""
    settings = model.settings
    if settings.stored_k and dataset.stored_knn is None:
        settings = settings.with_values({"knn": "released"})
        logger.info(
            "the model was trained with a stored kNN file, but this data has none, "
            "so the kNN graph is built with knn = released"
        )
    if "k" in settings.values:  # a batch may have k nodes or fewer
        settings = settings.with_values({"k": max(1, min(settings.k, dataset.node_count - 1))})
    return settings


def _bind_inputs(
    model: TrainedModel, inputs: PreparedData, training_rows: Index, device: str
) -> Problem:
    """Return the problem of predicting `inputs`, whose nodes are at `training_rows`."""
    # With times, a transductive model extends its outputs to the later nodes.
    is_transductive = get_method_class(model.settings.model).transductive and not model.period
    has_new_nodes = (training_rows < 0).any()
    if is_transductive and (has_new_nodes or not model.has_training_graphs(inputs.dataset)):
        raise InputError(
            f"{model.settings.name} is transductive: it can only score the graph it was trained on"
        )
    inputs.training_rows = training_rows
    settings = _adapt_settings(model, inputs.dataset)
    if digest_user_code(settings.model) != model.code_digest:
        logger.info("the model's code has changed since these weights were trained")
    task = model.fitted_weights[0].task
    return inputs.build_problem(task, settings, select_device(device, settings.no_cuda))


def predict_problem(model: TrainedModel, problem: Problem) -> Prediction:
    """Predict `problem` with each of `model.fitted_weights`, and combine the predictions.

    `problem` is an `InferenceResult`'s, or a subgraph of it, of which only the `scored_rows`
    are predicted.
    """
    rows = problem.scored_rows
    predictions = []
    for fitted in model.fitted_weights:
        fitted_problem = replace(problem, task=fitted.task)
        if problem.known_labels is not None:
            fitted_problem.known_labels = fitted.task.encode_labels(
                problem.known_labels, model.classes
            )
        with isolate_torch_state(problem.device, fitted.seed):
            if rows is None:
                trainer = build_trainer(fitted_problem, memory_fraction=0.5)
            else:
                method_class = get_method_class(model.settings.model, fitted.task.name)
                method = method_class(fitted_problem)
                trainer = FullBatchTrainer(method.to(problem.device))
            _restore_weights(model, trainer.method, fitted.weights)
            predictions.append(predict(trainer, rows))
    assert problem.training_rows is not None
    training_rows = problem.training_rows if rows is None else problem.training_rows[rows]
    fold_test_nodes = [
        np.flatnonzero(np.isin(training_rows, fitted.test_rows.numpy()))
        for fitted in model.fitted_weights
        if fitted.test_rows is not None
    ]
    return combine_predictions(predictions, model.classes, fold_test_nodes)


def _restore_weights(model: TrainedModel, method: Method, weights: dict[str, Any]) -> None:
    try:
        method.restore(weights)
    except (RuntimeError, KeyError) as error:
        has_code_changed = digest_user_code(model.settings.model) != model.code_digest
        cause = "its code has changed" if has_code_changed else "the file is damaged"
        raise InputError(
            f"the saved weights do not match the parameters of {model.settings.name}: {cause}"
        ) from error
