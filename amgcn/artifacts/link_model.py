"""`LinkModel`: a fitted link predictor without its graph, which scores new data and is saved."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from torch import Tensor

from amgcn.artifacts import model_file
from amgcn.artifacts.schema import check_numeric_columns
from amgcn.artifacts.scoring import require_fixed_keys
from amgcn.artifacts.trained_model import resolve_stored_model
from amgcn.configuration.resolution import get_base_settings, resolve_settings
from amgcn.data import catalog
from amgcn.data.links.dataset import LinkDataset
from amgcn.data.links.encoding import NodeEncoder
from amgcn.data.links.loading import read_link_dataset
from amgcn.methods.links.base import LinkMethod
from amgcn.methods.links.candidates import Candidates, find_candidates, predict_logits
from amgcn.methods.links.problem import LinkProblem, NodeInputs
from amgcn.methods.registry import digest_user_code
from amgcn.runtime.arrays import Index
from amgcn.runtime.errors import InputError, format_option
from amgcn.settings.keys import Settings
from amgcn.settings.source import DataSource, split_type_prefix
from amgcn.training.devices import isolate_torch_state, select_device
from amgcn.training.link_experiment import LinkExperiment, get_link_class

logger = logging.getLogger(__name__)

TABLE_LOCATIONS = {"nodes", "edges", "link_table"}


class LinkScorer(NamedTuple):
    """Trained `methods`, whose logits are averaged, and the data to which they are applied."""

    methods: list[LinkMethod]
    problem: LinkProblem
    dataset: LinkDataset

    def predict_logits(self, pairs: Index) -> NDArray:
        """Return the logit of each of `pairs`. A node's pair with itself is never a link."""
        is_loop = pairs[:, 0] == pairs[:, 1]
        if is_loop.any():
            logger.info(f"{is_loop.sum():,} pair(s) join a node to itself, and get the score 0")
        if link_count := self.problem.link_set.contains_pairs(pairs).sum():
            logger.info(
                f"{link_count:,} of the {len(pairs):,} pairs are already links, which the model "
                "reads, so their scores are no test of it"
            )
        with isolate_torch_state(self.problem.device):
            return np.where(is_loop, -np.inf, predict_logits(self.methods, self.problem, pairs))

    def predict_scores(self, pairs: Index) -> NDArray:
        """Return the score of each of `pairs`, in [0, 1]."""
        return expit(self.predict_logits(pairs))

    def find_candidates(self, count: int | None = None) -> Candidates:
        """Return each source's best `count` new links. The default is the key `candidates`."""
        with isolate_torch_state(self.problem.device):
            return find_candidates(
                self.methods, self.problem, count or self.problem.settings.candidates
            )


