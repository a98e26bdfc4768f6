"""The default command: train a model, print its scores, and optionally save the run."""

import logging
import sys
from argparse import Namespace
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from amgcn.cli import printing, results
from amgcn.cli.parser import get_overrides
from amgcn.data.links.dataset import LinkDataset
from amgcn.experiments.pipeline import TrainingPipeline
from amgcn.runtime import distributed
from amgcn.runtime.diagnostics import defer_messages
from amgcn.runtime.errors import InputError
from amgcn.training.progress_bar import show_progress_bar

logger = logging.getLogger(__name__)


def run_command(arguments: Namespace) -> None:
    """Run `amgcn train` with the parsed `arguments`."""
    with defer_messages():  # notes follow the summary of the data
        pipeline = TrainingPipeline.from_config(
            arguments.config,
            get_overrides(arguments),
            arguments.device,
            run_count=arguments.runs,
            fold_count=arguments.folds,
            output_directory=arguments.out,
        )
        if arguments.folds and arguments.labels_per_class and not pipeline.source.train_path:
            raise InputError(
                f"-l {arguments.labels_per_class} has no effect with --folds, which trains on all "
                "labels outside each fold",
                parameter="labels_per_class",
                value=arguments.labels_per_class,
            )
        dataset = pipeline.load_task_data(arguments.data_dir)
        if dataset.files:
            printing.print_status(printing.describe_files(dataset.files))
        description = printing.describe_data(dataset, pipeline.settings, arguments.folds)
        printing.print_status(f"{description}; on {pipeline.device}")

    _attach_monitor(pipeline, is_quiet=arguments.json)
    if isinstance(dataset, LinkDataset):
        _train_links(pipeline, dataset, arguments)
        return
    result = pipeline.train_model(dataset)

    if not arguments.json:
        printing.print_lines(*results.format_result(result.document, pipeline.source))
    is_paper_model = pipeline.settings.model == "amgcn" and not result.document.edits
    if is_paper_model and dataset.files and not (pipeline.source.train_path or arguments.model):
        logger.info("this is the paper's model; for the best predictions, add --model auto")
    if arguments.out and distributed.get_rank() == 0:
        result.save(arguments.out, on_saved=partial(_print_saved_directory, arguments.out))
        pipeline.remove_checkpoints()
    if arguments.json:
        printing.print_json(result.document.to_dict())


def _train_links(pipeline: TrainingPipeline, dataset: LinkDataset, arguments: Namespace) -> None:
    from amgcn.cli import links  # Other tasks need none of these modules.
    from amgcn.experiments.links import train_link_model

    result = train_link_model(pipeline, dataset)
    if not arguments.json:
        printing.print_lines(*links.iterate_result_lines(result.document))
    if pipeline.settings.model == "amgcn" and not (arguments.model or "edits" in result.document):
        logger.info("this is the paper's model; for the best predictions, add --model auto")
    if arguments.out:
        result.save(arguments.out, on_saved=partial(_print_saved_directory, arguments.out))
    if summary := result.document.get("candidates"):
        printing.print_status(f"links.csv has {links.describe_candidates(summary)}")
    if arguments.json:
        printing.print_json(result.document)


def _attach_monitor(pipeline: TrainingPipeline, is_quiet: bool) -> None:
    """Show a progress bar on a terminal and, unless `is_quiet`, a line per epoch in a pipe."""
    settings = pipeline.settings
    if sys.stdout.isatty():
        pipeline.monitor = partial(show_progress_bar, epoch_count=settings.values.get("epochs"))
    elif not is_quiet:
        # Unless validation nodes were requested, the log has the same columns as the authors'.
        callback = partial(printing.print_progress, show_validation=settings.select != "auto")
        pipeline.monitor = lambda title: nullcontext(callback)


def _print_saved_directory(requested_directory: Path, directory: Path) -> None:
    if directory != requested_directory:
        logger.info(f"{requested_directory} became non-empty during training, and is unchanged")
    printing.print_status(f"saved the model and its predictions in {directory}")
