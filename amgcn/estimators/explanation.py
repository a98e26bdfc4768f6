"""The estimators' `explain` and `feature_importances_`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.utils.validation import check_is_fitted

from amgcn.artifacts.trained_model import TrainedModel
from amgcn.data.dataset import Dataset
from amgcn.data.values import to_text
from amgcn.explanations.explainer import DEFAULT_TOP, Explainer, find_nodes
from amgcn.runtime.diagnostics import collect_messages, warn_messages
from amgcn.runtime.errors import InputError


class ExplanationMixin:
    """Explanations for a `NodeEstimator`, which keeps a reference to its training data for them.

    The training data is not pickled, but importances that have been computed are.
    """

    model_: TrainedModel
    device: str
    _convert_new_data: Callable[[Any, Any, Any], Dataset]

    @warn_messages()
    def explain(
        self,
        nodes: Any = None,
        X: Any = None,
        graph: Any = None,
        *,
        y: Any = None,
        top: int = DEFAULT_TOP,
        same_graph: bool | None = None,
    ) -> pd.DataFrame:
        """Explain the predictions of `nodes` or, without them, the model as a whole.

        Parameters
        ----------
        nodes : array-like, default=None
            Labels of the index of `X` if it has one, and otherwise row numbers.
        X, graph : default=None
            The data, as in `predict`. By default, the data that was passed to `fit`.
        y : array-like, default=None
            Labels for `X`, on which importance is measured.
        top : int, default=10
            The maximum number of effects of each kind for each node.
        same_graph : bool, default=None
            As in `predict`.

        Returns
        -------
        DataFrame
            With `nodes`, the columns node, kind ("column", "neighbor" or "label"), name and effect;
            a positive effect supports the prediction. Otherwise, the columns kind ("column" or
            "graph"), name and importance, highest first. Ids and names are strings.
        """
        check_is_fitted(self)
        if not isinstance(top, int | np.integer) or top < 1:
            raise InputError(
                f"top must be a positive integer, got {top!r}", parameter="top", value=top
            )
        if X is None and graph is None and y is None:
            explainer = self._get_training_explainer()
        else:
            dataset = self._convert_new_data(X, y, graph)
            explainer = Explainer(self.model_, dataset, str(self.device), same_graph)
        if nodes is None:
            table = pd.DataFrame(explainer.importances)
            return table.sort_values("importance", ascending=False, ignore_index=True)
        if np.asarray(nodes).dtype == bool:
            raise InputError(
                "nodes must be ids, got a boolean mask", parameter="nodes", value=nodes
            )
        rows = find_nodes(explainer.dataset, [to_text(node) for node in np.ravel(nodes)])
        explanations = (explainer.explain_node(row, top) for row in rows)
        effects = [(item.node, *effect) for item in explanations for effect in item.effects]
        return pd.DataFrame(effects, columns=["node", "kind", "name", "effect"])

    @property
    def feature_importances_(self) -> NDArray:
        """Each column's permutation importance on the validation nodes, of shape (n_features,).

        It is computed on first access.
        """
        check_is_fitted(self)
        if "_importances" not in vars(self):
            if "_dataset" not in vars(self):
                raise AttributeError(
                    "a loaded estimator has no data for feature_importances_; "
                    "call explain(X=X, graph=graph, y=y)"
                )
            with collect_messages(propagate=False):
                importances = self._get_training_explainer().importances
            self._importances = {
                name: value for kind, name, value in importances if kind == "column"
            }
        # A column that the model does not read, such as a constant one, has no importance.
        names = getattr(self, "feature_names_in_", self._importances)
        return np.array([self._importances.get(str(name), 0.0) for name in names])

    def _set_training_data(self, dataset: Dataset) -> None:
        self._dataset = dataset
        for name in "_explainer", "_importances":
            vars(self).pop(name, None)

    def _get_training_explainer(self) -> Explainer:
        if "_dataset" not in vars(self):
            raise InputError(
                "a loaded estimator does not hold its training data; pass X and graph",
                parameter="X",
            )
        if "_explainer" not in vars(self):
            self._explainer = Explainer(self.model_, self._dataset, str(self.device), True)
        return self._explainer

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return {key: state[key] for key in state if key not in ("_dataset", "_explainer")}
