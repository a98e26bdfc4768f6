"""The options of each command. This module imports nothing heavy, so that `--help` is fast."""

import math
import os
from argparse import (
    Action,
    ArgumentParser,
    ArgumentTypeError,
    Namespace,
    RawDescriptionHelpFormatter,
)
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn, override

from amgcn import __version__
from amgcn.cli.data_options import add_data_options
from amgcn.methods import CLUSTERING_METHODS, LINK_METHODS, METHODS
from amgcn.runtime.errors import InputError
from amgcn.runtime.terminal import escape_lines
from amgcn.settings.keys import SELECTION_RULES

TARGETS = ("table2", "ablation", "case-studies", "attention", "embeddings", "sweeps", "plus")
MODEL_CHOICES = (
    f"{', '.join(METHODS | CLUSTERING_METHODS | LINK_METHODS)}, or your own FILE.py:CLASS"
)
DEFAULT_COMPARED_MODELS = ("auto", "amgcn", "gcn", "boosting", "propagation")
DEFAULT_COMPARED_CLUSTERERS = ("auto", "amgcn", "kmeans", "leiden")
DEFAULT_COMPARED_LINK_MODELS = ("auto", "amgcn", "gae", "adamic-adar", "similarity")
EPILOG = """examples:
  %(prog)s                     a built-in demo graph; needs no download
  %(prog)s -d citeseer -l 20   a dataset of the paper, with the authors' settings
  %(prog)s --config my.ini
  %(prog)s -d graph.npz -l 20
  %(prog)s --nodes nodes.csv --edges edges.csv --id id --label topic --out run/

other commands, each with its own --help:
  predict RUN        predict a graph's nodes or links with a saved run
  explain RUN        explain a saved run's predictions
  compare            compare models on the same splits, across datasets, label rates and noise
  tune               search for settings on validation nodes
  reproduce TARGET   reproduce the paper's tables and figures
"""


class _EscapingParser(ArgumentParser):
    """A parser that escapes control characters, since argparse quotes invalid arguments as is."""

    @override
    def error(self, message: str) -> NoReturn:
        super().error(escape_lines(message))


class _StoreOnce(Action):
    """The default action: store a value, and raise InputError on a second, different one."""

    is_stored = False

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        previous = getattr(namespace, self.dest)
        if self.is_stored and previous != values:
            hint = "; `compare` runs several models" if self.dest == "model" else ""
            raise InputError(
                f"{option_string} is given twice, as {previous} and as {values}{hint}",
                parameter=self.dest,
                value=values,
            )
        self.is_stored = True
        setattr(namespace, self.dest, values)


class _ExtendList(Action):
    """Collect the values of a repeatable option, which spaces or commas may separate."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, getattr(namespace, self.dest) + ",".join(values).split(","))


class _ExtendAxis(Action):
    """Collect the values of a repeatable option whose `type` parses each argument to a list."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, [*getattr(namespace, self.dest), *chain(*values)])


LIST_OPTION: dict[str, Any] = {"nargs": "+", "action": _ExtendList, "default": []}
AXIS_OPTION: dict[str, Any] = {"nargs": "+", "action": _ExtendAxis, "default": []}


