"""Generated tables and fixtures for the tests of saved models on new data."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from amgcn.methods.ensemble import model as ensemble
from amgcn.methods.ensemble.plan import plan_members

SHORT_MEMBER_FIELDS = {
    "epochs": 24,
    "rounds": 30,
    "trees": 10,
    "steps": 60,
    "repeats": 1,
    "settings": {"epochs": 12, "k": 5, "nhid1": 16, "lr": 0.03},
}


def make_graph(seed, prefix="n", node_count=240):
    """Return the node and edge tables of a homophilous graph with weakly informative features."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=node_count)
    features = rng.normal(size=(node_count, 5)) + np.eye(3, 5)[labels]
    ids = np.array([f"{prefix}{index}" for index in range(node_count)])
    edge_probabilities = np.where(labels[:, None] == labels, 16, 1) / node_count
    pairs = np.argwhere(np.triu(rng.random(edge_probabilities.shape) < edge_probabilities, 1))
    nodes = pd.DataFrame(features.round(3), columns=list("abcde")).assign(id=ids, label=labels)
    return nodes, pd.DataFrame(ids[pairs], columns=["source", "target"])


def read_probabilities(output_directory):
    """Return the probability columns of predictions.csv, indexed by node id."""
    predictions = pd.read_csv(f"{output_directory}/predictions.csv", index_col="node")
    return predictions.filter(like="probability_")


def shorten_member(member):
    field_names = SHORT_MEMBER_FIELDS.keys() & vars(member)
    return replace(member, **{name: SHORT_MEMBER_FIELDS[name] for name in field_names})


@pytest.fixture(autouse=True)
def short_ensemble(monkeypatch):
    """Shorten the training of each member of `auto`, without removing any."""

    def plan_short_members(*arguments):
        return [shorten_member(member) for member in plan_members(*arguments)]

    monkeypatch.setattr(ensemble, "plan_members", plan_short_members)
