"""`Ensemble`, which fits and fuses members, and the method `auto`."""

import logging
import math
import time
from dataclasses import replace
from typing import Any, TypedDict, override

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from amgcn.methods.base import Output, ProgressCallback, Rows, SelfFitting, Target
from amgcn.methods.ensemble import serialization
from amgcn.methods.ensemble.deep import Deep
from amgcn.methods.ensemble.fitting import (
    EnsembleFit,
    FittedMember,
    compute_member_scores,
    iterate_member_scores,
)
from amgcn.methods.ensemble.fusion import Fusion, is_sampled_per_class
from amgcn.methods.ensemble.inputs import GraphFeatures
from amgcn.methods.ensemble.label_features import LabelFeatures
from amgcn.methods.ensemble.member import (
    EnsembleMember,
    FitTargets,
    State,
    get_nodes,
    select_targets,
)
from amgcn.methods.ensemble.plan import (
    get_effective_effort,
    plan_members,
)
from amgcn.methods.ensemble.streaming import RowIndex, map_row_blocks
from amgcn.methods.problem import Problem
from amgcn.runtime.arrays import Index
from amgcn.runtime.errors import InputError, format_option
from amgcn.settings.keys import Settings
from amgcn.settings.kinds import Choice, Number

logger = logging.getLogger(__name__)

# A deep member is not used on new graphs above this ratio to the best other validation loss.
MAX_DEEP_LOSS_RATIO = 0.6
# Fractions of `time_limit` for the members. The rest is for the fusion and the predictions and,
# with times, for computing the inputs and scores again, with the later nodes.
FITTING_FRACTION = 0.9
TEMPORAL_FITTING_FRACTION = 0.5


class MemberSummary(TypedDict):
    """A member's entry in the run's record, without its fusion weight."""

    name: str
    sees: str  # its `input_scope`
    validation: dict[str, float]
    seconds: float


