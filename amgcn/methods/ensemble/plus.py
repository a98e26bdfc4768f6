"""The AM-GCN+ member."""

from dataclasses import dataclass, field, replace
from typing import Any, override

from torch import Tensor

from amgcn.kernels.adam import Adam
from amgcn.methods.base import Rows
from amgcn.methods.ensemble.label_features import LabelFeatures
from amgcn.methods.ensemble.member import EnsembleMember, FitTargets, State
from amgcn.methods.ensemble.neural import train_network
from amgcn.methods.plus import AmGcnPlus
from amgcn.methods.problem import Problem
from amgcn.optimization.loop import TrainingLoop
from amgcn.settings.keys import Settings

# The values that differ from the defaults of AM-GCN+'s keys.
OVERRIDES = {"epochs": 120, "lr": 0.01, "nhid1": 64, "hops": 4, "k": 15, "knn_metric": "auto"}
VALIDATION_INTERVAL = 4  # epochs; even, so that each validation follows a noise-free pass


def _get_default_settings() -> dict[str, Any]:
    return {name: key.default for name, key in AmGcnPlus.get_keys().items()} | OVERRIDES


@dataclass(frozen=True)
class Plus(EnsembleMember):
    """AM-GCN+ with fixed settings.

    Parameters
    ----------
    settings : dict
        The value of every key of AM-GCN+, so that a saved model depends on no ini file or default.
    """

    stops_if_redundant = True

    settings: dict[str, Any] = field(default_factory=_get_default_settings)

    def _build_problem(self, features: LabelFeatures) -> Problem:
        problem = features.problem
        values = self.settings | {"k": max(1, min(self.settings["k"], problem.node_count - 1))}
        settings = Settings("amgcn-plus", AmGcnPlus.get_keys(), {}).with_stored_values(values)
        return replace(problem, settings=settings, stored_knn=None)

    @override
    def estimate_memory(self, features: LabelFeatures) -> float:
        return AmGcnPlus.estimate_memory(self._build_problem(features))

    @override
    def fit(self, features: LabelFeatures, targets: FitTargets) -> State:
        method = AmGcnPlus(self._build_problem(features)).to(features.problem.device)
        method.start(targets.train)
        settings = method.settings
        optimiser = Adam(method.parameters(), settings.lr, settings.weight_decay)
        noise_free_pass = method.shared()

        def train_epoch(epoch: int) -> None:
            nonlocal noise_free_pass
            method.loss(noise_free_pass, targets.train)[0].backward()
            optimiser.step()
            if epoch % 2 == 1:  # the self-training teacher loses nothing by lagging one step
                noise_free_pass = method.shared()

        def predict_validation() -> Tensor:
            output = method(noise_free_pass, targets.validation.rows)
            return features.task.apply_head(output.log_probabilities)

        loop = TrainingLoop(
            method,
            optimiser,
            settings.epochs,
            settings.lr,
            validation_epochs=range(VALIDATION_INTERVAL - 1, settings.epochs, VALIDATION_INTERVAL),
        )
        return train_network(loop, train_epoch, predict_validation, targets)

    @override
    def compute_scores(self, features: LabelFeatures, state: State) -> Tensor:
        method = AmGcnPlus(self._build_problem(features)).to(features.problem.device)
        method.restore(state)
        return features.task.apply_head(method.eval()(method.shared(), Rows()).log_probabilities)
