"""`TrainedModel`: a fitted model without its graph, as model.pt stores it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from amgcn.artifacts import migrations, model_file
from amgcn.artifacts.schema import Schema
from amgcn.artifacts.training_period import TrainingPeriod, list_temporal_ids
from amgcn.configuration.resolution import get_base_settings
from amgcn.data.dataset import Dataset, Split
from amgcn.data.preparation import Preparation
from amgcn.methods.registry import digest_user_code, get_method_class, is_custom_model
from amgcn.runtime.arrays import digest_arrays
from amgcn.runtime.errors import InputError, format_option
from amgcn.settings.keys import Settings, get_model_name
from amgcn.settings.source import LINK_TASK
from amgcn.tasks import TASKS, Task
from amgcn.training.experiment import Experiment, Run
from amgcn.training.prediction import merge_tasks


class FittedWeights(NamedTuple):
    """The result of one training run. Cross-validation produces one per fold.

    Attributes
    ----------
    seed : int
    task : Task
        The task, with the run's calibration and thresholds.
    weights : dict
        The method's state dict, on the CPU.
    test_rows : Tensor of shape (n_test_nodes,) or None
        In cross-validation, the fold's test nodes, which only these weights predict.
    """

    seed: int
    task: Task
    weights: dict[str, Any]
    test_rows: Tensor | None

    @classmethod
    def from_run(cls, run: Run, is_fold: bool = False) -> Self:
        """Extract the weights of `run`, and its test rows if `is_fold`."""
        weights = {
            name: value.cpu() if isinstance(value, Tensor) else value
            for name, value in run.method.state_dict().items()
        }
        test_rows = torch.from_numpy(run.split.test) if is_fold else None
        return cls(run.seed, run.prediction.task, weights, test_rows)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their keys in model.pt."""
        return {
            "seed": self.seed,
            "task": self.task.to_dict(),
            "weights": migrations.remove_node_values(self.weights),
            "test_rows": self.test_rows,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any], task_name: str) -> Self:
        """Create the weights from `stored`, a result of `to_dict` for the task `task_name`."""
        task = TASKS[task_name].from_dict(stored["task"])
        return cls(stored["seed"], task, stored["weights"], stored["test_rows"])


