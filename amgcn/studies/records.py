"""Storage of a study's records: a sorted JSONL file per dataset, with one line per run."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from filelock import FileLock

from amgcn.runtime.errors import InputError
from amgcn.runtime.files import write_text
from amgcn.studies.jobs import Job
from amgcn.studies.schema import RECORD_FORMAT, Record

logger = logging.getLogger(__name__)

REQUIRED_FIELD_TYPES = {"dataset": str, "seed": int, "settings": dict, "checksum": str}


class RecordStore:
    """The records in `output_directory`/records, which are read on construction.

    Records of format 1, which had one .json file each, are read too.
    """

    def __init__(self, output_directory: Path) -> None:
        self.directory = output_directory / "records"
        # Indexed by dataset, seed and model name.
        self._index: dict[tuple[str, int, str], list[Record]] = defaultdict(list)
        # Format 1 has no `time`, so the modification time orders its records.
        json_paths = sorted(
            self.directory.glob("[!.]*.json"), key=lambda path: path.stat().st_mtime
        )
        for path in [*json_paths, *sorted(self.directory.glob("[!.]*.jsonl"))]:
            for record in _read_records(path):
                self._index_record(record)

    def __iter__(self) -> Iterator[Record]:
        return chain.from_iterable(self._index.values())

    def _index_record(self, record: Record) -> None:
        self._index[record["dataset"], record["seed"], record["settings"]["model"]].append(record)

    def find_records(self, job: Job) -> list[Record]:
        """Return the records of `job` from any version of the code and data, oldest first."""
        candidates = self._index.get((job.dataset, job.settings.seed, job.method), [])
        records = filter(job.matches_record, candidates)
        return sorted(records, key=lambda record: record.get("time", ""))

    def find_current_record(self, job: Job, checksum: str) -> Record | None:
        """Return the newest record of `job` with the current code and data `checksum`, or None.

        The job's records with another checksum are dropped from the store, but not from disk.
        """
        current_record = None
        for record in self.find_records(job):
            if record["checksum"] != checksum:
                self._index[job.dataset, job.settings.seed, job.method].remove(record)
            elif record.get("code") == job.code_digest:
                current_record = record
        return current_record

    def add_record(self, record: Record) -> None:
        """Add `record` to the store and to its dataset's file."""
        self._index_record(record)
        stem = re.sub(r"[^\w-]+", "-", record["dataset"]).strip("-")[:80] or "data"
        path = self.directory / f"{stem}.jsonl"
        self.directory.mkdir(parents=True, exist_ok=True)
        # The file is read again under the lock, since another process may have added records.
        with FileLock(self.directory / ".lock"):
            text = path.read_text("utf-8-sig", "replace") if path.exists() else ""
            lines = {*text.split("\n"), json.dumps(record, separators=(",", ":"))}
            write_text(path, "".join(f"{line}\n" for line in sorted(lines) if line))


def _read_records(path: Path) -> Iterator[Record]:
    text = path.read_text("utf-8-sig", "replace")
    documents = [text] if path.suffix == ".json" else filter(str.strip, text.split("\n"))
    for document in documents:
        try:
            record = json.loads(document)
            if record["format"] > RECORD_FORMAT:
                raise InputError(
                    f"{path} has format {record['format']}, but this release reads up to "
                    f"{RECORD_FORMAT}"
                )
            is_valid = (
                all(isinstance(record[name], type_) for name, type_ in REQUIRED_FIELD_TYPES.items())
                and "model" in record["settings"]
            )
        except json.JSONDecodeError, KeyError, TypeError:
            is_valid = False
        if is_valid:
            yield record
        else:
            logger.info(f"{path} contains a damaged record, which is ignored")
