"""The execution of jobs with a progress bar, for the `compare` and `reproduce` commands."""

import sys
from argparse import Namespace
from collections.abc import Iterable

import joblib
from tqdm import tqdm

from amgcn.cli import printing
from amgcn.runtime.diagnostics import log_messages
from amgcn.runtime.memory import GB, get_available_memory
from amgcn.runtime.terminal import escape_controls
from amgcn.studies.jobs import Job, Record, clear_data_cache
from amgcn.studies.records import RecordStore
from amgcn.studies.runner import run_jobs
from amgcn.training.devices import select_device

MEMORY_PER_PROCESS = 2 * GB


class Study:
    """Runs the jobs that have no current record, and counts the outcomes.

    Parameters
    ----------
    arguments : Namespace
        The parsed options; `out`, `data_dir`, `device`, `jobs` and `scheduler` are read.

    Attributes
    ----------
    records : RecordStore
        The records in the output directory.
    trained_count : int
        The number of jobs that succeeded.
    failures : dict of str to str
        The error message of each job that failed.
    """

    def __init__(self, arguments: Namespace) -> None:
        self.arguments = arguments
        self.records = RecordStore(arguments.out)
        self.trained_count = 0
        self.failures: dict[str, str] = {}
        clear_data_cache()

    def find_record(self, job: Job) -> Record | None:
        """Return the record of `job` for the current code and data, if there is one."""
        return self.records.find_current_record(job, job.get_checksum(self.arguments.data_dir))

    def run_missing_jobs(self, jobs: Iterable[Job], unit: str = "run") -> None:
        """Run and record those of `jobs` that have no record. `unit` names a job in the output."""
        distinct_jobs = {(job.key, job.code_digest): job for job in jobs}.values()
        missing_jobs = [job for job in distinct_jobs if not self.find_record(job)]
        printing.print_status(
            f"{len(missing_jobs)} {unit}(s) to train; "
            f"{len(distinct_jobs) - len(missing_jobs)} recorded in {self.records.directory}"
        )
        if not missing_jobs:
            return
        outcomes = run_jobs(
            missing_jobs,
            self.arguments.data_dir,
            self.arguments.device,
            self._select_process_count(),
            self.arguments.scheduler,
        )
        self.records.directory.mkdir(parents=True, exist_ok=True)
        interval = 0.1 if sys.stderr.isatty() else 30
        with tqdm(total=len(missing_jobs), unit=unit, smoothing=0, mininterval=interval) as bar:
            for job, outcome, messages in outcomes:
                log_messages(messages)
                if isinstance(outcome, str):
                    self.failures[str(job)] = outcome
                    bar.write(escape_controls(f"{job} failed: {outcome}"), file=sys.stderr)
                else:
                    self.records.add_record(outcome)
                    self.trained_count += 1
                bar.update()

    def report_failures(self) -> int:
        """Print the number of failed jobs, if any, and return the exit status."""
        if self.failures:
            printing.print_status(
                f"error: {len(self.failures)} run(s) failed; repeat the command to retry them"
            )
        return 1 if self.failures else 0

    def _select_process_count(self) -> int:
        """Return --jobs; by default 1 on a GPU, or as many processes as cores and memory allow."""
        if not self.arguments.scheduler and select_device(self.arguments.device).type != "cpu":
            return self.arguments.jobs or 1
        cpu_limit = min(joblib.cpu_count(), get_available_memory() // MEMORY_PER_PROCESS)
        return self.arguments.jobs or cpu_limit
