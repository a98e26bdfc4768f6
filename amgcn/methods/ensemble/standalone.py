"""The methods `deep`, `trees` and `boosting`: ensembles of one member, with its own keys."""

from dataclasses import replace
from typing import override

from amgcn.methods.ensemble.deep import Deep
from amgcn.methods.ensemble.label_features import LabelFeatures
from amgcn.methods.ensemble.member import (
    EnsembleMember,
)
from amgcn.methods.ensemble.model import Ensemble
from amgcn.methods.ensemble.plan import (
    FEATURE_BOOSTING,
    get_deep_batch_size,
)
from amgcn.methods.ensemble.trees import Trees
from amgcn.settings.keys import BATCH_KEYS
from amgcn.settings.kinds import Number, Proportion, Whole


class StandaloneDeep(Ensemble):
    """The model `deep`: the `Deep` member by itself."""

    title = "Deep residual network"
    options = {
        "layers": Whole(Deep.layers, "number of residual layers", maximum=64),
        "nhid1": Whole(Deep.hidden_size, "width of each residual layer"),
        "dropout": Proportion(Deep.dropout, "dropout probability before each layer"),
        "epochs": Whole(
            Deep.epochs, "maximum number of Adam steps, each on the whole graph or on one batch"
        ),
        "lr": Number(Deep.lr, "peak learning rate", excluded=0),
        "shown": Proportion(
            Deep.input_label_fraction, "fraction of the training labels that a step has as input"
        ),
        **BATCH_KEYS,
    }
    space = {
        "layers": [1, 2, 3, 5, 8],
        "nhid1": [32, 64, 128],
        "dropout": [0.1, 0.3, 0.5],
        "epochs": [80, 150, 300],
        "shown": [0.0, 0.6, 0.8],
    }

    @override
    def choose_members(self, features: LabelFeatures) -> list[EnsembleMember]:
        settings = self.settings
        auto_batch_size = get_deep_batch_size(self.problem.node_count)
        return [
            Deep(
                "deep",
                layers=settings.layers,
                hidden_size=settings.nhid1,
                dropout=settings.dropout,
                epochs=settings.epochs,
                lr=settings.lr,
                input_label_fraction=settings.shown,
                batch_size=auto_batch_size
                if settings.batch_size == "auto"
                else settings.batch_size,
                neighbours=settings.neighbours,
            )
        ]


class StandaloneTrees(Ensemble):
    """The model `trees`: the `Trees` member by itself, on the features and the graph."""

    title = "Boosted trees"
    options = {
        "rounds": Whole(Trees.rounds, "maximum number of boosting rounds"),
        "rate": Number(Trees.lr, "learning rate of boosting", maximum=1, excluded=0),
        "leaves": Whole(
            Trees.max_leaves, "maximum number of leaves in a tree", minimum=2, maximum=4096
        ),
        "column_share": Number(
            Trees.column_fraction,
            "fraction of the input columns that is sampled for each tree",
            maximum=1,
            excluded=0,
        ),
    }
    space = {"rate": (0.03, 0.2), "leaves": [4, 8, 15, 31, 63], "column_share": (0.1, 1.0)}
    default_member = Trees("trees")

    @override
    def choose_members(self, features: LabelFeatures) -> list[EnsembleMember]:
        return [
            replace(
                self.default_member,
                rounds=self.settings.rounds,
                lr=self.settings.rate,
                max_leaves=self.settings.leaves,
                column_fraction=self.settings.column_share,
            )
        ]


class Boosting(StandaloneTrees):
    """The model `boosting`: the `Trees` member on the features, without the graph."""

    title = "Boosting, features only"
    default_member = FEATURE_BOOSTING
