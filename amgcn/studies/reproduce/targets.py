"""The jobs of each target, which is a table or figure that `amgcn reproduce` produces."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product, starmap
from pathlib import Path
from typing import Any, NamedTuple, override

import numpy as np

from amgcn.configuration.resolution import filter_model_keys, resolve_settings
from amgcn.data import catalog
from amgcn.methods import METHODS
from amgcn.methods.registry import get_method_class, is_custom_model
from amgcn.runtime.files import CONFIG_DIRECTORY
from amgcn.settings.keys import SELECTION_RULES
from amgcn.studies.jobs import Job
from amgcn.studies.schema import Measurements, Projection, Record
from amgcn.training.experiment import Experiment

MAX_TREND_POINTS = 40
ATTENTION_PERCENTILES = 5, 25, 50, 75, 95
# The released settings for ACM and UAI2010 have no disparity term. Its ablation there uses the
# beta of Citeseer, which is a graph of similar size.
FALLBACK_BETA = 5e-10
SWEEP_VALUES: dict[str, tuple[float, ...]] = {
    "theta": (0, 1e-3, 1e-1, 1e1, 1e3),
    "beta": (0, 5e-10, 5e-8, 5e-6, 5e-4),
    "k": (2, 3, 5, 7, 9),
}
PLUS_ABLATIONS: dict[str, dict[str, Any]] = {
    "no self-training": {"self_training": 0},
    "no class prior": {"prior_strength": 0},
    "no links channel": {"links": False},
    "no skill weights": {"skill_power": 0},
    "no latent input": {"latent_input": 0},
    "no latent input or kNN": {"latent": 0},
    "no column dropout": {"column_dropout": 0},
    "no node dropout": {"node_dropout": 0},
    "no label smoothing": {"label_smoothing": 0},
    "no TF-IDF": {"features": "raw"},
}


class RunSpec(NamedTuple):
    """The keys that differ between the runs of a target."""

    dataset: str
    labels_per_class: int
    model: str
    seed: int


@dataclass(frozen=True, eq=False)
class PaperJob(Job):
    """One training run, scored under every selection rule.

    Parameters
    ----------
    variant : str
        The name of the ablation or sweep value, if any.
    with_projection : bool
        Whether to store a t-SNE projection of the test nodes' embeddings.
    """

    variant: str = ""
    with_projection: bool = False

    @property
    @override
    def key(self) -> str:
        return f"{super().key} {self.with_projection}"

    @override
    def matches_record(self, record: Record) -> bool:
        return (
            all(rule in record for rule in SELECTION_RULES)
            and ("picture" in record) == self.with_projection
            and super().matches_record(record)
        )

    @override
    def measure_experiment(self, experiment: Experiment) -> Measurements:
        run = experiment.run()
        measurements = Measurements(
            last=run.get_outcome("last"),
            validation=run.get_outcome("validation"),
            test=run.get_outcome("test"),
            seconds=round(run.seconds, 2),
        )
        if attention := run.prediction.attention:
            measurements["attention"] = {
                channel: np.percentile(weights, ATTENTION_PERCENTILES).tolist()
                for channel, weights in attention.items()
            }
        if attention and is_amgcn(self.method):
            stride = math.ceil(len(run.history) / MAX_TREND_POINTS)
            measurements["trend"] = [
                [entry["epoch"], *entry["attention"]] for entry in run.history[::stride]
            ]
        if self.with_projection:
            from sklearn.manifold import TSNE

            points = TSNE(random_state=0).fit_transform(run.prediction.embedding[run.split.test])
            measurements["picture"] = Projection(
                points=points.astype(float).round(2).tolist(),
                labels=experiment.dataset.labels[run.split.test].tolist(),
            )
        # The JSON round trip rounds every nested float to five decimals.
        return json.loads(json.dumps(measurements), parse_float=lambda text: round(float(text), 5))


def is_amgcn(method: str) -> bool:
    """Return whether `method` is AM-GCN or a user's class, which runs in the same targets."""
    return method == "amgcn" or is_custom_model(method)


