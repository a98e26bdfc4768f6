"""The loaders of the authors' code, which utils.py exports for scripts. They return tensors."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import scipy.sparse as sp
import torch
from torch import Tensor

from amgcn.configuration.resolution import get_base_settings, resolve_settings
from amgcn.data.dataset import Dataset
from amgcn.kernels.matrices import sparse_mx_to_torch_sparse_tensor
from amgcn.methods.amgcn import resolve_beta
from amgcn.methods.problem import Problem
from amgcn.runtime.diagnostics import collect_messages, warn_messages
from amgcn.settings.source import DataSource
from amgcn.training.experiment import Experiment
from amgcn.training.loading import load_training_data
from amgcn.utils import propagation


class Config(SimpleNamespace):
    """The keys of an ini file, as attributes that `load_data` and `load_graph` read.

    The attributes may be changed. Both loaders set `n`, `fdim`, `class_num` and `beta`.

    Parameters
    ----------
    config_file : str or path-like, optional
        The ini file. By default, the settings are those of the demo graph.
    """

    def __init__(self, config_file: str | os.PathLike | None = None) -> None:
        with collect_messages(propagate=False):
            settings, source = resolve_settings(Path(config_file) if config_file else None)
        values = {**get_base_settings("amgcn").values, **settings.values}
        super().__init__(**values, **asdict(source), model=settings.model)


@warn_messages()
def load_data(config: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Load the features, labels and split of the dataset that `config` specifies.

    Returns
    -------
    features : Tensor of shape (n_nodes, n_features)
        Dense float32 features.
    labels : Tensor of shape (n_nodes,)
        Class indices.
    idx_train, idx_test : Tensor
        Indices of the training and of the test nodes.
    """
    dataset, problem = _load_problem(config)
    features = problem.features.toarray() if sp.issparse(problem.features) else problem.features
    return (
        torch.from_numpy(features),
        torch.tensor(dataset.labels),
        torch.tensor(dataset.splits[0].train),
        torch.tensor(dataset.splits[0].test),
    )


@warn_messages()
def load_graph(labelrate: Any, config: Any) -> tuple[Tensor, Tensor]:
    """Load the two graphs of the dataset that `config` specifies.

    `labelrate` is unused, as in the authors' code.

    Returns
    -------
    sadj, fadj : Tensor of shape (n_nodes, n_nodes)
        Normalised COO adjacency matrices of the topology graph and of the feature graph.
    """
    _, problem = _load_problem(config)
    sadj, fadj = (
        sparse_mx_to_torch_sparse_tensor(propagation(graph, problem.settings.normalization))
        for graph in (problem.topology, problem.knn)
    )
    return sadj, fadj


def _load_problem(config: Any) -> tuple[Dataset, Problem]:
    """Load the data of `config`, and set the keys that an ini may omit but `SFGCN` needs."""
    defaults = get_base_settings("amgcn")
    settings = defaults.with_values(_get_values(config, defaults.keys))
    source = DataSource().with_values(_get_values(config, DataSource.list_keys()))
    dataset = load_training_data(source, settings)
    problem = Experiment(dataset, settings, "cpu").build_problem()
    config.n, config.fdim = problem.features.shape
    config.class_num = len(dataset.classes)
    config.beta = resolve_beta(settings, dataset.node_count)
    return dataset, problem


def _get_values(config: Any, keys: Iterable[str]) -> dict[str, Any]:
    return {key: getattr(config, key) for key in keys if getattr(config, key, None) is not None}
