"""In-memory upgrades of the files of earlier releases to the current formats.

tests/stored/ holds files of each released format. String keys in this module are those of the
stored files, and never change with the Python names.
"""

import ast
import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amgcn.artifacts.identity import Sketch, hash_rows
from amgcn.methods.registry import digest_user_code, get_method_class
from amgcn.methods.user_code import is_user_code
from amgcn.runtime.arrays import Index, Matrix
from amgcn.runtime.code_digest import (
    DocumentationRemover,
    collect_modules,
    digest_modules,
    get_source,
)

MODEL_FORMAT = 3
SEARCH_FORMAT = 2

# The settings of `auto`'s AM-GCN+ member, which format 2 read from an ini file and did not store.
FORMAT_2_PLUS_SETTINGS = {
    "epochs": 120,
    "lr": 0.01,
    "weight_decay": 5e-4,
    "nhid1": 64,
    "dropout": 0.5,
    "column_dropout": 0.5,
    "node_dropout": 0.5,
    "hops": 4,
    "k": 15,
    "knn": "paper",
    "knn_metric": "auto",
    "knn_search": "auto",
    "normalization": "row",
    "latent": 32,
    "latent_input": 1.0,
    "links": True,
    "skill_power": 0.5,
    "label_smoothing": 0.1,
    "self_training": 1.0,
    "temperature": 0.6,
    "prior_strength": 0.5,
    "doubt": 0.0,
}
# The modules whose imports release 2.0 left out of a code digest, under their names at that time.
FORMAT_2_SKIPPED_MODULES = (
    "amgcn.settings",
    "amgcn.support",
    "amgcn.data.load",
    "amgcn.data.splits",
)
FORMAT_2_SOURCES = {
    f"amgcn.{name}": Path(__file__).with_name("format2") / f"{name}.txt"
    for name in ("layers", "models")
}


def migrate_model(stored: dict[str, Any], model: Any) -> None:
    """Upgrade the contents of a model.pt in place.

    Parameters
    ----------
    stored : dict
        The contents, including `format`.
    model : str or type
        The model that the weights belong to.
    """
    if stored["format"] < 2:  # one set of weights, for uncalibrated classification
        fitted = {
            "seed": stored["settings"]["seed"],
            "task": {"classes": stored["classes"]},
            "weights": stored.pop("weights"),
        }
        stored.update(task="classification", members=[fitted])
    _add_missing_keys(stored)
    if stored["format"] < 3:
        stored["edits"] = _migrate_code_digest(stored["edits"], model)
        if schema := stored["schema"]:  # format 2 stored each node's projections and degrees
            schema["feature_sketch"] = Sketch.fit(schema.pop("sketch").numpy()).to_dict()
            schema["degree_sketch"] = Sketch.fit(np.log1p(schema.pop("degrees").numpy())).to_dict()
        for fitted in stored["members"]:
            _migrate_weights(fitted["weights"], model, has_schema=bool(schema))


def _add_missing_keys(stored: dict[str, Any]) -> None:
    """Add the keys that `stored` predates, with the values that reproduce its predictions."""
    stored.update({"edits": None, "class_values": None, "schema": None, **stored})
    stored["preparation"] = {
        # Added in format 2.
        "kinds": {},
        "bends": [],
        "flagged": [],
        "words": {},
        "unitless": False,
        "degrees": [],
        # Added in format 3.
        "count_columns": None,
        "offsets": [],
        "constant_columns": [],
        "weight_units": {},
        "indicator_scale": 1.0,
        "count_norm": 1.0,
        **stored["preparation"],
    }
    if schema := stored["schema"]:
        stored["schema"] = {"groups": None, "row_set_digest": None, "row_order": None, **schema}
    for fitted in stored["members"]:
        fitted.setdefault("test_rows", None)
        fitted["task"] = {
            "scale": 1.0,
            "shift": 0.0,
            "class_weights": None,
            "positive": None,
            "thresholds": {},
            **fitted["task"],
        }


def _migrate_weights(weights: dict[str, Any], model: Any, has_schema: bool) -> None:
    """Add the statistics that format 2 refitted on each graph. Empty or 0 means "refit"."""
    if model == "chebnet":
        weights["lambda_max"] = torch.zeros(())
    elif model == "amgcn-plus":
        weights.update(link_idf=torch.empty(0), latent_mean=torch.empty(0))
        if has_schema:  # which matches the nodes, so their hashes are not needed
            del weights["known"]
    elif model in ("auto", "deep", "trees", "boosting"):
        ensemble = weights["_extra_state"]
        ensemble["memory"]["recentres structure"] = True
        ensemble["labels"]["prior"] = ensemble["labels"]["targets"].mean(dim=0)
        ensemble["new_graph_fusion"] = None
        if model == "boosting" or not ensemble["memory"]["linked"]:  # no label features
            del ensemble["labels"]["targets"]
        for member in ensemble["channels"]:
            if member["kind"] == "Plus":
                member["setting"]["settings"] = FORMAT_2_PLUS_SETTINGS
                for state in member["states"]:
                    _migrate_weights(state, "amgcn-plus", has_schema)


