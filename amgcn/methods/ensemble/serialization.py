"""The form in which model.pt stores the ensemble's members and fusions.

The strings in this module are the file format. They stay the same when a class or a field is
renamed; changing one requires a migration in `amgcn.artifacts.migrations`.
"""

from typing import Any

import torch

from amgcn.methods.ensemble.consistent import Consistent
from amgcn.methods.ensemble.deep import Deep
from amgcn.methods.ensemble.forest import Forest
from amgcn.methods.ensemble.fusion import Fusion
from amgcn.methods.ensemble.linear import Linear, Student
from amgcn.methods.ensemble.member import EnsembleMember, State
from amgcn.methods.ensemble.perceptron import Perceptron
from amgcn.methods.ensemble.plus import Plus
from amgcn.methods.ensemble.ranker import Ranker
from amgcn.methods.ensemble.trees import Trees

# Each of these tables maps a stored key to the field that it holds.
COMMON_FIELDS = {
    "name": "name",
    "sees": "input_scope",
    "stage": "stage",
    "repeats": "repeats",
    "after": "prerequisite",
    "within": "prerequisite_loss_ratio",
    "hints": "stacked_members",
}
LINEAR_FIELDS = COMMON_FIELDS | {
    "choices": "candidate_blocks",
    "penalties": "penalties",
    "cross_fitted": "cross_fitted",
}
TABULAR_FIELDS = COMMON_FIELDS | {
    "directions": "component_count",
    "picks": "raw_column_count",
    "knn_labels": "reads_knn_labels",
}
TREES_FIELDS = TABULAR_FIELDS | {
    "rounds": "rounds",
    "rate": "lr",
    "leaves": "max_leaves",
    "column_share": "column_fraction",
    "random_cuts": "random_thresholds",
    "base": "base_member",
}
FOREST_FIELDS = TABULAR_FIELDS | {
    "trees": "trees",
    "leaf": "min_leaf_size",
    "column_share": "column_fraction",
}
PERCEPTRON_FIELDS = COMMON_FIELDS | {
    "blocks": "blocks",
    "width": "hidden_size",
    "dropout": "dropout",
    "steps": "steps",
    "lr": "lr",
    "weight_decay": "weight_decay",
}
RANKER_FIELDS = COMMON_FIELDS | {
    "candidates": "candidate_count",
    "rounds": "rounds",
    "rate": "lr",
    "knn_labels": "reads_knn_labels",
}
DEEP_FIELDS = COMMON_FIELDS | {
    "layers": "layers",
    "width": "hidden_size",
    "dropout": "dropout",
    "epochs": "epochs",
    "lr": "lr",
    "shown": "input_label_fraction",
    "batch_size": "batch_size",
    "neighbours": "neighbours",
}

# The class and the fields of each stored kind.
MEMBER_KINDS: dict[str, tuple[type[EnsembleMember], dict[str, str]]] = {
    "Linear": (Linear, LINEAR_FIELDS),
    "Student": (Student, LINEAR_FIELDS),
    "Trees": (Trees, TREES_FIELDS),
    "Ranker": (Ranker, RANKER_FIELDS),
    "Forest": (Forest, FOREST_FIELDS),
    "Perceptron": (Perceptron, PERCEPTRON_FIELDS),
    "Deep": (Deep, DEEP_FIELDS),
    "Plus": (Plus, COMMON_FIELDS | {"settings": "settings"}),
    "Consistent": (Consistent, COMMON_FIELDS | {"hops": "hops", "length": "row_norm"}),
}
KINDS_BY_CLASS = {member_class: kind for kind, (member_class, _) in MEMBER_KINDS.items()}


def serialize_member(member: EnsembleMember, states: list[State]) -> State:
    """Return the stored form of `member` and the `states` of its fits."""
    kind = KINDS_BY_CLASS[type(member)]
    _, fields = MEMBER_KINDS[kind]
    setting = {key: getattr(member, field) for key, field in fields.items()}
    return {"kind": kind, "setting": setting, "states": states}


def deserialize_member(stored: State) -> tuple[EnsembleMember, list[State]]:
    """Return the member and the states in `stored`, a result of `serialize_member`."""
    member_class, fields = MEMBER_KINDS[stored["kind"]]
    # A field that is newer than the file keeps its default.
    setting = stored["setting"]
    member = member_class(**{fields[key]: setting[key] for key in fields.keys() & setting})
    return member, stored["states"]


def serialize_fusion(fusion: Fusion) -> State:
    """Return the stored form of `fusion`."""
    return {"weights": fusion.weights, "factors": fusion.coefficients, "shift": fusion.bias}


def deserialize_fusion(stored: State) -> Fusion:
    """Return the fusion in `stored`, a result of `serialize_fusion`."""
    return Fusion(weights=stored["weights"], coefficients=stored["factors"], bias=stored["shift"])


def move_tensors(value: Any, device: torch.device | str) -> Any:
    """Return a copy of the nested dicts, lists and tuples in `value`, with tensors on `device`."""
    if isinstance(value, dict):
        return {key: move_tensors(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(move_tensors(item, device) for item in value)
    return value.to(device) if isinstance(value, torch.Tensor) else value
