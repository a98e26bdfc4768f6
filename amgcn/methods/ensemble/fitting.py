"""The fit of an ensemble's members, stage by stage, within a time limit."""

import math
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TypedDict

import torch
from torch import Tensor

from amgcn.methods.base import ProgressCallback
from amgcn.methods.ensemble.fusion import Fusion
from amgcn.methods.ensemble.label_features import LabelFeatures
from amgcn.methods.ensemble.member import EnsembleMember, FitTargets, State, get_nodes
from amgcn.methods.ensemble.ranks import map_among_ranks
from amgcn.methods.ensemble.streaming import store_tensor
from amgcn.runtime.deadline import enforce_deadline, should_stop_training
from amgcn.runtime.memory import require_memory
from amgcn.runtime.scratch import release_pages

type FittedMember = tuple[EnsembleMember, list[State]]  # with one state for each repeat

# A member's fit is not repeated above this ratio to the best validation loss of the lower stages.
MAX_REPEAT_LOSS_RATIO = 1.25


class MemberResult(TypedDict):
    """The outcome of a member's fit, which one rank sends to the others."""

    states: list[State]
    scores: Tensor
    loss: float  # calibrated, on the validation nodes
    seconds: float
    statistics: State  # `GraphFeatures.statistics` after the fit


@dataclass
class EnsembleFit:
    """Fits members, and adds their scores to `features.member_scores`.

    Each member has its own seed and reads only lower stages, so its result is the same whichever
    rank fits it.

    Parameters
    ----------
    features : LabelFeatures
    targets : FitTargets
    progress : callable
        Receives an event before each member's fit.
    deadline : float
        The value of `time.perf_counter` by which the ensemble must have its final scores.

    Attributes
    ----------
    members : list of (EnsembleMember, list of dict)
        The fitted members, with their states.
    losses, seconds : dict of str to float
        Each fitted member's calibrated validation loss, and its duration.
    errors : dict of str to Exception
        Why each other member was dropped. It is a `TimeoutError` if no time was left.
    """

    features: LabelFeatures
    targets: FitTargets
    progress: ProgressCallback
    deadline: float

    def __post_init__(self) -> None:
        self.members: list[FittedMember] = []
        self.losses: dict[str, float] = {}
        self.seconds: dict[str, float] = {}
        self.errors: dict[str, Exception] = {}
        self._seed = int(torch.randint(2**31, ()))
        self._has_result = False
        self._fused_scores: Tensor | None = None
        self._names: list[str] = []

    def fit_members(self, plan: list[EnsembleMember]) -> None:
        """Fit the members of `plan`, which must be sorted by stage."""
        self._names = [member.name for member in plan]
        for _, stage in groupby(plan, lambda member: member.stage):
            members = [self._bind_member(member) for member in stage if self._is_eligible(member)]
            if self.members and any(member.stops_if_redundant for member in members):
                self._fused_scores = self._fuse_lower_stages()
            results = map_among_ranks(self._try_member, members, self.features.problem.device)
            for member, result in zip(members, results, strict=True):
                if isinstance(result, Exception):
                    self.errors[member.name] = result
                else:
                    self._add_member(member, result)

    def _is_eligible(self, member: EnsembleMember) -> bool:
        max_loss = member.prerequisite_loss_ratio * min(self.losses.values(), default=0)
        return not member.prerequisite or self.losses.get(member.prerequisite, math.inf) <= max_loss

    def _bind_member(self, member: EnsembleMember) -> EnsembleMember:
        names = tuple(name for name in member.stacked_members if name in self.losses)
        return replace(member, stacked_members=names)

    def _fuse_lower_stages(self) -> Tensor:
        """Return the validation nodes' fused scores, on the CPU."""
        member_scores = self.features.member_scores
        fusion = Fusion.fit(member_scores, self.targets, corrects_priors=False)
        return fusion.fuse_rows(member_scores, get_nodes(self.targets.validation)).cpu()

    def _add_member(self, member: EnsembleMember, result: MemberResult) -> None:
        self.members.append((member, result["states"]))
        self.losses[member.name] = result["loss"]
        self.seconds[member.name] = result["seconds"]
        self.features.member_scores[member.name] = store_tensor(result["scores"])
        self.features.inputs.statistics |= result["statistics"]

    def _try_member(self, member: EnsembleMember) -> MemberResult | Exception:
        done_count = self._names.index(member.name)
        self.progress({"stage": member.name, "done": done_count, "of": len(self._names)})
        try:
            with enforce_deadline(self.deadline, is_required=not self._has_result):
                return self._fit_member(member)
        except TimeoutError:
            return TimeoutError()
        except Exception as error:  # the other members can still predict
            return RuntimeError(f"{type(error).__name__}: {error}")  # picklable, without frames
        finally:
            release_pages()

    def _fit_member(self, member: EnsembleMember) -> MemberResult:
        features = self.features
        start = time.perf_counter()
        require_memory(4 * member.estimate_memory(features), "fitting it", "use a smaller graph")
        seed = self._seed + zlib.crc32(member.name.encode())
        torch.default_generator.manual_seed(seed)
        if features.problem.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        targets = self.targets
        if member.stops_if_redundant:
            targets = replace(targets, fused_scores=self._fused_scores)
        states = []
        repeat_scores = []
        scoring_seconds = 0.0
        for _ in range(member.repeats):
            states.append(member.fit(features, targets))
            scoring_start = time.perf_counter()
            repeat_scores.append(compute_member_scores(member, states[-1:], features))
            scoring_seconds += time.perf_counter() - scoring_start
            scores = sum(repeat_scores[1:], repeat_scores[0]) / len(states)
            if not scores.sum().isfinite():
                raise FloatingPointError("its scores are not finite")
            loss = targets.compute_calibrated_loss(targets.validation.rows.take(scores))
            best_loss = min(self.losses.values(), default=math.inf)
            if loss > MAX_REPEAT_LOSS_RATIO * best_loss or should_stop_training():
                break
        self._has_result = True
        if member.reads_identity:  # it is scored again with the validation labels as inputs
            self.deadline -= scoring_seconds
        return MemberResult(
            states=states,
            scores=store_tensor(scores),
            loss=loss,
            seconds=time.perf_counter() - start,
            statistics=features.inputs.statistics,
        )


@torch.no_grad()
def compute_member_scores(
    member: EnsembleMember, states: list[State], features: LabelFeatures
) -> Tensor:
    """Return the mean scores over `states`. Each node's class logits are centred."""
    scores = member.compute_scores(features, states[0])
    for state in states[1:]:
        scores = scores + member.compute_scores(features, state)
    if features.task.is_single_label:
        scores = scores - scores.mean(dim=1, keepdim=True)
    return store_tensor(scores.div_(len(states)))


def iterate_member_scores(
    members: list[FittedMember], features: LabelFeatures
) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and the scores of each of `members`, which the ranks share.

    A stage is computed only after the lower stages' scores have been consumed.
    """
    for _, stage in groupby(members, lambda fitted: fitted[0].stage):
        stage_members = list(stage)
        results = map_among_ranks(
            lambda fitted: compute_member_scores(*fitted, features),
            stage_members,
            features.problem.device,
        )
        for (member, _), scores in zip(stage_members, results, strict=True):
            yield member.name, scores