def remove_node_values(weights: dict[str, Any]) -> dict[str, Any]:
    """Return `weights` without the per-node values that earlier formats derived from features.

    These are the row hashes of AM-GCN+ and the out-of-fold scores of `auto`'s linear members.
    """
    if "link_weight" in weights:
        return _omit_key(weights, "known")
    ensemble = weights.get("_extra_state")
    if not (isinstance(ensemble, dict) and "new_graph_fusion" in ensemble):
        return weights
    members = [
        member | {"states": [_omit_key(state, "unseen") for state in member["states"]]}
        for member in ensemble["channels"]
    ]
    return weights | {"_extra_state": ensemble | {"channels": members}}


def _omit_key(mapping: dict[str, Any], omitted_key: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key != omitted_key}


def match_by_row_hashes(features: Matrix, row_hashes: Tensor) -> Index:
    """Match nodes to the training graph of an AM-GCN+ model of format 1.

    Parameters
    ----------
    features : matrix of shape (n_nodes, n_features)
        The prepared features of the new data.
    row_hashes : Tensor of shape (n_training_nodes,)
        The stored `hash_rows` of the training features.

    Returns
    -------
    ndarray of shape (n_nodes,)
        Each node's training row, or -1. Unless the order is unchanged, only unique rows match.
    """
    hashes = hash_rows(features)
    training_hashes = row_hashes.numpy()
    rows = np.full(len(hashes), -1)
    if np.array_equal(hashes[: len(row_hashes)], training_hashes):  # new nodes may be appended
        rows[: len(row_hashes)] = np.arange(len(row_hashes))
        return rows
    training_row_by_hash = _index_unique_values(training_hashes)
    for row_hash, row in _index_unique_values(hashes).items():
        rows[row] = training_row_by_hash.get(row_hash, -1)
    return rows


def _index_unique_values(values: Index) -> dict[int, int]:
    """Map each value that occurs exactly once in `values` to its index."""
    distinct, indices, counts = np.unique(values, return_index=True, return_counts=True)
    return dict(zip(distinct[counts == 1].tolist(), indices[counts == 1].tolist(), strict=True))


def migrate_search(stored: dict[str, Any], model: Any) -> None:
    """Upgrade `stored`, the contents of a trials.json for `model`, in place."""
    if stored["format"] < 2:
        stored["edits"] = _migrate_code_digest(stored.get("edits"), model)


def _migrate_code_digest(digest: str | None, model: Any) -> str | None:
    """Return the current digest of the code for which release 2.0 stored `digest`.

    That release hashed layers.py and models.py together with the user's files, so its digest is
    recomputed with its versions of those two. If the code differs, `digest` is returned.
    """
    if digest is None:
        return None
    modules = collect_modules(get_method_class(model).list_modules())
    editable_modules = [module for module in modules if module.__name__ in FORMAT_2_SOURCES]
    user_modules = [module for module in modules if not module.__name__.startswith("amgcn.")]
    sources = [FORMAT_2_SOURCES[module.__name__].read_text("utf-8") for module in editable_modules]
    sources += map(get_source, user_modules)
    if digest in (_digest_as_format_2(sources, is_python_3_15) for is_python_3_15 in (False, True)):
        return digest_modules(user_modules) if user_modules else None
    # An edited file has since been merged with the upgrade, so its former text is unknown.
    return digest_user_code(model) if any(map(is_user_code, editable_modules)) else digest


def _digest_as_format_2(sources: list[str], is_python_3_15: bool) -> str:
    """Compute release 2.0's digest of `sources`, which depended on the Python version."""

    def flatten_node(node: object) -> list[object]:
        if isinstance(node, list):
            return [flatten_node(item) for item in node]
        if not isinstance(node, ast.AST):
            return [node]
        fields = dict(ast.iter_fields(node))
        if isinstance(node, ast.Import | ast.ImportFrom):
            fields["is_lazy"] = fields.get("is_lazy", 0) if is_python_3_15 else None
        children = [
            [name, flatten_node(value)] for name, value in fields.items() if value not in (None, [])
        ]
        return [type(node).__name__, *children]

    remover = DocumentationRemover(FORMAT_2_SKIPPED_MODULES)
    texts = sorted(repr(flatten_node(remover.visit(ast.parse(source)))) for source in sources)
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:12]
