"""Scores on graphs with several node types, and the cost of relations on generated payments."""

import argparse
import resource
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.timing import DATA_DIRECTORY, ProcessResult, print_header, print_row, run_amgcn

RELATIONS = "--relation payer --relation payee --relation location --relation type"
DBLP = "--nodes author={0}/authors.csv --nodes paper={0}/papers.csv --edges {0}/writes.csv"
ACM = (
    "--nodes paper={0}/papers.csv --nodes author={0}/authors.csv --nodes subject={0}/subjects.csv "
    "--edges {0}/writes.csv --edges {0}/about.csv"
)
# The archive, the options with its directory as {0}, the metric, and the number of seeds.
CASES = {
    "dblp": ("typed/dblp.zip", f"{DBLP} --relation venue", "macro_f1", 3),
    "dblp-no-relation": ("typed/dblp.zip", DBLP, "macro_f1", 3),
    "acm": ("typed/acm.zip", ACM, "macro_f1", 3),
    "transactions-random": (
        "other/transactions.zip",
        f"--nodes {{0}}/random.csv {RELATIONS}",
        "roc_auc",
        1,
    ),
    "transactions-time": (
        "other/transactions.zip",
        f"--nodes {{0}}/transactions.csv {RELATIONS} --time time",
        "roc_auc",
        1,
    ),
}
MODELS = "auto", "amgcn"
SCALE_CASES = "even", "hub", "time"


def write_random_split(directory: Path) -> None:
    """Write the transactions with 40% of their labels to train, 20% to validate and 40% to test."""
    table = pd.read_csv(directory / "transactions.csv")
    rows = np.random.default_rng(0).permutation(np.flatnonzero(table["label"].notna()))
    parts = np.split(rows, [int(0.4 * len(rows)), int(0.6 * len(rows))])
    table["split"] = ""
    for name, part_rows in zip(("train", "validation", "test"), parts, strict=True):
        table.loc[part_rows, "split"] = name
    table.to_csv(directory / "random.csv", index=False)


def write_payments(path: Path, row_count: int, has_hub: bool) -> None:
    """Write labelled payments with four relations. If `has_hub`, all have the same location."""
    rng = np.random.default_rng(0)
    value_counts = {
        "payer": row_count // 3,
        "payee": row_count // 100,
        "location": 300,
        "type": 100,
    }
    codes = {name: rng.integers(count, size=row_count) for name, count in value_counts.items()}
    if has_hub:
        codes["location"][:] = 0
    log_amounts = rng.normal(3, 1, row_count)
    payee_risks = rng.normal(0, 1.5, value_counts["payee"])[codes["payee"]]
    is_fraud = payee_risks + log_amounts + rng.logistic(size=row_count) > 6
    table = pd.DataFrame({"time": np.arange(row_count), "amount": np.exp(log_amounts).round(2)})
    for name, values in codes.items():
        table[name] = np.strings.add(name, values.astype(str))
    table["label"] = np.where(is_fraud, "fraud", "normal")
    table.to_csv(path, index=False)


def measure_run(options: str, directory: Path, *arguments: object) -> tuple[ProcessResult, float]:
    """Return the result and the CPU seconds of a training process, with an empty cache."""
    with tempfile.TemporaryDirectory() as scratch:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        result = run_amgcn(
            *(option.format(directory) for option in options.split()),
            *arguments,
            f"--out={scratch}/run",
            AMGCN_CACHE=f"{scratch}/cache",
        )
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return result, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def benchmark_scores(names: list[str], models: list[str], directory: Path) -> None:
    """Print the test score of each of `models` on each of the `CASES` in `names`."""
    print_header("Test scores.", "Data", "Model", "Metric", "Score", "Seeds", "CPU seconds")
    for name in names:
        archive, options, metric, run_count = CASES[name]
        shutil.unpack_archive(DATA_DIRECTORY / archive, directory / name)
        data_directory = next((directory / name).rglob("*.csv")).parent
        if name == "transactions-random":
            write_random_split(data_directory)
        for model in models:
            result, seconds = measure_run(
                options, data_directory, "--model", model, "--runs", run_count
            )
            scores = [100 * run[metric] for run in result.json["runs"]]
            score = f"{np.mean(scores):.1f} ± {np.std(scores):.1f}"
            print_row(name, model, metric, score, run_count, round(seconds))


def benchmark_scale(names: list[str], models: list[str], row_count: int, directory: Path) -> None:
    """Print the cost of each of `models` on each of the `SCALE_CASES` in `names`."""
    columns = "Case", "Model", "Seconds", "CPU seconds", "Peak GB", "ROC-AUC"
    print_header(f"{row_count:,} generated payments.", *columns)
    for name in names:
        write_payments(directory / "payments.csv", row_count, has_hub=name == "hub")
        options = f"--nodes {{0}}/payments.csv {RELATIONS}" + (
            " --time time" if name == "time" else ""
        )
        for model in models:
            result, seconds = measure_run(options, directory, "--model", model)
            score = 100 * result.json["roc_auc"]
            print_row(
                name, model, round(result.seconds), round(seconds), result.peak_gigabytes, score
            )


def main() -> None:
    """Run the cases that the command line names, or else all those with public data."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=[*CASES, *SCALE_CASES])
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    parser.add_argument("--rows", type=int, default=10**6, help="of the generated payments")
    arguments = parser.parse_args()
    names = arguments.names or list(CASES)
    with tempfile.TemporaryDirectory() as directory:
        if score_names := [name for name in names if name in CASES]:
            benchmark_scores(score_names, arguments.models, Path(directory))
        if scale_names := [name for name in names if name in SCALE_CASES]:
            benchmark_scale(scale_names, arguments.models, arguments.rows, Path(directory))


if __name__ == "__main__":
    main()
