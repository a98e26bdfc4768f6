"""The [Model_Setup] keys that several methods share, and `Settings`, which holds their values.

A method lists the keys that it reads in its `options`. The defaults in this module are the
behaviour of the authors' released code; the ini files under config/ override them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from amgcn.runtime.errors import InputError
from amgcn.settings.kinds import Choice, Flag, Key, Number, Proportion, Whole, parse_values

type SelectionRule = Literal["last", "validation", "test"]

SELECTION_RULES: tuple[SelectionRule, ...] = "last", "validation", "test"
SEED_KEYS: dict[str, Key] = {
    "seed": Whole(123, "random seed of the first run", minimum=0),
    "no_seed": Flag(False, "ignore `seed`, and generate and report a random one"),
    "no_cuda": Flag(False, "make `--device auto` select the CPU"),
}
PROTOCOL_KEYS: dict[str, Key] = {
    "features": Choice(
        "raw",
        "feature preprocessing. `auto` [transforms](your-data.md#preparation) each column by its "
        "type. `rows` and `tfidf` do the same, but convert word counts to rows that sum to 1, or "
        "to L2-normalised TF-IDF rows",
        ("auto", "rows", "tfidf"),
    ),
    "preparation": Choice(
        "plain",
        "`robust` also applies a log or asinh transform to heavy-tailed columns, adds "
        "missing-value indicators, vectorises free text, and divides edge weights by their median",
        ("robust",),
    ),
    "select": Choice(
        "auto",
        "the rule that selects the epoch to report and save; the later epoch wins a tie. `auto` is "
        "`validation` if that removes no node from the training set, and otherwise `last`. Scores "
        "under `test` are optimistic, and are marked as such",
        SELECTION_RULES,
    ),
    "metric": Choice(
        "accuracy",
        "the validation metric that selects the epoch. `auto` is `f1_and_precision` (the mean of "
        "macro-F1 and average precision) for classification, `average_precision` for multi-label "
        "data, and `r2` for regression",
        ("macro_f1", "average_precision", "f1_and_precision", "roc_auc", "r2", "auto"),
    ),
    "class_balance": Number(
        0.0,
        "exponent of the class weights: a class has weight (class size)^−`class_balance` in the "
        "loss",
        maximum=1,
    ),
    "calibration": Choice(
        "temperature",
        "how [probabilities](tasks.md#probabilities) are calibrated on the validation nodes. Only "
        "`full` can change a predicted class",
        ("full", "none"),
    ),
    "positive": Key("", "the positive class of a binary task (`--positive`)"),
    "clusters": Whole(
        "auto",
        "the number of clusters (`--clusters`). `auto` [selects it](clustering.md#the-number-of-"
        "clusters) from the data",
        minimum=2,
    ),
    "threshold": Number(
        "auto",
        "the probability above which the positive class, or a label, is predicted. `auto` is 0.5 "
        "or, for a rare class or label, the threshold that [maximises validation "
        "F1](tasks.md#probabilities)",
        maximum=1,
    ),
}
OPTIMISER_KEYS: dict[str, Key] = {
    "epochs": Whole(200, "maximum number of passes over the training nodes"),
    "lr": Number(0.005, "learning rate of Adam", excluded=0),
    "weight_decay": Number(5e-4, "L2 penalty on all weights"),
    "patience": Whole(
        0,
        "stop after this many epochs without improvement on the validation nodes; 0 disables "
        "early stopping",
        minimum=0,
    ),
}
BATCH_KEYS: dict[str, Key] = {
    "batch_size": Whole(
        "auto", "training nodes per [mini-batch](large-graphs.md); 0 is full-batch", minimum=0
    ),
    "neighbours": Whole(
        32,
        "maximum number of neighbours sampled per node in mini-batch training; 0 keeps all",
        minimum=0,
    ),
}
WIDTH_KEYS: dict[str, Key] = {"nhid1": Whole(256, "output size of the first layer")}
HIDDEN_LAYER_KEYS: dict[str, Key] = WIDTH_KEYS | {
    "dropout": Proportion(0.5, "dropout rate after the first layer")
}
NORMALIZATION_KEYS: dict[str, Key] = {
    "normalization": Choice(
        "row",
        "normalisation of the adjacency matrix. `row` is D⁻¹(A + I), and `symmetric` is "
        "D^−½ (A + I) D^−½",
        ("symmetric",),
    )
}
KNN_KEYS: dict[str, Key] = {
    "k": Whole(7, "number of nearest neighbours per node in the feature graph"),
    "knn": Choice(
        "stored",
        "source of the feature graph. `stored` reads `featuregraph_path`, if it is set. `paper` "
        "links each node i to each of its nearest neighbours j, and `released` only to those with "
        "i < j",
        ("paper", "released"),
    ),
    "knn_metric": Choice(
        "cosine",
        "similarity measure of the kNN search. `auto` is `heat` for up to four feature columns, "
        "and otherwise `cosine`",
        ("heat", "auto"),
    ),
    "knn_search": Choice(
        "auto",
        "kNN search algorithm. `auto` is approximate on [large "
        "graphs](large-graphs.md#the-knn-graph)",
        ("exact", "approximate"),
    ),
}


@dataclass(frozen=True)
class Settings:
    """A model and the values of its keys, which are readable as attributes.

    Parameters
    ----------
    model : str or type
        A registered name, ``FILE.py:CLASS`` with an absolute path, or a class.
    keys : mapping of str to Key
        The keys that the model reads, by name.
    values : mapping of str to object
        The parsed values, by key name.
    explicit_keys : frozenset of str
        The keys that were set after the defaults, and that are therefore not adapted to the data.
    """

    model: Any
    keys: Mapping[str, Key]
    values: Mapping[str, Any]
    explicit_keys: frozenset[str] = field(default=frozenset(), compare=False)

    def __getattr__(self, name: str) -> Any:
        # While an instance is unpickled it has no `values`, and `self.values` would recurse.
        if name not in vars(self).get("values", ()):
            raise AttributeError(f"{name} is not a key in this model's options")
        return self.values[name]

    @property
    def name(self) -> str:
        """The model's name in results."""
        return get_model_name(self.model)

    @property
    def stored_k(self) -> int | None:
        """The k of the stored kNN file that the model reads, or None if it reads none."""
        return self.k if self.values.get("knn") == "stored" else None

    def with_values(self, values: Mapping[str, Any], origin: str = "") -> Self:
        """Return a copy updated with `values`, strings or typed. `origin` prefixes errors."""
        parsed = parse_values(self.keys, values, origin)
        return replace(
            self, values={**self.values, **parsed}, explicit_keys=self.explicit_keys.union(parsed)
        )

    def with_stored_values(self, stored_values: Mapping[str, Any], origin: str = "") -> Self:
        """Return a copy with the `stored_values` that were read from the file `origin`.

        A key that was added after the file was written takes its default.
        """
        if not isinstance(stored_values, Mapping):
            raise InputError(f"{origin} is damaged, or was not written by AM-GCN")
        values = {name: stored_values.get(name, key.default) for name, key in self.keys.items()}
        return self.with_values(values, origin)

    def to_dict(self) -> dict[str, Any]:
        """Return the model's name and every value that affects a result, except the seed."""
        values = {name: value for name, value in self.values.items() if name not in SEED_KEYS}
        return {"model": self.name} | values


def get_model_name(model: Any) -> str:
    """Return the name of `model` in results, without a directory, so that it is portable."""
    if isinstance(model, type):
        return f"{model.__module__}:{model.__name__}"
    return model.replace("\\", "/").rpartition("/")[2]