@dataclass
class LinkModel:
    """Everything that is needed to score the pairs of a graph. It holds no link.

    Parameters
    ----------
    settings : Settings
    encoder : NodeEncoder
    members : list of dict
        The state dict of the trained method, or of each fold's, on the CPU.
    schema : dict
        `LinkDataset.schema` of the training data.
    source : dict
        The [Data_Setting] keys of the training data.
    checksum : str
        Of the training data, without its splits.
    code_digest : str or None
        The digest of the model's code, if the user wrote or edited it.
    """

    settings: Settings
    encoder: NodeEncoder
    members: list[dict[str, Any]]
    schema: dict[str, Any]
    source: dict[str, Any]
    checksum: str
    code_digest: str | None

    @classmethod
    def from_experiment(
        cls, experiment: LinkExperiment, methods: list[LinkMethod], source: dict[str, Any]
    ) -> Self:
        """Create the model from the trained `methods` of `experiment`, on the data of `source`."""
        members = [
            {
                name: value.cpu() if isinstance(value, Tensor) else value
                for name, value in method.state_dict().items()
            }
            for method in methods
        ]
        return cls(
            experiment.settings,
            experiment.inputs[0],
            members,
            experiment.dataset.schema,
            source,
            experiment.dataset.content_checksum,
            digest_user_code(experiment.settings.model, LinkDataset.task),
        )

    def read_data(self, overrides: Mapping[str, Any], data_dir: str | None = None) -> LinkDataset:
        """Read the training data, with the files and options in `overrides` instead of its own."""
        require_fixed_keys(DataSource().with_values(self.source), overrides)
        values = dict(self.source)
        if "dataset" in overrides or ("dataset" in values and TABLE_LOCATIONS & overrides.keys()):
            values = {key: values[key] for key in ("task", "directed", "array") if key in values}
        if catalog.get_paper_name(overrides.get("dataset")):
            values = resolve_settings(None, values | dict(overrides))[1].get_overrides()
        source = DataSource().with_values(values | dict(overrides))
        if "nodes" in overrides and "nodes" in values:  # A type's table replaces only its own.
            lines = [*values["nodes"].splitlines(), *source.get_lines("nodes")]
            by_type = {split_type_prefix(line)[0]: line for line in lines}
            if "" not in by_type:
                source = source.with_values({"nodes": list(by_type.values())})
        dataset = read_link_dataset(source, data_dir, self.schema)
        is_training_data = not {"dataset", *TABLE_LOCATIONS} & overrides.keys()
        if is_training_data and dataset.content_checksum != self.checksum:
            logger.info("the training data's files have changed since the model was trained")
        return dataset

    def bind_data(
        self, dataset: LinkDataset, device: str = "auto", same_graph: bool | None = None
    ) -> LinkScorer:
        """Return the model with all links of `dataset` as its input.

        Equal ids denote the same nodes. That matters only for types with identity columns, so
        `same_graph=False` raises `InputError` if there is one.
        """
        self._check_identities(dataset, same_graph)
        nodes = NodeInputs.from_dataset(dataset, self.encoder, self.settings)
        for block in nodes.blocks:
            preparation = self.encoder.preparations[block.node_type]
            assert preparation is not None
            columns = block.select_entries(nodes.features)
            check_numeric_columns(dataset.nodes[block.node_type], preparation, columns)
        problem = LinkProblem.from_dataset(
            dataset, nodes, self.settings, select_device(device, self.settings.no_cuda)
        )
        has_changed = digest_user_code(self.settings.model, dataset.task) != self.code_digest
        if has_changed:
            logger.info("the model's code has changed since these weights were trained")
        methods = []
        with isolate_torch_state(problem.device):
            for weights in self.members:
                methods.append(get_link_class(self.settings.model)(problem).to(problem.device))
                try:
                    methods[-1].restore(weights)
                except (RuntimeError, KeyError) as error:
                    cause = "its code has changed" if has_changed else "the file is damaged"
                    raise InputError(
                        f"the saved weights do not match the parameters of {self.settings.name}: "
                        f"{cause}"
                    ) from error
        return LinkScorer(methods, problem, dataset)

    def _check_identities(self, dataset: LinkDataset, same_graph: bool | None) -> None:
        """Raise InputError if nothing describes the nodes of a type, and log how many are new."""
        for node_type in self.encoder.identities:
            is_new = self.encoder.find_training_rows(dataset, node_type) < 0
            is_end = node_type in (dataset.source_type, dataset.target_type)
            is_unknown = is_new.all() and is_end and not self.encoder.preparations[node_type]
            if same_graph is False or is_unknown:
                cause = format_option("same_graph", False) if same_graph is False else "this data"
                raise InputError(
                    f"the model knows each {node_type} by its id, or by its similarity to the ids "
                    f"of the training data, but with {cause} none of those occurs; train again",
                    parameter="same_graph",
                    value=same_graph,
                )
            if is_new.any():
                logger.info(f"{is_new.sum():,} of the {len(is_new):,} {node_type} ids are new")

    def save(self, path: Path) -> None:
        """Write the model to the file `path`."""
        model_file.write_model_file(
            path,
            {
                "task": LinkDataset.task,
                "settings": {"model": self.settings.name, **self.settings.values},
                "encoder": self.encoder.to_dict(),
                "members": self.members,
                "schema": self.schema,
                "source": self.source,
                "checksum": self.checksum,
                "edits": self.code_digest,
            },
        )

    @classmethod
    def from_stored(cls, stored: dict[str, Any], path: Path, model: Any = None) -> Self:
        """Create the model from the contents of the file `path`; see `TrainedModel.load`."""
        try:
            model = resolve_stored_model(stored["settings"]["model"], model, path)
            settings = get_base_settings(model, LinkDataset.task)
            return cls(
                settings.with_stored_values(stored["settings"], str(path)),
                NodeEncoder.from_dict(stored["encoder"]),
                stored["members"],
                stored["schema"],
                stored["source"],
                stored["checksum"],
                stored["edits"],
            )
        except (LookupError, TypeError, AttributeError) as error:
            raise InputError(model_file.INVALID_FILE_MESSAGE.format(path=path)) from error
