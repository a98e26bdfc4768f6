"""The choice of the ensemble's members for a dataset: their order and their hyperparameters."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from amgcn.methods.ensemble.deep import Deep
from amgcn.methods.ensemble.forest import Forest
from amgcn.methods.ensemble.label_features import LabelFeatures
from amgcn.methods.ensemble.linear import BlockScales, Linear, Student
from amgcn.methods.ensemble.member import EnsembleMember
from amgcn.methods.ensemble.perceptron import Perceptron
from amgcn.methods.ensemble.plus import Plus
from amgcn.methods.ensemble.ranker import Ranker
from amgcn.methods.ensemble.trees import Trees
from amgcn.tasks import MultiLabel

FEATURE_BOOSTING = Trees(
    "boosting", "features", component_count=64, raw_column_count=128, random_thresholds=False
)

# Numbers of training nodes.
FEW_LABELS_PER_CLASS = 100
TINY_TRAINING_SET = 300
MEDIUM_TRAINING_SET = 4000
LARGE_TRAINING_SET = 20_000
# Numbers of nodes.
SMALL_GRAPH = 20_000
LARGE_GRAPH = 300_000

# Each class or label costs one tree in every round of boosting.
FEW_CLASSES = 10
MAX_BOOSTED_CLASSES = 100
MAX_CROSS_FITTED_SCORES = 2 * 10**6  # nodes × classes


def get_effective_effort(effort: str, node_count: int) -> str:
    """Return `effort`, lowered by one level if `node_count` exceeds `LARGE_GRAPH`."""
    if node_count <= LARGE_GRAPH:
        return effort
    return "default" if effort == "best" else "fast"


def get_deep_batch_size(node_count: int) -> int:
    """Return the deep member's batch size for a graph of `node_count` nodes; 0 is full-batch."""
    return 1024 if node_count > LARGE_GRAPH else 0


def plan_members(features: LabelFeatures, effort: str) -> list[EnsembleMember]:
    """Choose the members for a dataset.

    Parameters
    ----------
    features : LabelFeatures
        The inputs on the training graph.
    effort : {"fast", "default", "best"}
        The trade-off between time and score.

    Returns
    -------
    members : list of EnsembleMember
        In the order of fitting: a member may read the scores of earlier ones.
    """
    # Within a stage, cheap members come first, so that a time limit leaves several.
    stages = [
        [*_plan_cheap_members(features, effort), *_plan_linear_graph_members(features, effort)],
        [*_plan_tree_members(features, effort), *_plan_costly_perceptrons(features)],
    ]
    if effort != "fast":
        stages += _plan_graph_networks(features, effort == "best")
        if _has_few_labels(features) and features.task.is_single_label:
            scales = _filter_blocks(features, features=1, links=1)
            stages.append([Student("student", candidate_blocks=(scales,))])
    return [replace(member, stage=index) for index, stage in enumerate(stages) for member in stage]


def _has_few_labels(features: LabelFeatures) -> bool:
    """Return whether labels are so few that learning from the unlabelled nodes pays."""
    limit = min(FEW_LABELS_PER_CLASS * features.task.score_count, 0.4 * features.inputs.node_count)
    return len(features.labels["nodes"]) <= limit


def _has_many_classes(features: LabelFeatures) -> bool:
    return features.task.is_single_label and features.task.score_count > FEW_CLASSES


def _uses_ranker(features: LabelFeatures) -> bool:
    return _has_many_classes(features) and features.inputs.has_edges


def _uses_stacking(features: LabelFeatures, is_fast: bool) -> bool:
    """Return whether trees read the linear members' scores, which must then be cross-fitted."""
    score_count = features.inputs.node_count * features.task.score_count
    return _uses_ranker(features) or (not is_fast and score_count <= MAX_CROSS_FITTED_SCORES)


def _uses_knn(features: LabelFeatures) -> bool:
    """Return whether to search for neighbours. Many labels on narrow features leave no gain."""
    return features.inputs.is_wide or len(features.labels["nodes"]) <= LARGE_TRAINING_SET


def _filter_blocks(features: LabelFeatures, /, **scales: float) -> BlockScales:
    """Return `scales` without the blocks that the data lacks."""
    absent_names = set()
    if features.inputs.is_featureless:
        absent_names |= {"features", "sizes"}
    if not features.inputs.has_edges:
        absent_names |= {"links", "structure", "around"}
    return {name: scale for name, scale in scales.items() if name not in absent_names}


def _build_linear(
    name: str, effort: str, candidates: list[BlockScales], **fields: Any
) -> EnsembleMember:
    penalties = (5, 0.3, 0.02) if effort == "fast" else Linear.penalties
    return Linear(name, candidate_blocks=tuple(candidates), penalties=penalties, **fields)


def _plan_cheap_members(features: LabelFeatures, effort: str) -> Iterator[EnsembleMember]:
    if features.inputs.is_featureless:
        return
    candidates = [_filter_blocks(features, features=1, sizes=1)]
    if features.inputs.is_count_data and effort != "fast":
        candidates.append(_filter_blocks(features, presence=1, sizes=1))
    cross_fitted = _uses_stacking(features, effort == "fast")
    yield _build_linear(
        "features", effort, candidates, input_scope="features", cross_fitted=cross_fitted
    )
    yield Perceptron("mlp", "features")
    if features.inputs.has_edges:
        yield Perceptron("convolved", blocks=("convolved",))