@dataclass(frozen=True)
class Scope:
    """The user's selection of runs. An empty field selects each target's default.

    Parameters
    ----------
    datasets : sequence of str
        Names of the paper's datasets and case studies.
    rates : sequence of int
        Numbers of training labels per class.
    methods : sequence of str
        Model names.
    runs : int or None
        The number of seeds.
    overrides : dict
        Values of ini keys, which apply to every model that reads them.
    """

    datasets: Sequence[str] = ()
    rates: Sequence[int] = ()
    methods: Sequence[str] = ()
    runs: int | None = None
    overrides: dict[str, Any] = field(default_factory=dict)

    def iterate_runs(
        self,
        methods: Sequence[str],
        run_count: int,
        rates: Sequence[int] = (20,),
        datasets: Sequence[str] = tuple(catalog.DATASETS),
    ) -> Iterator[RunSpec]:
        """Yield the selected runs of a target whose defaults are the arguments."""
        # A target runs either on the paper's datasets or on the case studies.
        uses_paper_data = datasets[0] in catalog.DATASETS
        selected_datasets = [
            name for name in self.datasets if (name in catalog.DATASETS) == uses_paper_data
        ]
        models = [method for method in methods if not self.methods or method in self.methods]
        if "amgcn" in methods:
            models += filter(is_custom_model, self.methods)
        seeds = range(self.runs or run_count)
        return starmap(
            RunSpec, product(selected_datasets or datasets, self.rates or rates, models, seeds)
        )

    def build_job(
        self,
        run: RunSpec,
        variant: str = "",
        variant_values: Mapping[str, Any] | None = None,
        *,
        config: Path | None = None,
        with_projection: bool = False,
    ) -> PaperJob:
        """Return the job of `run`. `variant_values` override the scope's values and `config`."""
        overrides = {
            **filter_model_keys(run.model, self.overrides),
            **(variant_values or {}),
            **run._asdict(),
            "no_seed": False,
            # With validation scores, one run gives the results of all three selection rules.
            "select": "validation",
        }
        settings, source = resolve_settings(config, overrides)
        return PaperJob(run.dataset, settings, source, variant, with_projection)


def _generate_table2_jobs(scope: Scope) -> Iterator[PaperJob]:
    methods = [
        name for name in METHODS if get_method_class(name).in_table2 or name in scope.methods
    ]
    return map(scope.build_job, scope.iterate_runs(methods, run_count=5, rates=catalog.LABEL_RATES))


def _generate_ablation_jobs(scope: Scope) -> Iterator[PaperJob]:
    for run in scope.iterate_runs(["amgcn"], run_count=3):
        beta = scope.build_job(run).settings.beta or FALLBACK_BETA
        yield scope.build_job(run, "neither", {"beta": 0, "theta": 0})
        yield scope.build_job(run, "disparity", {"beta": beta, "theta": 0})
        yield scope.build_job(run, "consistency", {"beta": 0})
        yield scope.build_job(run, "both", {"beta": beta})


def _generate_case_study_jobs(scope: Scope) -> Iterator[PaperJob]:
    methods = "gcn", "mlp", "deepwalk", "amgcn"
    return map(
        scope.build_job, scope.iterate_runs(methods, run_count=5, datasets=["case1", "case2"])
    )


def _generate_attention_jobs(scope: Scope) -> Iterator[PaperJob]:
    return map(scope.build_job, scope.iterate_runs(["amgcn"], run_count=5))


def _generate_embedding_jobs(scope: Scope) -> Iterator[PaperJob]:
    methods = "deepwalk", "gcn", "gat", "amgcn"
    for run in scope.iterate_runs(methods, run_count=1, datasets=["BlogCatalog"]):
        if run.seed == 0:
            yield scope.build_job(run, with_projection=True)


def _generate_sweep_jobs(scope: Scope) -> Iterator[PaperJob]:
    for run in scope.iterate_runs(["amgcn"], run_count=2, datasets=["citeseer", "BlogCatalog"]):
        for key, values in SWEEP_VALUES.items():
            for value in values:
                yield scope.build_job(run, f"{key}={value:g}", {key: value})


def _generate_plus_jobs(scope: Scope) -> Iterator[PaperJob]:
    """Yield AM-GCN+ with its default settings and, for fewer seeds, with each ablation."""
    config = CONFIG_DIRECTORY / "amgcn-plus" / "default.ini"
    for run in scope.iterate_runs(["amgcn-plus"], run_count=5):
        yield scope.build_job(run, "default", config=config)
        if run.seed < (scope.runs or 3):
            for variant, values in PLUS_ABLATIONS.items():
                yield scope.build_job(run, variant, values, config=config)


TARGETS: dict[str, Callable[[Scope], Iterator[PaperJob]]] = {
    "table2": _generate_table2_jobs,
    "ablation": _generate_ablation_jobs,
    "case-studies": _generate_case_study_jobs,
    "attention": _generate_attention_jobs,
    "embeddings": _generate_embedding_jobs,
    "sweeps": _generate_sweep_jobs,
    "plus": _generate_plus_jobs,
}