class Ensemble(SelfFitting):
    """Fits the members of `choose_members` in stages, and fuses them on the validation nodes.

    Attributes
    ----------
    use_costly_inputs : bool
        Whether the inputs include those that cost more than one pass over the edges.
    time_limit : float
        Seconds for `fit` and the predictions.
    features : LabelFeatures
        The inputs, and each member's scores.
    members : list of (EnsembleMember, list of dict)
        The fitted members, with their states.
    fusion : Fusion
        The members' weights.
    new_graph_fusion : Fusion or None
        The weights for nodes without label and link inputs, if any member reads those.
    """

    use_costly_inputs = True
    time_limit = math.inf

    def choose_members(self, features: LabelFeatures) -> list[EnsembleMember]:
        """Return the members to fit to `features`, in order."""
        raise NotImplementedError

    @classmethod
    @override
    def reads_identity(cls, settings: Settings, weights: dict[str, Any]) -> bool:
        return cls.reads_labels(weights)

    @classmethod
    @override
    def reads_labels(cls, weights: dict[str, Any]) -> bool:
        return "targets" in weights["_extra_state"]["labels"]

    @classmethod
    @override
    def estimate_memory(cls, problem: Problem) -> float:
        # The scores, and the minimum for a member. Each member is checked before it is fitted.
        return problem.node_count * (4 * problem.outputs + 100)

    @override
    def fit(self, target: Target, validation: Target | None, progress: ProgressCallback) -> None:
        problem = self.problem
        fraction = FITTING_FRACTION if problem.times is None else TEMPORAL_FITTING_FRACTION
        deadline = time.perf_counter() + fraction * self.time_limit
        targets = FitTargets.from_targets(target, validation)
        if targets.holdout_count:
            logger.info(f"{targets.holdout_count:,} training node(s) serve as validation nodes")
        reported_target = validation or targets.validation
        inputs = problem.get_or_compute(
            ("auto", self.use_costly_inputs, problem.device),
            lambda: GraphFeatures(problem, self.use_costly_inputs),
        )
        self.features = LabelFeatures.from_target(problem, inputs, targets.train)
        plan = self.choose_members(self.features)
        ensemble_fit = EnsembleFit(self.features, targets, progress, deadline)
        ensemble_fit.fit_members(plan)
        self._report_errors(ensemble_fit)
        self.members = ensemble_fit.members
        member_scores = self.features.member_scores
        reported_nodes = get_nodes(reported_target)
        self.member_summaries = [
            MemberSummary(
                name=member.name,
                sees="graph" if inputs.is_featureless else member.input_scope,
                validation=_compute_metrics(
                    reported_target, member_scores[member.name][reported_nodes]
                ),
                seconds=round(ensemble_fit.seconds[member.name], 3),
            )
            for member, _ in self.members
        ]
        self.fusion = Fusion.fit(member_scores, targets)
        self.fused_metrics = _compute_metrics(
            reported_target, self.fusion.fuse_rows(member_scores, reported_nodes)
        )
        self.new_graph_fusion = self._fit_new_graph_fusion(targets)
        progress({"stage": "weights", "done": len(plan), "of": len(plan)})

    @override
    def add_validation_labels(self, validation: Target, is_in_split: NDArray) -> None:
        if not self._reads_labels_or_links(self.members):
            return
        if validation.weights is not None:
            validation = select_targets(validation, np.flatnonzero(validation.weights.cpu()))
        self.features.labels |= {
            "validation_nodes": torch.as_tensor(validation.rows.index, device=self.problem.device),
            "validation_targets": self.problem.task.to_target_matrix(validation.labels),
        }
        rows: Index = np.flatnonzero(~is_in_split)
        if not len(rows):
            return
        problem = replace(self.problem, is_in_split=is_in_split)
        features = LabelFeatures(problem, self.features.inputs, self.features.labels)
        features.member_scores = self.features.member_scores
        features.scored_rows = rows
        self.features = features
        members = [
            (member, states)
            for member, states in self.members
            if member.reads_identity and member.name in self.fusion.coefficients
        ]
        for name, scores in iterate_member_scores(members, features):
            features.member_scores[name][rows] = scores[rows]

    @override
    def release_inputs(self) -> None:
        super().release_inputs()
        inputs = GraphFeatures(
            self.problem, self.use_costly_inputs, self.features.inputs.statistics
        )
        self.features = LabelFeatures(self.problem, inputs, self.features.labels)

    def _report_errors(self, ensemble_fit: EnsembleFit) -> None:
        """Log the members that were dropped, and raise `InputError` if none is left."""
        failure = ""
        skipped_names = []
        for name, error in ensemble_fit.errors.items():
            if isinstance(error, TimeoutError):
                skipped_names.append(name)
            else:
                failure = f"the member {name} is dropped ({error})"
                logger.info(failure)
        if skipped_names:
            option = format_option("time_limit", f"{self.time_limit:g}", is_setting=True)
            logger.info(f"{option} left no time for the member(s) {', '.join(skipped_names)}")
        if not ensemble_fit.members:
            raise InputError(f"{self.settings.name} has no member left: {failure}")

    def _reads_labels_or_links(self, members: list[FittedMember]) -> bool:
        has_edges = self.features.inputs.has_edges
        return has_edges and any(member.reads_identity for member, _ in members)

    def _fit_new_graph_fusion(self, targets: FitTargets) -> Fusion | None:
        """Fuse the members' scores without the label and link inputs, if that is possible."""
        if self.features.inputs.is_featureless or not self._reads_labels_or_links(self.members):
            return None
        features = self.features.as_new_graph()
        validation_rows = targets.validation.rows
        if not is_sampled_per_class(targets):
            features.scored_rows = get_nodes(targets.validation)  # the fusion reads no other rows
        features.member_scores = dict(self.features.member_scores)
        members = [(member, states) for member, states in self.members if member.reads_identity]
        for name, scores in iterate_member_scores(members, features):
            features.member_scores[name] = scores
        losses = {
            name: targets.compute_calibrated_loss(validation_rows.take(scores))
            for name, scores in features.member_scores.items()
        }
        # A deep network also recognises the training nodes by their features, so its loss here
        # is lower than on a new graph. It is kept only if it is much better than the others.
        deep_names = [member.name for member, _ in self.members if isinstance(member, Deep)]
        best_loss = min((losses[name] for name in losses.keys() - deep_names), default=math.inf)
        for name in deep_names:
            if losses[name] > MAX_DEEP_LOSS_RATIO * best_loss:
                del features.member_scores[name]
        return Fusion.fit(features.member_scores, targets)

    def _find_unconnected_nodes(self) -> Tensor:
        """Return a mask of the nodes whose label and link inputs are empty, or nearly so."""
        inputs = self.features.inputs
        is_known = np.zeros(inputs.node_count, bool)
        present_rows = inputs.current_rows[inputs.current_rows >= 0]
        if 2 * len(present_rows) >= len(inputs.current_rows) or self.problem.is_subgraph:
            is_known[present_rows] = True
        is_known[self.problem.select_known_labels()[0]] = True
        if inputs.has_times and 2 * len(present_rows) >= len(inputs.current_rows):
            is_known[:] = True  # later nodes are like the validation nodes, near or far
        is_connected = is_known if is_known.all() else is_known | (inputs.union @ is_known > 0)
        return torch.as_tensor(~is_connected, device=inputs.device)

    def forward(self, shared: None, rows: Rows) -> Output:
        """Return the fused output for `rows`. The embedding concatenates the weighted scores."""
        member_scores = self.features.member_scores
        new_graph_fusion = None if self.problem.training_rows is None else self.new_graph_fusion
        is_unconnected = new_graph_fusion and self._find_unconnected_nodes()[:, None]

        def compute_output(nodes: RowIndex) -> Tensor:
            scores = self.fusion.fuse_rows(member_scores, nodes)
            if new_graph_fusion and is_unconnected is not None:
                new_scores = new_graph_fusion.fuse_rows(member_scores, nodes)
                scores = torch.where(is_unconnected[nodes], new_scores, scores)
            return self.problem.task.scores_to_output(scores)

        def compute_embedding(nodes: RowIndex) -> Tensor:
            coefficients = self.fusion.coefficients.items()
            return torch.cat(
                [factor * member_scores[name][nodes] for name, factor in coefficients], 1
            )

        nodes = self.features.inputs.nodes if rows.index is None else rows.index
        return Output(
            map_row_blocks(compute_output, nodes), map_row_blocks(compute_embedding, nodes)
        )

    def get_extra_state(self) -> State:
        """Return the state to save, without the members and labels that no prediction reads."""
        fusions = filter(None, (self.fusion, self.new_graph_fusion))
        weighted_names = {name for fusion in fusions for name in fusion.coefficients}
        required_names = weighted_names.union(
            *(member.stacked_members for member, _ in self.members if member.name in weighted_names)
        )
        members = [
            (member, states) for member, states in self.members if member.name in required_names
        ]
        labels = dict(self.features.labels)
        if not self._reads_labels_or_links(members):
            for key in "targets", "validation_nodes", "validation_targets":
                labels.pop(key, None)
        state = {
            "thorough": self.use_costly_inputs,
            "memory": self.features.inputs.statistics,
            "labels": labels,
            "fusion": serialization.serialize_fusion(self.fusion),
            "new_graph_fusion": (
                self.new_graph_fusion and serialization.serialize_fusion(self.new_graph_fusion)
            ),
            "channels": [serialization.serialize_member(*fitted) for fitted in members],
        }
        return serialization.move_tensors(state, "cpu")

    def set_extra_state(self, state: State) -> None:
        """Restore the members in `state`, and compute their scores on this problem's graph."""
        state = serialization.move_tensors(state, self.problem.device)
        inputs = GraphFeatures(self.problem, state["thorough"], state["memory"])
        self.features = LabelFeatures(self.problem, inputs, state["labels"])
        self.fusion = serialization.deserialize_fusion(state["fusion"])
        stored_fusion = state["new_graph_fusion"]
        self.new_graph_fusion = stored_fusion and serialization.deserialize_fusion(stored_fusion)
        self.members = [serialization.deserialize_member(stored) for stored in state["channels"]]
        for member, states in self.members:
            scores = compute_member_scores(member, states, self.features)
            self.features.member_scores[member.name] = scores


