"""Seeded, resumable hyperparameter search on the validation nodes. It reads no test label."""

import json
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from amgcn.artifacts.migrations import SEARCH_FORMAT, migrate_search
from amgcn.configuration.ini import format_ini
from amgcn.data import catalog
from amgcn.data.dataset import Split
from amgcn.methods.base import SearchSpace
from amgcn.methods.registry import digest_user_code, get_task_class
from amgcn.optimization.divergence import DivergenceError
from amgcn.runtime.errors import InputError, format_option, import_extra
from amgcn.runtime.files import (
    DIRECTORY_LOCK,
    lock_directory,
    read_json,
    require_new_directory,
    write_text,
)
from amgcn.runtime.terminal import escape_controls
from amgcn.settings.keys import Settings
from amgcn.settings.source import DataSource
from amgcn.studies.schema import Trial
from amgcn.training.experiment import Experiment
from amgcn.training.link_experiment import LinkExperiment

logger = logging.getLogger(__name__)

STARTUP_TRIAL_COUNT = 5  # the sampler is random until this many trials are complete
# The fields of trials.json that must be unchanged to resume, and their names in the error message.
RESUME_FIELDS = {"runs": "runs", "checksum": "data", "edits": "code for its model"}

type AnyExperiment = Experiment | LinkExperiment


class SearchResult(TypedDict):
    """The result of `tune_settings`."""

    model: str
    metric: str
    best: Trial
    trials: list[Trial]


def tune_settings(
    experiment: AnyExperiment,
    source: DataSource,
    output_directory: Path,
    trial_count: int,
    run_count: int = 1,
    explicit_keys: Collection[str] = (),
    on_trial: Callable[[int, str, Trial], object] = lambda number, metric, trial: None,
) -> SearchResult:
    """Start or resume the search in `output_directory`.

    Parameters
    ----------
    experiment : Experiment
        The dataset, and the settings of the first trial.
    source : DataSource
        The data keys to write to best.ini.
    output_directory : Path
        Receives trials.json after each trial, and best.ini at the end.
    trial_count : int
        The total number of trials, including those of a resumed search.
    run_count : int
        The number of runs that each trial averages.
    explicit_keys : collection of str
        The keys that the user has set. A resumed search uses its stored values for the others.
    on_trial : callable
        Called after each trial with its number (from 1), the metric's name and the trial.
    """
    trials_path = output_directory / "trials.json"
    if not trials_path.is_file():
        require_new_directory(output_directory, [DIRECTORY_LOCK])
    with lock_directory(output_directory):
        dataset = experiment.dataset
        metadata = {
            "format": SEARCH_FORMAT,
            "runs": run_count,
            "checksum": dataset.compute_checksum(),
            "edits": digest_user_code(experiment.settings.model, dataset.task),
        }
        trials: list[Trial] = []
        if trials_path.is_file():
            experiment, trials = _resume_search(experiment, trials_path, metadata, explicit_keys)
        settings = experiment.settings
        initial_values = settings.to_dict() | {"seed": settings.seed}
        splits = [dataset.splits[index % len(dataset.splits)] for index in range(run_count)]
        for trial in run_trials(experiment, splits, trial_count, trials):
            trials.append(trial)
            document = metadata | {"settings": initial_values, "trials": trials}
            write_text(trials_path, json.dumps(document, indent=1))
            on_trial(len(trials), settings.metric, trial)

        best = get_best_trial(trials)
        comment = (
            f"The best of {len(trials)} trials of `amgcn tune` on {escape_controls(dataset.name)}: "
            f"validation {settings.metric} {best['score']:.4f}."
        )
        ini = format_ini(initial_values | best["values"], _get_portable_values(source), comment)
        write_text(output_directory / "best.ini", ini)
    return SearchResult(model=settings.name, metric=settings.metric, best=best, trials=trials)


def require_tunable(task: str | None) -> None:
    """Raise InputError if no validation score may select the settings of `task`."""
    if task == "clustering":
        raise InputError(
            "a search would select the settings of a clustering by its labels; "
            "use --model auto, which selects them without labels",
            parameter="task",
            value=task,
        )


def run_trials(
    experiment: AnyExperiment,
    splits: Sequence[Split],
    trial_count: int,
    previous_trials: Sequence[Trial] = (),
    fixed_keys: Collection[str] = (),
) -> Iterator[Trial]:
    """Yield new trials until, with `previous_trials`, there are `trial_count`.

    Each trial runs `experiment` once on each of `splits`. A model with an empty search space has
    one trial. The search does not change `fixed_keys`.
    """
    import_extra("optuna", "tune")
    full_space = get_task_class(experiment.settings.model, experiment.dataset.task).space
    space = {key: values for key, values in full_space.items() if key not in fixed_keys}
    if "k" in space:
        space["k"] = [k for k in space["k"] if k < experiment.dataset.node_count]
        if experiment.dataset.stored_knn is not None or not space["k"]:
            del space["k"]
    trials = list(previous_trials)
    while len(trials) < (trial_count if space else 1):
        values = _suggest_values(space, experiment.settings, trials)
        score = _compute_validation_score(experiment.with_settings(values), splits)
        trials.append(Trial(values=values, score=score))
        yield trials[-1]


