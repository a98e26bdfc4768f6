"""The `predict` command: apply a saved model to a graph."""

import logging
import sys
from argparse import Namespace

from amgcn.artifacts.annotation import add_h5ad
from amgcn.artifacts.inference import run_inference
from amgcn.artifacts.known_labels import read_known_labels
from amgcn.artifacts.link_model import LinkModel
from amgcn.artifacts.model_file import read_model_file
from amgcn.artifacts.node_results import NodeResults
from amgcn.artifacts.saving import add_report, save_run
from amgcn.artifacts.scoring import align_classes, read_prediction_data, score_held_out_nodes
from amgcn.artifacts.trained_model import TrainedModel
from amgcn.cli import links, printing, results
from amgcn.cli.parser import get_overrides
from amgcn.data.dataset import Dataset
from amgcn.runtime import distributed
from amgcn.runtime.diagnostics import defer_messages
from amgcn.runtime.errors import InputError
from amgcn.runtime.files import require_new_directory
from amgcn.settings.source import LINK_TASK
from amgcn.training.document import DOCUMENT_FORMAT, TEST_SELECTION_WARNING, get_versions
from amgcn.training.edits import digest_edits, format_model_name

logger = logging.getLogger(__name__)

ORIGIN_TITLES = {"new": "new nodes", "old": "held-out nodes of the training data"}


def load_model(arguments: Namespace) -> TrainedModel | LinkModel:
    """Load the saved run that `arguments` name."""
    path = arguments.run / "model.pt" if arguments.run.is_dir() else arguments.run
    if not path.is_file():
        raise InputError(
            f"{path}: no such file; RUN must be a directory written by --out, or its model.pt",
            parameter="run",
            value=arguments.run,
        )
    stored = read_model_file(path)
    if stored.get("task") == LINK_TASK:
        return LinkModel.from_stored(stored, path, arguments.model)
    if arguments.pairs or getattr(arguments, "pair", None):
        raise InputError(
            f"pairs require a model that was trained with --task {LINK_TASK}, but {path} predicts "
            "nodes",
            parameter="pairs",
        )
    return TrainedModel.from_stored(stored, path, arguments.model)


def load_node_data(arguments: Namespace, model: TrainedModel) -> Dataset:
    """Load the data of `arguments`, to which `model` will be applied."""
    overrides = get_overrides(arguments)
    overrides.pop("model", None)
    return align_classes(model, read_prediction_data(model, overrides, arguments.data_dir))


def run_command(arguments: Namespace) -> None:
    """Run `amgcn predict` with the parsed `arguments`."""
    if arguments.out:
        require_new_directory(arguments.out)
    with defer_messages() as messages:
        model = load_model(arguments)
        if isinstance(model, LinkModel):
            links.predict_links(arguments, model)
            return
        dataset = load_node_data(arguments, model)
        known_labels = None
        if arguments.known_labels:
            known_labels = read_known_labels(arguments.known_labels, model, dataset)
        inference = run_inference(
            model, dataset, arguments.device, arguments.same_graph, known_labels
        )
        if model.settings.select == "test":
            logger.info(TEST_SELECTION_WARNING)
        scores = score_held_out_nodes(model, dataset, inference)
    document = {
        "format": DOCUMENT_FORMAT,
        "model": model.settings.name,
        "task": model.task.name,
        "nodes": dataset.node_count,
        "new_nodes": inference.new_node_count,
        **scores,
        "files": dataset.files,
        "notes": messages,
        "versions": get_versions(),
    }

    name = format_model_name(model.settings.name, digest_edits(model.settings.name))
    summary = f"{name} scored {dataset.node_count:,} nodes"
    if inference.new_node_count:
        summary += f", of which {inference.new_node_count:,} are new"
    if scores["scored_nodes"]:
        scope = (
            "" if model.task.name == "clustering" else " outside its training and validation sets"
        )
        summary += (
            f"; on the {scores['scored_nodes']:,} labelled nodes{scope}, "
            f"{results.format_scores(scores, (), model.task.logged_metrics)}"
        )
    printing.print_status(summary)
    for origin, origin_scores in scores.get("by_origin", {}).items():
        printing.print_status(
            f"on the {origin_scores['scored_nodes']:,} {ORIGIN_TITLES[origin]}: "
            f"{results.format_scores(origin_scores, (), model.task.logged_metrics)}"
        )
    if distributed.get_rank() > 0:
        return

    node_results = NodeResults.from_dataset(dataset, inference.parts, inference.prediction)
    if arguments.out:
        directory = save_run(arguments.out, node_results, document)
        printing.print_status(f"saved the predictions in {directory}")
        add_h5ad(directory, node_results)
        if dataset.coordinates is not None:
            add_report(directory, node_results, document)
    elif arguments.json:
        task = inference.prediction.task
        labels = task.format_labels(task.decode_estimates(inference.prediction.estimates))
        document["predictions"] = dict(zip(dataset.ids.tolist(), labels, strict=True))
    else:
        if hasattr(sys.stdout, "reconfigure"):  # the CSV is UTF-8 under any console encoding
            sys.stdout.reconfigure(encoding="utf-8")
        # A file or a pipe gets the exact values; a terminal would interpret control characters.
        node_results.write_csv(sys.stdout, escape_cells=sys.stdout.isatty())
    if arguments.json:
        printing.print_json(document)
