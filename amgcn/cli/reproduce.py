"""The `reproduce` command: train and render the paper's tables and figures."""

from argparse import Namespace
from collections.abc import Sequence

from amgcn.cli import printing
from amgcn.cli.study import Study
from amgcn.configuration.resolution import require_read_by_any
from amgcn.data import catalog
from amgcn.methods.registry import get_method_class
from amgcn.runtime.errors import InputError, format_option, format_suggestion
from amgcn.runtime.files import require_new_directory
from amgcn.studies.reproduce.targets import TARGETS, PaperJob, Scope


def run_command(arguments: Namespace) -> int:
    """Run `amgcn reproduce` with the parsed `arguments`, and return the exit status."""
    scope = _build_scope(arguments)
    targets = list(TARGETS) if arguments.target == "all" else [arguments.target]
    study = Study(arguments)
    if not study.records.directory.is_dir():
        if arguments.render_only:
            raise InputError(
                f"{study.records.directory} does not exist, so there is nothing to render",
                parameter="out",
                value=arguments.out,
            )
        require_new_directory(arguments.out)
    jobs = [job for target in targets for job in TARGETS[target](scope)]
    if not jobs:
        raise InputError(
            f"{arguments.target} has no runs that match --datasets, --labelrates and --models",
            parameter="target",
            value=arguments.target,
        )
    require_read_by_any({job.settings.model for job in jobs}, scope.overrides)
    if not arguments.render_only:
        study.run_missing_jobs(_select_available_jobs(jobs, arguments.data_dir, scope))

    from amgcn.studies.reproduce.render import render_target

    paths = [
        path
        for target in targets
        for path in render_target(target, scope, study.records, arguments.out)
    ]
    if arguments.json:
        printing.print_json(
            {
                "trained": study.trained_count,
                "failed": study.failures,
                "files": list(map(str, paths)),
            }
        )
    else:
        for path in paths:
            if path.suffix == ".md" and len(targets) == 1:
                printing.print_lines(*path.read_text(encoding="utf-8").splitlines())
        printing.print_lines(
            f"wrote {', '.join(path.name for path in paths) or 'nothing'} in {arguments.out}"
        )
    return study.report_failures()


def _build_scope(arguments: Namespace) -> Scope:
    """Validate the filters in `arguments`. `get_method_class` raises on an unknown model."""
    rates = _check_choices("labelrates", arguments.labelrates, list(map(str, catalog.LABEL_RATES)))
    datasets = [catalog.get_paper_name(name) or name for name in arguments.datasets]
    return Scope(
        _check_choices("datasets", datasets, [*catalog.DATASETS, "case1", "case2"]),
        list(map(int, rates)),
        [model for model in dict.fromkeys(arguments.models) if get_method_class(model)],
        arguments.runs,
        dict(arguments.set),
    )


def _check_choices(parameter: str, values: list[str], choices: Sequence[str]) -> list[str]:
    """Return the distinct `values` of `parameter`, which must all be among `choices`."""
    for value in values:
        if value not in choices:
            raise InputError(
                f"{format_option(parameter)}: {value} is not one of {', '.join(choices)}"
                f"{format_suggestion(value, choices)}",
                parameter=parameter,
                value=value,
            )
    return list(dict.fromkeys(values))


def _select_available_jobs(
    jobs: list[PaperJob], data_dir: str | None, scope: Scope
) -> list[PaperJob]:
    """Sort `jobs` so that each dataset is read once. CoraFull is downloaded only on request."""
    if "coraml" not in scope.datasets and not catalog.find_local_dataset("coraml", data_dir):
        if any(job.dataset == "coraml" for job in jobs):
            printing.print_status(
                "CoraFull is skipped, since it is not downloaded; -d coraml downloads it"
            )
        jobs = [job for job in jobs if job.dataset != "coraml"]
    return sorted(
        jobs, key=lambda job: (job.dataset, job.source.labels_per_class, job.settings.stored_k or 0)
    )