def get_best_trial(trials: Sequence[Trial]) -> Trial:
    """Return the first of `trials` with the highest score. Raise InputError if all diverged."""
    scored_trials = [trial for trial in trials if trial["score"] is not None]
    if not scored_trials:
        raise InputError(
            f"every trial diverged; lower {format_option('lr', is_setting=True)}, or use "
            f"{format_option('features', 'auto', is_setting=True)}"
        )
    return max(scored_trials, key=lambda trial: trial["score"] or 0)


def _get_portable_values(source: DataSource) -> dict[str, Any]:
    """Return the data keys of `source`, except those that a paper dataset's name implies."""
    values = source.get_overrides()
    if not catalog.get_paper_name(source.dataset):
        return values
    return {
        key: value
        for key, value in values.items()
        if key not in ("n", "fdim", "class_num")
        and not (key.endswith("_path") and catalog.find_dataset_directory(Path(value)))
    }


def _resume_search(
    experiment: AnyExperiment, path: Path, metadata: dict[str, Any], explicit_keys: Collection[str]
) -> tuple[AnyExperiment, list[Trial]]:
    """Return `experiment` with the settings stored in `path`, and the stored trials."""
    settings = experiment.settings
    document = read_json(path, SEARCH_FORMAT)
    migrate_search(document, settings.model)
    stored_values = settings.with_stored_values(document.get("settings", ""), str(path)).values
    if not isinstance(document.get("trials"), list):
        raise InputError(f"{path} is damaged, or was not written by AM-GCN")

    mismatches = [name for key, name in RESUME_FIELDS.items() if document.get(key) != metadata[key]]
    changed_keys = [key for key, value in settings.values.items() if value != stored_values[key]]
    has_conflict = any(key in explicit_keys and key != "no_cuda" for key in changed_keys)
    if has_conflict or document["settings"].get("model") != settings.name:
        mismatches.append("settings")
    if mismatches:
        raise InputError(
            f"{path.parent} contains a search with other {mismatches[0]}, which cannot be "
            f"resumed; choose another {format_option('out', python='output_directory')}",
            parameter="out",
            value=path.parent,
        )
    if changed_keys:
        logger.info(f"the resumed search uses its stored values of {', '.join(changed_keys)}")
    return experiment.with_settings(dict(stored_values)), document["trials"]


def _suggest_values(space: SearchSpace, settings: Settings, trials: list[Trial]) -> dict[str, Any]:
    """Return the values to try after `trials`.

    The first trial has the values in `settings`, and the next ones change only `features`. Optuna
    samples the rest. Its study is rebuilt from `trials` on every call, so that a resumed search
    equals an uninterrupted one.
    """
    import optuna
    from optuna.distributions import CategoricalDistribution, FloatDistribution

    initial_values = {key: getattr(settings, key) for key in space}
    fixed_trials = [initial_values] + [
        initial_values | {"features": mode}
        for mode in space.get("features", [])
        if mode != settings.features
    ]
    if len(trials) < len(fixed_trials):
        return fixed_trials[len(trials)]

    # Each distribution is extended to include the initial value.
    distributions: dict[str, Any] = {}
    for key, domain in space.items():
        if isinstance(domain, list):
            choices = list(dict.fromkeys([*domain, initial_values[key]]))
            distributions[key] = CategoricalDistribution(choices)
        else:
            bounds = [*domain, initial_values[key] or domain[0]]
            distributions[key] = FloatDistribution(min(bounds), max(bounds), log=True)

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=STARTUP_TRIAL_COUNT, seed=(settings.seed + len(trials)) % 2**32
    )
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for trial in trials:
        # A log-uniform distribution cannot hold a value of 0.
        parameters = {
            key: value
            for key, value in trial["values"].items()
            if value or isinstance(space[key], list)
        }
        study.add_trial(
            optuna.trial.create_trial(
                params=parameters,
                distributions={key: distributions[key] for key in parameters},
                value=trial["score"] or 0,
            )
        )

    values = study.ask(distributions).params
    for key, distribution in distributions.items():
        if isinstance(distribution, FloatDistribution):
            rounded = float(f"{values[key]:.2g}")
            values[key] = np.clip(rounded, distribution.low, distribution.high).item()
    return values


def _compute_validation_score(experiment: AnyExperiment, splits: Sequence[Split]) -> float | None:
    """Return the mean validation score at the selected epochs, or None if a run diverges."""
    try:
        outcomes = [
            experiment.run(index, split, mask_test_labels=True).get_outcome()
            for index, split in enumerate(splits)
        ]
    except DivergenceError:
        return None
    key = f"validation_{experiment.settings.metric}"
    return float(np.mean([outcome[key] or 0 for outcome in outcomes]))
