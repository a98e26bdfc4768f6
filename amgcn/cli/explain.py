"""The `explain` command: what a saved model's predictions depend on."""

import re
from argparse import Namespace
from pathlib import Path

from amgcn.artifacts.link_model import LinkModel
from amgcn.cli import links, printing
from amgcn.cli.predict import load_model, load_node_data
from amgcn.explanations.explainer import Explainer, NodeExplanation, find_nodes
from amgcn.explanations.importance import Importance
from amgcn.runtime.csv_writer import format_csv_rows
from amgcn.runtime.diagnostics import defer_messages
from amgcn.runtime.errors import InputError
from amgcn.runtime.files import require_new_directory, write_atomically
from amgcn.runtime.progress import track_progress
from amgcn.runtime.terminal import escape_controls


def run_command(arguments: Namespace) -> None:
    """Run `amgcn explain` with the parsed `arguments`."""
    if arguments.no_importance and not (arguments.node or arguments.pair or arguments.pairs):
        raise InputError("--no-importance requires at least one --node", parameter="nodes")
    if arguments.out:
        require_new_directory(arguments.out)
    with defer_messages() as messages:
        model = load_model(arguments)
        if isinstance(model, LinkModel):
            links.explain_links(arguments, model)
            return
        dataset = load_node_data(arguments, model)
        rows = find_nodes(dataset, list(dict.fromkeys(arguments.node)))
        explainer = Explainer(model, dataset, arguments.device, arguments.same_graph)
        explanations = [
            explainer.explain_node(row, arguments.top) for row in track_progress("nodes", rows)
        ]
        importances = []
        if not arguments.no_importance:
            importances = sorted(explainer.importances, key=lambda item: -item.importance)

    if arguments.out:
        with write_atomically(arguments.out) as directory:
            directory.mkdir()
            _write_tables(directory, importances, explanations)
            _draw_figures(directory, importances, explanations, model.task.name == "regression")
        printing.print_status(f"saved the explanations in {arguments.out}")
    if arguments.json:
        nodes = [
            {
                "node": item.node,
                "prediction": item.prediction,
                "output": item.output,
                "effects": [effect._asdict() for effect in item.effects],
            }
            for item in explanations
        ]
        importance = [item._asdict() for item in importances]
        printing.print_json({"importance": importance, "nodes": nodes, "notes": messages})
        return
    if importances:
        _print_items("Importance: the held-out loss added by permuting", importances[:10])
    for item in explanations:
        _print_items(f"Node {item.node}: {item.summary}; effects", item.effects)


def _print_items(title: str, items: list) -> None:
    print(escape_controls(title))
    for kind, name, value in items:
        print(f"  {value:+10.4g}  {kind:8}  {escape_controls(name)}")
    if not items:
        print("  none: no single column, neighbour or label changes this prediction")


def _write_tables(
    directory: Path, importances: list[Importance], explanations: list[NodeExplanation]
) -> None:
    tables: dict[str, list] = {}
    if importances:
        tables["importance.csv"] = [Importance._fields, *importances]
    if explanations:
        effects = [(item.node, *effect) for item in explanations for effect in item.effects]
        tables["explanations.csv"] = [("node", "kind", "name", "effect"), *effects]
    for name, rows in tables.items():
        (directory / name).write_text(format_csv_rows(rows), encoding="utf-8", newline="")


def _draw_figures(
    directory: Path,
    importances: list[Importance],
    explanations: list[NodeExplanation],
    is_regression: bool,
) -> None:
    from amgcn.explanations import figures  # matplotlib is slow to import

    if importances:
        figures.draw_importances(directory / "importance.png", importances)
    for index, item in enumerate(explanations[: figures.MAX_FIGURE_COUNT], start=1):
        # The index keeps the names distinct where ids differ only in case or unsafe characters.
        name = f"node-{index}-{re.sub(r'[^A-Za-z0-9_-]', '_', item.node)[:60]}.png"
        figures.draw_node_explanation(directory / name, item, is_regression)
