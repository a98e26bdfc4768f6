"""The table of an ensemble's members, which `--model auto` prints."""

from collections import defaultdict
from statistics import fmean

from amgcn.tasks import SCORE_TITLES, format_score
from amgcn.training.document import RunRecord

INPUT_TITLES = {"features": "features alone", "graph": "the graph alone"}  # by a member's "sees"


def format_member_table(runs: list[RunRecord]) -> list[str]:
    """Format each member's validation score, weight and duration, averaged over `runs`.

    Returns
    -------
    list of str
        The table and a summary line, or no lines if the model is not an ensemble.
    """
    entries_by_member = defaultdict(list)
    for run in runs:
        for entry in run.get("channels", ()):  # the released JSON key of the members
            entries_by_member[entry["name"]].append(entry)
    if not entries_by_member:
        return []
    metric = list(runs[0]["channels"][0]["validation"])[-1]
    title = f"validation {SCORE_TITLES[metric]}"
    width = max(map(len, ["member", *entries_by_member]))
    lines = [f"{'member':<{width}}  {title}  weight  seconds"]
    scores_by_input = defaultdict(list)
    for name, entries in entries_by_member.items():
        score = fmean(entry["validation"][metric] for entry in entries)
        weight = sum(entry["weight"] for entry in entries) / len(runs)
        seconds = sum(entry["seconds"] for entry in entries) / len(runs)
        scores_by_input[entries[0]["sees"]].append(score)
        lines.append(
            f"{name:<{width}}  {format_score(metric, score, 1):>{len(title)}}  "
            f"{weight:6.0%}  {seconds:7.1f}"
        )
    summary = [
        f"{input_title} {format_score(metric, max(scores_by_input[key]), 1)}"
        for key, input_title in INPUT_TITLES.items()
        if key in scores_by_input
    ]
    ensemble_score = fmean(run["fused"][metric] for run in runs)
    summary.append(f"all members {format_score(metric, ensemble_score, 1)}")
    return [*lines, f"Validation {SCORE_TITLES[metric]}: {', '.join(summary)}."]
