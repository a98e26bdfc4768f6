"""Loading of a dataset with the splits that an epoch selection rule requires."""

import logging

from amgcn.data.dataset import Dataset, Split
from amgcn.data.loading import load_dataset
from amgcn.data.splits import ensure_validation
from amgcn.data.time_splits import describe_random_split, find_time_column
from amgcn.runtime.diagnostics import collect_messages
from amgcn.runtime.errors import InputError
from amgcn.settings.keys import Settings
from amgcn.settings.source import DataSource

logger = logging.getLogger(__name__)


def load_training_data(
    source: DataSource, settings: Settings, data_dir: str | None = None
) -> Dataset:
    """Load `source` with the kNN file and the validation nodes that `settings` requires."""
    return load_dataset_for_rule(source, data_dir, settings.stored_k, settings.select)


def load_dataset_for_rule(
    source: DataSource, data_dir: str | None, stored_k: int | None, select: str
) -> Dataset:
    """Load a dataset whose splits suit an epoch selection rule.

    Parameters
    ----------
    source : DataSource
        The location and format of the data.
    data_dir : str or None
        The directory of the named datasets. None selects the default.
    stored_k : int or None
        The k of the stored kNN file to read, if any.
    select : str
        With "validation", every split gets validation nodes. With "auto", a split gets them only
        if its training set stays intact.
    """
    dataset = load_dataset(source, data_dir, stored_k, select == "validation")
    if select == "auto":
        dataset.splits = [
            _validate_on_unused_nodes(dataset, split, source.split_seed) for split in dataset.splits
        ]
    if dataset.has_drawn_splits and (column := find_time_column(dataset)):
        logger.info(describe_random_split(column))
    return dataset


def _validate_on_unused_nodes(dataset: Dataset, split: Split, seed: int) -> Split:
    """Return `split` with a validation set, unless that would take nodes from its training set."""
    try:
        with collect_messages(propagate=False):
            candidate = ensure_validation(dataset, split, seed)
    except InputError:
        return split
    return candidate if len(candidate.train) == len(split.train) else split
