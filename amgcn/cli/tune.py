"""The `tune` command: search for settings on validation nodes."""

import shlex
from argparse import Namespace

from amgcn.cli import printing
from amgcn.cli.parser import get_overrides
from amgcn.configuration.ini import read_ini
from amgcn.data.links.dataset import LinkDataset
from amgcn.experiments.pipeline import TrainingPipeline
from amgcn.methods.registry import is_custom_model
from amgcn.runtime.diagnostics import defer_messages
from amgcn.studies.tune import Trial, require_tunable, tune_settings
from amgcn.training.edits import digest_edits, format_model_name
from amgcn.training.link_experiment import LinkExperiment


def run_command(arguments: Namespace) -> None:
    """Run `amgcn tune` with the parsed `arguments`."""
    overrides = get_overrides(arguments)
    with defer_messages():
        pipeline = TrainingPipeline.from_config(
            arguments.config,
            overrides | {"select": "validation", "no_seed": False},
            arguments.device,
            use_tuned_settings=False,
        )
        require_tunable(pipeline.source.task)
        dataset = pipeline.load_task_data(arguments.data_dir)

    def print_trial(number: int, metric: str, trial: Trial) -> None:
        printing.print_status(f"trial {number}/{arguments.trials}: {_format_trial(metric, trial)}")

    experiment = (
        LinkExperiment(dataset, pipeline.settings, pipeline.device)
        if isinstance(dataset, LinkDataset)
        else pipeline.build_experiment(dataset)
    )
    explicit_keys = [*overrides, *(read_ini(arguments.config) if arguments.config else ())]
    result = tune_settings(
        experiment,
        pipeline.source,
        arguments.out,
        arguments.trials,
        arguments.runs,
        explicit_keys,
        print_trial,
    )
    ini_path = str(arguments.out / "best.ini")
    if arguments.json:
        printing.print_json(result | {"ini": ini_path})
    else:
        options = ["--config", ini_path]
        if is_custom_model(pipeline.settings.model):  # an ini file cannot select code to run
            options += ["--model", overrides["model"]]
        edits = digest_edits(pipeline.settings.name, dataset.task)
        name = format_model_name(pipeline.settings.name, edits)
        printing.print_lines(
            f"best {name}: {_format_trial(result['metric'], result['best'])}",
            f"train it with {shlex.join(options)}",
        )


def _format_trial(metric: str, trial: Trial) -> str:
    values = " ".join(f"{key}={value}" for key, value in trial["values"].items())
    score = "diverged" if trial["score"] is None else f"{trial['score']:.4f}"
    return f"validation {metric} {score}  {values}"