def _compute_metrics(target: Target, scores: Tensor) -> dict[str, float]:
    """Return the task's main metric of the `scores` of `target` and, if binary, also ROC-AUC."""
    task = target.task
    names = [task.logged_metrics[0]]
    if task.is_single_label and task.score_count == 2:
        names.append("roc_auc")
    output = task.scores_to_output(scores).cpu()
    return {name: target.score(name, output) for name in names}


class Auto(Ensemble):
    """The model `auto`, whose members `plan_members` chooses for the data."""

    title = "Auto"
    in_table2 = True
    shares_fit_among_ranks = True
    options = {
        "effort": Choice("default", "trade-off between training time and score", ("fast", "best")),
        "time_limit": Number(
            "none",
            "seconds for each run's training and predictions; see [`auto`](auto.md#time-limit)",
            excluded=0,
        ),
    }

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.effort = get_effective_effort(self.settings.effort, problem.node_count)
        self.use_costly_inputs = self.effort != "fast"
        if self.settings.time_limit != "none":
            self.time_limit = self.settings.time_limit

    @override
    def choose_members(self, features: LabelFeatures) -> list[EnsembleMember]:
        return plan_members(features, self.effort)

    @override
    def summary(self) -> dict[str, Any]:
        summaries = [
            {**summary, "weight": self.fusion.weights[summary["name"]]}
            for summary in self.member_summaries
        ]
        return {"channels": summaries, "fused": self.fused_metrics}
