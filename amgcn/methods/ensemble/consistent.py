"""Prediction with the retired `consistent` member, for saved models that contain it.

It was trained with consistency regularisation after GRAND (Feng et al., NeurIPS 2020), but it
propagates the scores instead of the features. It gave no measurable gain on validation nodes.
"""

from dataclasses import dataclass
from typing import override

from torch import Tensor

from amgcn.kernels.matrices import to_csr
from amgcn.methods.ensemble.label_features import LabelFeatures
from amgcn.methods.ensemble.member import EnsembleMember, State


@dataclass(frozen=True)
class Consistent(EnsembleMember):
    """A two-layer perceptron whose scores are averaged over several hops. It cannot be fitted.

    Parameters
    ----------
    hops : int, default=8
        Number of propagation steps.
    row_norm : float, default=0.2
        Root mean square norm to which the feature rows are scaled.
    """

    hops: int = 8
    row_norm: float = 0.2

    @override
    def compute_scores(self, features: LabelFeatures, state: State) -> Tensor:
        scale = self.row_norm / features.inputs.row_norm
        x = features.problem.prepared(to_csr(features.problem.features) * scale)
        total = propagated = (x @ state["first"] + state["bias"]).relu_() @ state["last"]
        for _ in range(self.hops):
            propagated = features.inputs.symmetric_operator @ propagated
            total = total + propagated
        return total / (self.hops + 1) + state["class_bias"]