def _plan_linear_graph_members(features: LabelFeatures, effort: str) -> Iterator[EnsembleMember]:
    if not features.inputs.has_edges:
        return
    is_fast = effort == "fast"
    filter_blocks = partial(_filter_blocks, features)
    candidates = [filter_blocks(features=1, links=1, structure=1, around=1, sizes=1)]
    if not is_fast:
        candidates.append(
            filter_blocks(features=1, links=1)
            if _has_few_labels(features)
            else filter_blocks(features=0.4, links=1, structure=0.4, around=0.4, sizes=0.4)
        )
    yield _build_linear(
        "linear", effort, candidates, cross_fitted=_uses_stacking(features, is_fast)
    )
    graph_scales = filter_blocks(structure=1, shares=1) | ({} if is_fast else {"links": 1})
    yield _build_linear("graph", effort, [graph_scales], input_scope="graph")
    yield _build_linear("smoothed", effort, [{"smoothed": 1}])


def _plan_tree_members(features: LabelFeatures, effort: str) -> Iterator[EnsembleMember]:
    inputs = features.inputs
    train_count = len(features.labels["nodes"])
    is_fast = effort == "fast"
    is_best = effort == "best"
    stacked_members = ("features", "linear") if _uses_stacking(features, is_fast) else ()
    reads_knn_labels = inputs.has_edges and not is_fast and _uses_knn(features)
    is_cheap = inputs.node_count <= SMALL_GRAPH and not is_fast and not _has_few_labels(features)
    can_boost = features.task.score_count <= MAX_BOOSTED_CLASSES

    if _uses_ranker(features):
        yield Ranker(
            "ranker",
            repeats=3 if is_cheap else 1,
            stacked_members=stacked_members,
            lr=0.2 if is_fast else Ranker.lr,
            reads_knn_labels=reads_knn_labels,
        )
    elif is_fast:
        if can_boost and (train_count > 20 * features.task.score_count or not inputs.is_wide):
            yield Trees("trees", lr=0.3, component_count=16)
    elif can_boost and inputs.has_edges:
        trees = Trees(
            "trees",
            repeats=3 if is_cheap and features.task.score_count <= FEW_CLASSES else 1,
            stacked_members=stacked_members,
            lr=0.04 if is_best else 0.1,
            reads_knn_labels=reads_knn_labels,
        )
        # Boosting each of several labels from its prior is slow, and weak on rare labels.
        if not (stacked_members and isinstance(features.task, MultiLabel)):
            yield trees
        if stacked_members:
            yield replace(trees, name="correction", base_member="linear")

    suits_boosting = not inputs.is_wide or not (inputs.has_edges or is_fast)
    if can_boost and suits_boosting and not inputs.is_featureless:
        is_quick = is_fast or (_has_many_classes(features) and not is_best)
        yield replace(FEATURE_BOOSTING, lr=0.3, rounds=200) if is_quick else FEATURE_BOOSTING
    if not is_fast and train_count <= MEDIUM_TRAINING_SET * (4 if is_best else 1):
        yield Forest(
            "forest",
            stacked_members=stacked_members,
            component_count=16,
            reads_knn_labels=reads_knn_labels,
            trees=500 if is_best else min(400, 600_000 // train_count),
        )


def _plan_costly_perceptrons(features: LabelFeatures) -> Iterator[EnsembleMember]:
    inputs = features.inputs
    knn_blocks = ("knn",) if _uses_knn(features) else ()
    if inputs.is_featureless:
        yield Perceptron("knn", "graph", blocks=("knn",))
        return
    if knn_blocks:
        yield Perceptron("knn", "features", blocks=knn_blocks)
    if inputs.has_edges:
        yield Perceptron("joint", blocks=("features", *knn_blocks, "neighbours", "convolved"))


def _plan_graph_networks(features: LabelFeatures, is_best: bool) -> list[list[EnsembleMember]]:
    """Return two stages of networks."""
    inputs = features.inputs
    train_count = len(features.labels["nodes"])
    repeats = 3 if is_best else 1
    first_stage: list[EnsembleMember] = []
    second_stage: list[EnsembleMember] = []
    if inputs.has_edges:
        deep = Deep("deep", repeats=repeats, batch_size=get_deep_batch_size(inputs.node_count))
        if train_count <= MEDIUM_TRAINING_SET:
            deep = replace(deep, layers=2, dropout=0.5, epochs=80)
        first_stage.append(deep)
    if inputs.has_edges and inputs.node_count <= LARGE_GRAPH:
        deeper = Deep(
            "deeper",
            repeats=repeats,
            prerequisite="deep",
            prerequisite_loss_ratio=1.05 if is_best else 1.0,
            layers=8,
            hidden_size=32,
            dropout=0.1,
            epochs=300,
            input_label_fraction=0.8,
        )
        second_stage.append(deeper)
    if is_best or _has_few_labels(features) or train_count <= TINY_TRAINING_SET:
        first_stage.append(Plus("amgcn-plus", repeats=repeats))
    return [first_stage, second_stage]
