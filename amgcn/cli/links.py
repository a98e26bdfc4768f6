"""What the commands do and print for link prediction."""

import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from amgcn.artifacts.link_model import LinkModel, LinkScorer
from amgcn.artifacts.link_tables import PairRows
from amgcn.artifacts.saving import save_directory
from amgcn.cli import printing, results
from amgcn.cli.parser import get_overrides
from amgcn.data.links.dataset import LinkDataset
from amgcn.data.links.loading import read_pairs
from amgcn.explanations.pairs import PairEffect, PairExplanation, explain_pair
from amgcn.runtime.arrays import Index
from amgcn.runtime.csv_writer import format_csv_rows
from amgcn.runtime.diagnostics import defer_messages
from amgcn.runtime.errors import InputError
from amgcn.runtime.files import write_atomically
from amgcn.runtime.terminal import escape_lines
from amgcn.tasks import format_score
from amgcn.tasks.links import LINK_METRICS
from amgcn.training.document import DOCUMENT_FORMAT, get_versions
from amgcn.training.edits import digest_edits, format_model_name
from amgcn.training.link_evaluation import describe_negatives


def iterate_result_lines(document: dict[str, Any]) -> Iterator[str]:
    """Yield the lines that summarise `document`, a run.json. The last has the scores."""
    runs = document["runs"]
    if "members" in runs[0]:
        yield "member      validation average precision  weight  seconds"
        for entries in zip(*(run["members"] for run in runs), strict=True):
            score = fmean(entry["validation"]["average_precision"] or 0 for entry in entries)
            yield (
                f"{entries[0]['name']:<10}  {format_score('average_precision', score, 1):>28}  "
                f"{fmean(entry['weight'] for entry in entries):6.0%}  "
                f"{fmean(entry['seconds'] for entry in entries):7.1f}"
            )
    details = f"seed {runs[0]['seed']}"
    if len(runs) > 1:
        details = f"{len(runs)} {'folds' if document['varied'] == 'folds' else 'runs'}"
        yield results.DEVIATION_NOTES[document["varied"]]
    if negatives := document["negatives"]:
        yield describe_negatives(negatives)
        if negatives["base_rate"] > 0 and document["links"]["split"] != "time":
            text = format_score("average_precision", document["unweighted_average_precision"])
            yield f"Against every non-link at full weight, the average precision is {text}."
    scores = results.format_scores(document, runs, LINK_METRICS) or "no test links to score"
    model = format_model_name(document["model"], document.get("edits"))
    yield f"{model} on {document['data']['name']} ({details}): {scores}"


def describe_candidates(summary: dict[str, Any]) -> str:
    """Return a line about the search that `summary`, the "candidates" of run.json, describes."""
    subject = f"{summary['per_node']} candidates per node"
    if summary["search"] == "exact":
        return f"{subject}, from all pairs (recall 1)"
    return (
        f"{subject}, from an approximate search; its recall is {summary['recall']:.3f} on "
        f"{summary['recall_nodes']:,} sampled nodes"
    )


def _read_inputs(arguments: Namespace, model: LinkModel) -> tuple[LinkScorer, Index | None]:
    """Return `model` on the data of `arguments`, and the nodes of --pairs and --pair, if any."""
    overrides = get_overrides(arguments)
    overrides.pop("model", None)
    dataset = model.read_data(overrides, arguments.data_dir)
    pairs = [read_pairs(arguments.pairs, dataset)] if arguments.pairs else []
    for values in getattr(arguments, "pair", ()):
        ids = values if len(values) > 1 else values[0].split(",")
        if len(ids) != 2:
            raise InputError(
                f"--pair requires two ids, got {' '.join(values)!r}", parameter="pair", value=values
            )
        pairs.append(dataset.find_pairs(ids[:1], ids[1:], "--pair"))
    scorer = model.bind_data(dataset, arguments.device, arguments.same_graph)
    return scorer, np.concatenate(pairs) if pairs else None