@dataclass
class TrainedModel:
    """Everything that is needed to predict the nodes of a graph.

    Parameters
    ----------
    settings : Settings
    preparation : Preparation
    fitted_weights : list of FittedWeights
        One item, or one per fold.
    classes : list of str
    graph_names : list of str
        The names of the training graphs, in channel order.
    graph_digest : str
        The digest of the training graphs.
    source : dict
        The [Data_Setting] keys of the training data.
    split_ids : dict of str to list of str
        The node ids of each part of the split.
    has_node_ids : bool
        False if `split_ids` holds row numbers.
    code_digest : str or None
        The digest of the model's code, if the user wrote or edited it.
    schema : Schema or None
        None for a model of format 1.
    class_values : list or None
        `classes` in the type that was passed to an estimator.
    type_schema : dict or None
        The node types and paths of the training data; see `Dataset`.
    period : TrainingPeriod or None
        Set if the nodes have times. `schema` then describes only the nodes up to its cutoff.
    """

    settings: Settings
    preparation: Preparation
    fitted_weights: list[FittedWeights]
    classes: list[str]
    graph_names: list[str]
    graph_digest: str
    source: dict[str, Any]
    split_ids: dict[str, list[str]]
    has_node_ids: bool
    code_digest: str | None
    schema: Schema | None
    class_values: list[Any] | None = None
    type_schema: dict[str, Any] | None = None
    period: TrainingPeriod | None = None

    @classmethod
    def from_experiment(
        cls,
        experiment: Experiment,
        fitted_weights: list[FittedWeights],
        split: Split,
        source: dict[str, Any],
    ) -> Self:
        """Create the model from the `fitted_weights` of `experiment`.

        `split` is the split to record, and `source` holds the [Data_Setting] keys of the data.
        """
        dataset = experiment.dataset
        inputs = experiment.get_training_inputs(split)
        split_ids = {part: dataset.ids[nodes].tolist() for part, nodes in split.get_parts().items()}
        trained_data = dataset
        if period := TrainingPeriod.from_split(dataset, split):
            past_rows = period.find_past_rows(dataset)
            trained_data = dataset.reorder_nodes(past_rows)
            split_ids = {
                "train": trained_data.ids[np.searchsorted(past_rows, split.train)].tolist(),
                "validation": trained_data.ids[
                    np.searchsorted(past_rows, split.validation)
                ].tolist(),
                "test": list_temporal_ids(dataset)[split.test].tolist(),
            }
        fitted_classes = {name for fitted in fitted_weights for name in fitted.task.classes}
        classes = [name for name in dataset.classes if name in fitted_classes]
        return cls(
            settings=experiment.settings.with_values({"seed": fitted_weights[0].seed}),
            preparation=inputs.preparation,
            fitted_weights=fitted_weights,
            classes=fitted_weights[0].task.classes if dataset.task == "clustering" else classes,
            graph_names=list(dataset.graphs),
            graph_digest=digest_arrays(*dataset.graphs.values()),
            source=source | dataset.roles,
            split_ids=split_ids,
            has_node_ids=dataset.nodes is not None,
            code_digest=digest_user_code(experiment.settings.model),
            schema=Schema.fit(trained_data, split, inputs.preparation, inputs.features),
            type_schema=dataset.type_schema,
            period=period,
        )

    @property
    def task(self) -> Task:
        """The task that decodes the mean estimates of all `fitted_weights`."""
        return merge_tasks([fitted.task for fitted in self.fitted_weights], self.classes)

    def has_training_graphs(self, dataset: Dataset) -> bool:
        """Return whether the graphs of `dataset` equal those of the training data."""
        return digest_arrays(*dataset.graphs.values()) == self.graph_digest

    def is_training_data(self, dataset: Dataset) -> bool:
        """Return whether `dataset` equals the training data. Format 1 compares only the graphs."""
        if self.schema is None:
            return self.has_training_graphs(dataset)
        if self.period:
            past_rows = self.period.find_past_rows(dataset)
            if not (len(past_rows) and self.has_training_graphs(dataset)):
                return False
            dataset = dataset.reorder_nodes(past_rows)
        return not self.schema.has_changed(dataset)

    def reads_labels(self) -> bool:
        """Return whether labels are among the inputs of the predictions."""
        method_class = get_method_class(self.settings.model, self.task.name)
        return any(method_class.reads_labels(fitted.weights) for fitted in self.fitted_weights)

    def depends_on_node_identity(self) -> bool:
        """Return whether predictions depend on which nodes are nodes of the training graph."""
        method_class = get_method_class(self.settings.model, self.task.name)
        has_node_state = method_class.reads_identity(self.settings, self.fitted_weights[0].weights)
        return bool(self.graph_names) and (
            has_node_state or self.preparation.uses_adjacency_features
        )

    def save(self, path: Path) -> None:
        """Write the model to the file `path`, in the current format."""
        model_file.write_model_file(
            path,
            {
                "settings": {"model": self.settings.name, **self.settings.values},
                "preparation": self.preparation.to_dict(),
                "members": [fitted.to_dict() for fitted in self.fitted_weights],
                "classes": self.classes,
                "graphs": self.graph_names,
                "graph_digest": self.graph_digest,
                "source": self.source,
                "split": self.split_ids,
                "named_nodes": self.has_node_ids,
                "edits": self.code_digest,
                "class_values": self.class_values,
                "schema": self.schema.to_dict() if self.schema else None,
                "task": self.task.name,
                "types": self.type_schema,
                "period": self.period.to_dict() if self.period else None,
            },
        )

    @classmethod
    def load(cls, path: Path, model: Any = None) -> Self:
        """Read a model of any released format.

        Parameters
        ----------
        path : Path
            A model.pt file.
        model : str or type, optional
            The custom class that was trained. It must be passed again, since a file's contents
            never select code to run.
        """
        return cls.from_stored(model_file.read_model_file(path), path, model)

    @classmethod
    def from_stored(cls, stored: dict[str, Any], path: Path, model: Any = None) -> Self:
        """Create the model from `stored`, the contents of the file `path`; see `load`."""
        if stored.get("task") == LINK_TASK:
            raise InputError(
                f"{path} holds a link-prediction model, which requires AMGCNLinkPredictor",
                parameter="path",
                value=path,
            )
        try:
            model = resolve_stored_model(stored["settings"]["model"], model, path)
            migrations.migrate_model(stored, model)
            return cls(
                settings=get_base_settings(model).with_stored_values(stored["settings"], str(path)),
                preparation=Preparation.from_dict(stored["preparation"]),
                fitted_weights=[
                    FittedWeights.from_dict(fitted, stored["task"]) for fitted in stored["members"]
                ],
                classes=stored["classes"],
                graph_names=stored["graphs"],
                graph_digest=stored["graph_digest"],
                source=stored["source"],
                split_ids=stored["split"],
                has_node_ids=stored["named_nodes"],
                code_digest=stored["edits"],
                schema=Schema.from_dict(stored["schema"]) if stored["schema"] else None,
                class_values=stored["class_values"],
                type_schema=stored.get("types"),
                period=TrainingPeriod.from_dict(stored["period"]) if stored.get("period") else None,
            )
        except (LookupError, TypeError, AttributeError) as error:
            raise InputError(model_file.INVALID_FILE_MESSAGE.format(path=path)) from error


def resolve_stored_model(stored_name: str, model: Any, path: Path) -> Any:
    """Return the user's `model` if it matches `stored_name`, or that built-in name if None."""
    if model is None:
        if is_custom_model(stored_name):
            raise InputError(
                f"{path} was trained with a custom class, and code is never imported from a "
                f"saved file's contents; pass {format_option('model', stored_name)}",
                parameter="model",
            )
        return stored_name
    name = get_model_name(model)
    if name.rpartition(":")[2] != stored_name.rpartition(":")[2]:  # the class's file may have moved
        raise InputError(
            f"{path} was trained with {stored_name}, not {name}", parameter="model", value=model
        )
    return model