def _parse_count(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _parse_counts(text: str) -> list[int]:
    return [_parse_count(item) for item in text.split(",")]


def _parse_datasets(text: str) -> list[str]:
    return [text] if os.path.exists(os.path.expanduser(text)) else text.split(",")


def _parse_ratios(text: str, maximum: float = math.inf) -> list[float]:
    with suppress(ValueError):
        ratios = [float(item) for item in text.split(",")]
        if all(math.isfinite(ratio) and 0 <= ratio <= maximum for ratio in ratios):
            return [abs(ratio) for ratio in ratios]  # -0 is 0
    expected = f"from 0 to {maximum:g}" if math.isfinite(maximum) else "of at least 0"
    raise ArgumentTypeError(f"must be a number {expected}, got {text!r}")


def _parse_fractions(text: str) -> list[float]:
    return _parse_ratios(text, maximum=1)


def _parse_assignment(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not separator:
        raise ArgumentTypeError(f"must be KEY=VALUE, got {text!r}")
    return key.strip().lower(), value.strip()


def _add_set_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        metavar="KEY=VALUE",
        type=_parse_assignment,
        action="append",
        default=[],
        help="override an ini key; repeatable",
    )


def _add_experiment_options(parser: ArgumentParser) -> None:
    add_data_options(parser)
    _add_set_option(parser)
    parser.add_argument(
        "-l",
        "--labelrate",
        dest="labels_per_class",
        metavar="N",
        type=_parse_count,
        help="the number of training labels per class",
    )
    parser.add_argument("--config", metavar="INI", type=Path, help="an ini file of settings")
    parser.add_argument("--seed", metavar="N", help="the seed of the first run")
    parser.add_argument(
        "--positive",
        metavar="CLASS",
        help="the positive class of a binary task (default: the rare class, if there is one)",
    )
    parser.add_argument(
        "--clusters",
        metavar="K",
        help="the number of clusters of --task clustering (default: selected from the data)",
    )


def _add_single_model_options(parser: ArgumentParser) -> None:
    _add_experiment_options(parser)
    parser.add_argument("--model", metavar="NAME", help=f"{MODEL_CHOICES} (default: amgcn)")
    parser.add_argument(
        "--runs",
        metavar="N",
        type=_parse_count,
        default=1,
        help="the number of runs, with consecutive seeds (default: 1)",
    )


def _add_study_options(parser: ArgumentParser, default_directory: str) -> None:
    parser.add_argument(
        "--out",
        metavar="DIR",
        type=Path,
        default=Path(default_directory),
        help=f"the output directory (default: {default_directory})",
    )
    parser.add_argument(
        "--jobs",
        metavar="N",
        type=_parse_count,
        help="the number of local processes (default: one per core)",
    )
    parser.add_argument(
        "--scheduler", metavar="ADDRESS", help="run on the Dask cluster of this scheduler"
    )


def _configure_train(parser: ArgumentParser) -> None:
    parser.description = "Classify the nodes of a graph with AM-GCN."
    parser.epilog = EPILOG
    _add_single_model_options(parser)
    parser.add_argument(
        "--select",
        choices=SELECTION_RULES,
        help="the rule that selects the epoch to report and save; test is optimistic",
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        type=Path,
        help="a new directory for the model, predictions and report",
    )
    parser.add_argument(
        "--folds",
        metavar="K",
        type=_parse_count,
        help="cross-validate with K folds, testing each labelled node, or each pair, once",
    )
    parser.add_argument("--version", action="version", version=__version__)


def _add_saved_run_options(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="a directory written by --out, or its model.pt")
    parser.add_argument(
        "--model", metavar="FILE.py:CLASS", help="your own class, if the run was trained with one"
    )
    add_data_options(parser)
    parser.add_argument(
        "--pairs", metavar="FILE", type=Path, help="for link prediction, a table of two id columns"
    )
    identity_group = parser.add_mutually_exclusive_group()
    identity_group.add_argument(
        "--same-graph",
        action="store_true",
        default=None,
        help="the data extends the training graph: equal ids are the same nodes",
    )
    identity_group.add_argument(
        "--new-graph",
        dest="same_graph",
        action="store_false",
        default=None,
        help="the data shares no nodes with the training graph",
    )


def _configure_predict(parser: ArgumentParser) -> None:
    parser.description = (
        "Predict a graph's nodes or links with a saved run; by default, the training graph's."
    )
    _add_saved_run_options(parser)
    parser.add_argument(
        "--known-labels",
        metavar="FILE",
        help="a table of ids and labels confirmed since training: inputs, which are not scored",
    )
    parser.add_argument(
        "--out", metavar="DIR", type=Path, help="a new directory (default: CSV on stdout)"
    )


def _configure_explain(parser: ArgumentParser) -> None:
    parser.description = "Explain a saved run's predictions, overall and for single nodes or pairs."
    _add_saved_run_options(parser)
    parser.add_argument(
        "--node",
        metavar="ID",
        nargs="+",
        action="extend",
        default=[],
        help="the nodes to explain; repeatable",
    )
    parser.add_argument(
        "--pair",
        metavar="ID",
        nargs="+",
        action="append",
        default=[],
        help="for link prediction, the source and the target of a pair to explain; repeatable",
    )
    parser.add_argument(
        "--top",
        metavar="N",
        type=_parse_count,
        default=10,
        help="the number of effects of each kind for each node (default: 10)",
    )
    parser.add_argument(
        "--no-importance", action="store_true", help="explain only the nodes of --node"
    )
    parser.add_argument(
        "--out", metavar="DIR", type=Path, help="a new directory for the tables and pictures"
    )


def _configure_tune(parser: ArgumentParser) -> None:
    parser.description = "Search for settings on validation nodes. Run it again to resume."
    _add_single_model_options(parser)
    parser.add_argument(
        "--trials",
        metavar="N",
        type=_parse_count,
        default=30,
        help="the total number of trials (default: 30)",
    )
    parser.add_argument(
        "--out", metavar="DIR", type=Path, required=True, help="the directory for best.ini"
    )


def _add_grid_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("grid")
    group.add_argument(
        "-d",
        "--dataset",
        "--datasets",
        dest="datasets",
        metavar="NAME|PATH",
        type=_parse_datasets,
        help="one or more datasets, each as for training",
        **AXIS_OPTION,
    )
    group.add_argument(
        "-l",
        "--labelrate",
        "--labelrates",
        dest="labelrates",
        metavar="N",
        type=_parse_counts,
        help="one or more numbers of training labels per class",
        **AXIS_OPTION,
    )
    for option, parse_levels, description in (
        ("--edge-noise", _parse_ratios, "add R times as many random edges as there are"),
        ("--feature-noise", _parse_fractions, "mask the fraction R of the feature entries"),
        ("--label-noise", _parse_fractions, "change the fraction R of the training labels"),
    ):
        group.add_argument(option, metavar="R", type=parse_levels, help=description, **AXIS_OPTION)


def _configure_compare(parser: ArgumentParser) -> None:
    parser.description = (
        "Train several models on the same splits, for each combination of dataset, label rate and "
        "noise level. Run it again to resume."
    )
    parser.conflict_handler = "resolve"  # -d and -l are redefined to take several values
    _add_experiment_options(parser)
    _add_grid_options(parser)
    parser.add_argument(
        "--models",
        "--model",
        metavar="NAME",
        help=f"{MODEL_CHOICES}; MODEL,KEY=VALUE,... is a variant "
        f"(default: {' '.join(DEFAULT_COMPARED_MODELS)}; for clustering, "
        f"{' '.join(DEFAULT_COMPARED_CLUSTERERS)}; for links, "
        f"{' '.join(DEFAULT_COMPARED_LINK_MODELS)})",
        **LIST_OPTION,
    )
    parser.add_argument(
        "--runs",
        metavar="N",
        type=_parse_count,
        default=5,
        help="the number of runs of each model (default: 5)",
    )
    parser.add_argument(
        "--trials",
        metavar="N",
        type=_parse_count,
        default=0,
        help="first tune each model on each split's validation nodes, with N trials",
    )
    parser.add_argument(
        "--score", metavar="NAME", help="the metric for ranking and testing, such as roc_auc"
    )
    _add_study_options(parser, "comparison")


def _configure_reproduce(parser: ArgumentParser) -> None:
    parser.description = "Reproduce the paper's tables and figures. Run it again to resume."
    parser.add_argument("target", choices=(*TARGETS, "all"), help="the table or figure")
    parser.add_argument(
        "-d", "--datasets", metavar="NAME", help="only these datasets", **LIST_OPTION
    )
    parser.add_argument(
        "-l", "--labelrates", metavar="N", help="only these label rates", **LIST_OPTION
    )
    parser.add_argument(
        "--models",
        "--model",
        "--methods",
        metavar="NAME",
        help=f"only these models: {MODEL_CHOICES}",
        **LIST_OPTION,
    )
    parser.add_argument(
        "--runs",
        metavar="N",
        type=_parse_count,
        help="run seeds 0 to N - 1 (default: up to 5, by target)",
    )
    _add_set_option(parser)
    _add_study_options(parser, "reproduction")
    parser.add_argument(
        "--render-only", action="store_true", help="render the records in --out without training"
    )


COMMANDS = {
    "train": _configure_train,
    "predict": _configure_predict,
    "explain": _configure_explain,
    "compare": _configure_compare,
    "tune": _configure_tune,
    "reproduce": _configure_reproduce,
}


def parse_arguments(argv: list[str]) -> Namespace:
    """Parse `argv`, whose first item may name a command. The default command is "train"."""
    parser = _EscapingParser(formatter_class=RawDescriptionHelpFormatter)
    parser.register("action", None, _StoreOnce)
    command = "train"
    if argv and argv[0] in COMMANDS:
        command, *argv = argv
        parser.prog += f" {command}"
    COMMANDS[command](parser)
    parser.add_argument(
        "--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)"
    )
    parser.add_argument(
        "--data-dir",
        metavar="DIR",
        help="the directory of named datasets (default: $AMGCN_DATA, or data/)",
    )
    parser.add_argument("--json", action="store_true", help="print only a JSON document to stdout")
    return parser.parse_args(argv, Namespace(command=command))


def get_overrides(arguments: Namespace) -> dict[str, Any]:
    """Return the ini keys that `arguments` sets. A key's dedicated option overrides `--set`."""
    from amgcn.settings.source import DataSource

    keys = ["model", "seed", "select", "positive", "clusters", *DataSource.list_keys()]
    option_values = {
        key: value for key, value in vars(arguments).items() if key in keys and value is not None
    }
    return dict(getattr(arguments, "set", [])) | option_values