def predict_links(arguments: Namespace, model: LinkModel) -> None:
    """Run `amgcn predict` with a link `model`: score --pairs, or else find candidates."""
    if arguments.known_labels:
        raise InputError(
            "--known-labels does not apply to link prediction; pass new links with --links",
            parameter="known_labels",
            value=arguments.known_labels,
        )
    document: dict[str, Any] = {
        "format": DOCUMENT_FORMAT,
        "model": model.settings.name,
        "task": LinkDataset.task,
    }
    with defer_messages() as messages:
        scorer, pairs = _read_inputs(arguments, model)
        dataset = scorer.dataset
        if pairs is None:
            candidates = scorer.find_candidates(model.settings.candidates or 10)
            rows = PairRows.from_candidates(dataset.ids, candidates)
            document["candidates"] = candidates.summary
            summary = f"found {describe_candidates(candidates.summary)}"
        else:
            rows = PairRows(dataset.ids, pairs, scorer.predict_scores(pairs))
            document["pairs"] = len(pairs)
            summary = f"scored {len(pairs):,} pairs"
    document |= {"nodes": dataset.node_count, "files": dataset.files, "notes": messages}
    document["versions"] = get_versions()
    name = format_model_name(model.settings.name, digest_edits(model.settings.name, dataset.task))
    printing.print_status(f"{name} {summary}")
    if arguments.out:
        file_name = "links.csv" if pairs is None else "pairs.csv"
        directory = save_directory(
            arguments.out, document, lambda path: rows.save(path / file_name)
        )
        printing.print_status(f"saved {file_name} in {directory}")
    elif arguments.json:
        columns = rows.to_columns()
        document["predictions"] = {name: column.tolist() for name, column in columns.items()}
    else:
        if hasattr(sys.stdout, "reconfigure"):  # the CSV is UTF-8 under any console encoding
            sys.stdout.reconfigure(encoding="utf-8")
        parts = rows.iterate_csv()
        sys.stdout.writelines(map(escape_lines, parts) if sys.stdout.isatty() else parts)
    if arguments.json:
        printing.print_json(document)


def explain_links(arguments: Namespace, model: LinkModel) -> None:
    """Run `amgcn explain` with a link `model`."""
    if arguments.node or not (arguments.pair or arguments.pairs):
        raise InputError(
            "a link predictor explains pairs: pass --pair SOURCE TARGET or --pairs FILE"
            + (", instead of --node" if arguments.node else ""),
            parameter="pair",
        )
    with defer_messages() as messages:
        scorer, pairs = _read_inputs(arguments, model)
        assert pairs is not None
        explanations = [explain_pair(model, scorer, pair, arguments.top) for pair in pairs]
    if arguments.out:
        with write_atomically(arguments.out) as directory:
            directory.mkdir()
            _write_explanations(directory, explanations)
        printing.print_status(f"saved the explanations in {arguments.out}")
    if arguments.json:
        items = [
            item._asdict() | {"effects": [effect._asdict() for effect in item.effects]}
            for item in explanations
        ]
        printing.print_json({"pairs": items, "notes": messages})
        return
    for item in explanations:
        lines = [
            f"  {effect:+10.4g}  {kind:8}  {name} (of {node})"
            for node, kind, name, effect in item.effects
        ]
        printing.print_lines(
            f"Pair {item.source}, {item.target}: score {item.score:.4g}; effects",
            *(lines or ["  none: no single input of either node changes this score"]),
        )


def _write_explanations(directory: Path, explanations: list[PairExplanation]) -> None:
    from amgcn.explanations import figures  # matplotlib is slow to import

    rows = [(item.source, item.target, *effect) for item in explanations for effect in item.effects]
    text = format_csv_rows([("source", "target", *PairEffect._fields), *rows])
    (directory / "explanations.csv").write_text(text, encoding="utf-8", newline="")
    for index, item in enumerate(explanations[: figures.MAX_FIGURE_COUNT], start=1):
        stem = re.sub(r"[^A-Za-z0-9_-]", "_", f"{item.source}-{item.target}")[:60]
        figures.draw_pair_explanation(directory / f"pair-{index}-{stem}.png", item)
