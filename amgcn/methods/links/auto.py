"""`auto` for link prediction: AM-GCN, fused with trees and a perceptron on pair features."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast, override

import numpy as np
from numpy.typing import NDArray

from amgcn.methods.base import ProgressCallback
from amgcn.methods.links.amgcn import AmGcnLinks, build_link_class
from amgcn.methods.links.base import LinkMethod, Proposer
from amgcn.methods.links.members import PairPerceptron, PairTrees
from amgcn.methods.links.pair_table import PairTable
from amgcn.methods.links.problem import LinkProblem
from amgcn.methods.links.sampling import (
    MASK_COUNT,
    MAX_HIDDEN_COUNT,
    HiddenLinks,
    PairSample,
    Supervision,
    list_masks,
    sample_pairs,
)
from amgcn.methods.staged import StagedAmGcn
from amgcn.runtime.arrays import Index
from amgcn.settings.kinds import Key, Whole

MAX_LINK_COUNT = 20_000  # in the training sample
MAX_NEGATIVE_COUNT = 150_000
REFIT_MASK_COUNT = 25
TREE_LR = 0.05
LARGE_GRAPH_SPEED = 4


def get_network_class() -> type[AmGcnLinks]:
    """Return the link predictor of models.py, with any edits."""
    return build_link_class(cast(Any, StagedAmGcn.select_implementation()))


class AutoLinks(LinkMethod):
    """The fusion of three members. Each learns from links that were hidden from its input."""

    title = "auto"
    options = {"rounds": Whole(300, "maximum number of boosting rounds")}
    space = {"k": [5, 7, 10, 15], "lr": (1e-3, 2e-2), "dropout": [0.0, 0.2, 0.5]}
    prior_weights = {"trees": 0.45, "perceptron": 0.45, "amgcn": 0.1}
    weight_penalty = 20.0
    recall_budget = 2 * 10**6  # half of the search's PROPOSAL_BUDGET

    @classmethod
    @override
    def get_keys(cls) -> dict[str, Key]:
        return get_network_class().get_keys() | cls.options

    @classmethod
    @override
    def list_modules(cls) -> list[str]:
        return [*super().list_modules(), *get_network_class().list_modules()]

    def __init__(self, problem: LinkProblem) -> None:
        super().__init__(problem)
        self.amgcn = get_network_class()(problem)
        self.table = PairTable.from_problem(problem)
        self.trees = PairTrees()
        self.perceptron = PairPerceptron(1)
        self._seconds: dict[str, float] = {}

    @override
    def fit_members(self, supervision: Supervision, progress: ProgressCallback) -> None:
        @contextmanager
        def run_stage(name: str) -> Iterator[None]:
            progress({"stage": name, "done": len(self._seconds), "of": 4})
            start_time = time.perf_counter()
            yield
            self._seconds[name] = round(time.perf_counter() - start_time, 3)

        problem = supervision.problem
        with run_stage("amgcn"):
            self.amgcn.fit_members(supervision, lambda event: None)
            self.history = self.amgcn.history
            self.best_epoch = self.amgcn.best_epoch
        with run_stage("pair features"):
            table, sample = self._build_table(problem, supervision.masks, supervision.rng)
            is_varying = np.ptp(table, axis=0) > 0
            is_varying[0] = True
            self.table.names = np.array(self.table.names)[is_varying].tolist()
            table = table[:, is_varying]
            del supervision.masks
            self.amgcn.get_embedding(problem)
        with run_stage("trees"):
            validation = supervision.validation_sample
            validation_table = self.table.compute_rows(problem, validation.pairs)
            # A large graph has millions of pairs to score, so it gets fewer, stronger trees.
            speed = LARGE_GRAPH_SPEED if len(problem.links) > MAX_HIDDEN_COUNT else 1
            rounds = math.ceil(self.settings.rounds / speed)
            self.trees.fit(table, sample, rounds, speed * TREE_LR, (validation_table, validation))
        with run_stage("perceptron"):
            self._fit_perceptron(table, sample)

    @override
    def refit_members(self, problem: LinkProblem, rng: np.random.Generator) -> None:
        """Fit the trees and the perceptron again, on graphs that are closer to the complete one."""
        if len(problem.links) > MAX_HIDDEN_COUNT:
            return
        mask_count = REFIT_MASK_COUNT if problem.link_times is None else MASK_COUNT
        table, sample = self._build_table(problem, list_masks(problem, mask_count, rng), rng)
        self.trees.fit(table, sample, self.trees.round_count, TREE_LR)
        self._fit_perceptron(table, sample)

    def _fit_perceptron(self, table: NDArray, sample: PairSample) -> None:
        self.perceptron = PairPerceptron(table.shape[1]).to(self.weights.device)
        self.perceptron.fit(table, sample)

    def _build_table(
        self, problem: LinkProblem, masks: list[HiddenLinks], rng: np.random.Generator
    ) -> tuple[NDArray, PairSample]:
        """Sample pairs from each of `masks` of `problem`, and return their features and them."""
        limits = MAX_LINK_COUNT // len(masks), MAX_NEGATIVE_COUNT // len(masks)
        samples = []
        tables = []
        for mask in masks:
            samples.append(sample_pairs(mask, problem.link_set, *limits, rng))
            tables.append(self.table.compute_rows(mask.problem, samples[-1].pairs))
            mask.problem.cache.clear()
        return np.concatenate(tables), PairSample(*map(np.concatenate, zip(*samples, strict=True)))

    @override
    def compute_member_scores(self, problem: LinkProblem, pairs: Index) -> NDArray:
        # The embedding comes first, so that its temporary arrays are freed before the features'.
        network_scores = self.amgcn.compute_member_scores(problem, pairs)
        table = self.table.compute_rows(problem, pairs)
        return np.column_stack(
            [
                self.trees.compute_scores(table),
                self.perceptron.compute_scores(table),
                network_scores,
            ]
        )

    @override
    def build_proposer(self, problem: LinkProblem, count: int) -> Proposer:
        share = np.clip(self.weights[-1].item() / self.weights.sum().item(), 0.25, 0.75)
        embedded_count = math.ceil(share * count)
        propose_nearby = super().build_proposer(problem, max(1, count - embedded_count))
        propose_embedded = self.amgcn.build_proposer(problem, embedded_count)
        return lambda sources: np.concatenate([propose_nearby(sources), propose_embedded(sources)])

    @override
    def summary(self) -> dict[str, Any]:
        weights = (self.weights / self.weights.sum()).tolist()
        members = zip(self.prior_weights, weights, self.member_validation_scores, strict=True)
        return {
            "members": [
                {
                    "name": name,
                    "weight": weight,
                    "seconds": self._seconds[name],
                    "validation": scores,
                }
                for name, weight, scores in members
            ]
        }

    @override
    def restore(self, weights: dict[str, Any]) -> None:
        self.perceptron = PairPerceptron(len(weights["perceptron.unit"])).to(self.weights.device)
        super().restore(weights)

    @override
    def get_extra_state(self) -> dict[str, Any]:
        return self.table.to_dict()

    @override
    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.table = PairTable.from_dict(state)
