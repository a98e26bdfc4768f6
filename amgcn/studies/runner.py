"""Parallel execution of jobs with joblib, in local processes or on a Dask cluster."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack

import joblib
import torch
from threadpoolctl import threadpool_limits

from amgcn.methods.registry import get_method_class
from amgcn.runtime.diagnostics import collect_messages
from amgcn.runtime.errors import IS_COMMAND_LINE, InputError, format_option, import_extra
from amgcn.studies.jobs import Job
from amgcn.studies.schema import Record

type JobOutcome = tuple[Job, Record | str, list[str]]


def run_jobs(
    jobs: list[Job], data_dir: str | None, device: str, process_count: int, scheduler: str | None
) -> Iterator[JobOutcome]:
    """Run `jobs` in parallel, and yield their outcomes in order of completion.

    Workers write no records, so they need no shared file system.

    Parameters
    ----------
    jobs : list of Job
    data_dir : str or None
        The data directory on the workers.
    device : str
        The torch device of each run, or "auto".
    process_count : int
        The maximum number of local processes.
    scheduler : str or None
        The address of a Dask scheduler, whose workers replace the local processes.

    Yields
    ------
    job : Job
    result : Record or str
        The job's record or, if it failed, the error message.
    messages : list of str
        The diagnostics that the job logged.
    """
    batches = _batch_jobs(jobs)
    worker_errors: tuple[type[Exception], ...] = (BrokenExecutor,)
    with ExitStack() as stack, warnings.catch_warnings():
        # joblib replaces a worker whose memory has grown, which is normal on a larger dataset.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs were given")
        if scheduler:
            distributed = import_extra("distributed", "cluster")
            worker_errors += (distributed.KilledWorker,)
            try:
                client = stack.enter_context(distributed.Client(scheduler, timeout=10))
            except (OSError, ValueError) as error:
                raise InputError(
                    f"{format_option('scheduler', scheduler)}: cannot connect to a Dask "
                    f"scheduler: {error}",
                    parameter="scheduler",
                    value=scheduler,
                ) from error
            thread_count = max(client.nthreads().values(), default=1)
            if thread_count > 1:
                raise InputError(
                    f"Dask workers must be started with --nthreads 1, got {thread_count}: runs in "
                    "one process would share torch's random number generator",
                    parameter="scheduler",
                    value=scheduler,
                )
            stack.enter_context(joblib.parallel_config(backend="dask"))
        parallel = joblib.Parallel(
            n_jobs=-1 if scheduler else max(1, min(process_count, len(batches))),
            return_as="generator_unordered",
            batch_size=1,
        )
        calls = (
            joblib.delayed(_run_batch)(batch, data_dir, device, IS_COMMAND_LINE.get())
            for batch in batches
        )
        try:
            for outcomes in parallel(calls):
                yield from outcomes
        except worker_errors as error:
            raise InputError(
                "a worker process was killed, possibly because it ran out of memory; run the "
                "command again with fewer workers to resume"
            ) from error


def _batch_jobs(jobs: list[Job]) -> list[list[Job]]:
    """Group the label rates that share a node embedding, so that one worker computes it once."""
    batches: dict[object, list[Job]] = defaultdict(list)
    for job in jobs:
        if get_method_class(job.settings.model).transductive:
            noise = str(job.identity.get("noise"))
            batches[job.dataset, job.method, job.settings.seed, noise].append(job)
        else:
            batches[job.key].append(job)
    return list(batches.values())


def _run_batch(
    jobs: list[Job], data_dir: str | None, device: str, is_command_line: bool
) -> list[JobOutcome]:
    """Run `jobs` on one thread, so that the order of summation is the same on every worker."""
    outcomes: list[JobOutcome] = []
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    for job in jobs:
        try:
            with (
                IS_COMMAND_LINE.set(is_command_line),
                collect_messages(propagate=False) as messages,
                threadpool_limits(1),
            ):
                outcomes.append((job, job.compute_record(data_dir, device), messages))
        except Exception as error:  # a failed job must not discard the others' results
            prefix = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            outcomes.append((job, f"{prefix}{error}", []))
    torch.set_num_threads(previous_thread_count)
    return outcomes
