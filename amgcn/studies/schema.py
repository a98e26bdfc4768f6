"""The types of a record, which is one stored run of a study. docs/outputs.md has the schema."""

from typing import Any, NotRequired, TypedDict

RECORD_FORMAT = 2
# A job without one of these fields never matches a record that has it.
OPTIONAL_IDENTITY_FIELDS = "noise", "fixed_keys"


class Trial(TypedDict):
    """One evaluation of a hyperparameter search."""

    values: dict[str, Any]  # of the searched keys
    score: float | None  # on the validation nodes; None if training diverged


class Projection(TypedDict):
    """The t-SNE projection of the test nodes' embeddings."""

    points: list[list[float]]  # of shape (n_test_nodes, 2)
    labels: list[int]


class JobIdentity(TypedDict):
    """The fields that distinguish records with equal settings."""

    dataset: str
    labels_per_class: int | None
    seed: int
    # `compare` only.
    split: NotRequired[int]
    trials: NotRequired[int]
    noise: NotRequired[dict[str, float]]  # the levels and the seed; absent without noise
    fixed_keys: NotRequired[list[str]]  # a variant's keys, in a search


class Measurements(TypedDict, total=False):
    """The results of a job. A run of `compare` also has a run's other keys in run.json."""

    seconds: float
    # `reproduce` only. Each selection rule has its epoch and that epoch's scores.
    last: dict[str, float]
    validation: dict[str, float]
    test: dict[str, float]
    attention: dict[str, list[float]]  # percentiles by channel; `compare` stores means instead
    trend: list[list[float]]  # rows of the epoch and each channel's mean attention
    picture: Projection
    # `compare` only.
    accuracy: float
    roc_auc: float
    nodes: dict[str, int]  # the sizes of the split's parts
    best: Trial


class Record(JobIdentity, Measurements):
    """One stored run."""

    format: int
    settings: dict[str, Any]
    checksum: str  # of the dataset
    code: NotRequired[str]  # absent in format 1
    device: str
    versions: dict[str, str]
    time: NotRequired[str]  # absent in format 1
    edits: NotRequired[str]  # only for an edited model
