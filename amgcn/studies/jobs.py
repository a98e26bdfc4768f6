"""`Job`: one run that a study requires, and the record that it produces."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from amgcn.data import catalog
from amgcn.data.links.dataset import LinkDataset
from amgcn.data.links.loading import load_link_dataset
from amgcn.methods.registry import get_method_class
from amgcn.runtime.code_digest import collect_modules, digest_modules
from amgcn.settings.keys import Settings
from amgcn.settings.source import DataSource
from amgcn.studies.schema import (
    OPTIONAL_IDENTITY_FIELDS,
    RECORD_FORMAT,
    JobIdentity,
    Measurements,
    Record,
)
from amgcn.training.document import get_timestamp, get_versions
from amgcn.training.edits import digest_edits
from amgcn.training.experiment import Experiment, PreparedData
from amgcn.training.link_experiment import LinkExperiment
from amgcn.training.loading import load_dataset_for_rule

type LoadedData = tuple[Any, str, dict[str, PreparedData]]  # The first is a Dataset or LinkDataset.


@dataclass(frozen=True, eq=False)
class Job:
    """One run of a study. Subclasses implement `measure_experiment`.

    Jobs with the same `key` share a record, whichever study requests them.

    Parameters
    ----------
    dataset : str
        The dataset's name in records.
    settings : Settings
        The model and the values of its keys.
    source : DataSource
        Where to read the dataset.
    """

    dataset: str
    settings: Settings
    source: DataSource

    @property
    def method(self) -> str:
        """The model's name."""
        return self.settings.name

    @property
    def identity(self) -> JobIdentity:
        """The fields that distinguish the job's record from others with equal settings."""
        return JobIdentity(
            dataset=self.dataset,
            labels_per_class=self.source.labels_per_class,
            seed=self.settings.seed,
        )

    @property
    def key(self) -> str:
        """A string that is equal for jobs that produce the same record."""
        return json.dumps([self.identity, self.settings.to_dict()], sort_keys=True)

    @property
    def code_digest(self) -> str:
        """The digest of the method's code, the training loop's, and all that they import."""
        return _digest_code(tuple(self.list_modules()))

    def list_modules(self) -> list[str]:
        """Return the names of the modules that the result depends on, besides `Experiment`."""
        task = self.source.task if self.source.task in ("clustering", LinkDataset.task) else None
        return list(get_method_class(self.settings.model, task).list_modules())

    def __str__(self) -> str:
        return f"{self.method} on {self.dataset}, seed {self.settings.seed}"

    def matches_record(self, record: Record) -> bool:
        """Return whether `record` has the job's identity and settings.

        A key that was added after the record was written counts as having its default.
        """
        identity = {**dict.fromkeys(OPTIONAL_IDENTITY_FIELDS), **self.identity}
        if any(record.get(name) != value for name, value in identity.items()):
            return False
        defaults = {name: key.default for name, key in self.settings.keys.items()}
        stored_values = defaults | record["settings"]
        return self.settings.to_dict().items() <= stored_values.items()

    def load_data(self, data_dir: str | None) -> LoadedData:
        """Load the dataset from `data_dir`, or from the cache that a process's jobs share.

        Returns
        -------
        dataset : Dataset
        checksum : str
        prepared_data : dict of str to PreparedData
            The cache of the dataset's preprocessed forms, for `Experiment`.
        """
        return _load_data(self.source, data_dir, self.settings.stored_k, self.settings.select)

    def get_checksum(self, data_dir: str | None) -> str:
        """Return the checksum of the dataset in `data_dir`. It outlives the cached data."""
        return _get_checksum(self.source, data_dir, self.settings.stored_k, self.settings.select)

    def build_experiment(self, data_dir: str | None, device: str) -> Any:
        """Return the job's `Experiment` or `LinkExperiment`, on the data in `data_dir`."""
        dataset, _, prepared_data = self.load_data(data_dir)
        experiment_class = LinkExperiment if isinstance(dataset, LinkDataset) else Experiment
        return experiment_class(dataset, self.settings, device, prepared_data)

    def measure_experiment(self, experiment: Experiment) -> Measurements:
        """Run `experiment`, and return the results to store."""
        raise NotImplementedError

    def compute_record(self, data_dir: str | None, device: str) -> Record:
        """Run the job on `device` with the data in `data_dir`, and return its record."""
        _, checksum, _ = self.load_data(data_dir)
        experiment = self.build_experiment(data_dir, device)
        measurements = self.measure_experiment(experiment)
        record: Record = {
            "format": RECORD_FORMAT,
            **self.identity,
            "settings": self.settings.to_dict(),
            "checksum": checksum,
            "code": self.code_digest,
            "device": str(experiment.device),
            "versions": get_versions(),
            "time": get_timestamp(),
        }
        if edits := digest_edits(self.method, self.source.task):
            record["edits"] = edits
        return {**record, **measurements}


@cache
def _digest_code(module_names: tuple[str, ...]) -> str:
    return digest_modules(collect_modules([*module_names, Experiment.__module__]))


def _load_data(
    source: DataSource, data_dir: str | None, stored_k: int | None, select: str
) -> LoadedData:
    # The label rates of a paper dataset share a loader, since one batch of jobs may have them all.
    load = _get_loader(catalog.get_paper_name(source.dataset) or source)
    return load(source, data_dir, stored_k, select)


@lru_cache(maxsize=1)
def _get_loader(dataset_key: str | DataSource) -> Callable[..., LoadedData]:
    """Return a caching loader. A new `dataset_key` frees the previous dataset before it loads."""
    return lru_cache(maxsize=3)(_read_data)


def _read_data(
    source: DataSource, data_dir: str | None, stored_k: int | None, select: str
) -> LoadedData:
    dataset = (
        load_link_dataset(source, data_dir)
        if source.task == LinkDataset.task
        else load_dataset_for_rule(source, data_dir, stored_k, select)
    )
    return dataset, dataset.compute_checksum(), {}


@cache
def _get_checksum(
    source: DataSource, data_dir: str | None, stored_k: int | None, select: str
) -> str:
    return _load_data(source, data_dir, stored_k, select)[1]


def clear_data_cache() -> None:
    """Discard the datasets and checksums that this process has loaded for jobs."""
    _get_loader.cache_clear()
    _get_checksum.cache_clear()
