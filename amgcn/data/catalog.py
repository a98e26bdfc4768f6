"""The paper's datasets: their names, locations and download, and the paper's scores on them."""

import csv
import hashlib
import logging
import os
import time
import zipfile
from pathlib import Path
from typing import NamedTuple

from amgcn.data.text import File
from amgcn.runtime.directories import get_download_directory
from amgcn.runtime.errors import InputError
from amgcn.runtime.files import (
    CONFIG_DIRECTORY,
    PACKAGE_DIRECTORY,
    get_cache_directory,
    write_atomically,
)
from amgcn.runtime.memory import open_zip

logger = logging.getLogger(__name__)

DEFAULT_BASE_URL = (
    "https://raw.githubusercontent.com/zhumeiqiBUPT/AM-GCN/"
    "1ce29649f47a67e27b89337cc37eb67ba096308a/data"
)
PYG_PREFIX = "pyg:"  # of the name of a PyTorch Geometric dataset
LABEL_RATES = 20, 40, 60  # training nodes per class
HTTP_TIMEOUT = 3, 8  # seconds to connect and to read
RETRY_DELAYS = 1, 2, 4  # seconds
MAX_RETRY_DELAY = 30  # seconds; caps the Retry-After header
TRANSIENT_STATUSES = 408, 429, 500, 502, 503, 504


class CatalogEntry(NamedTuple):
    """A dataset's title in the paper, and the checksum of its zip archive."""

    title: str
    checksum: str  # SHA-256, or "git:" and the blob id if the SHA-256 is unknown


DATASETS = {
    "citeseer": CatalogEntry(
        "Citeseer", "6c9b798b2e659fd28a59fc60b667cc8650be00171712b5b0c64eddee48e112c7"
    ),
    "uai": CatalogEntry(
        "UAI2010", "319255286c2081689a76719ffbdd9bfb273369718ac060d1604d0edc6f882c7f"
    ),
    "acm": CatalogEntry("ACM", "99166d12818748c33ebfe752e6f03ada78b3be3465e419141ea78d65bdccc3f4"),
    "BlogCatalog": CatalogEntry(
        "BlogCatalog", "200e37cb382ba1f75462978622cafd3f75ee69da34250b932e0c26215965dbd2"
    ),
    "flickr": CatalogEntry(
        "Flickr", "3d5bf9dc20144ec079daac0c402ffcbb853c3f56f0cd70f429c628eb9c0ff18d"
    ),
    "coraml": CatalogEntry("CoraFull", "git:26b34912cc4709ed51a9ca1a2f2affde2ee3a2fa"),
}


def get_paper_name(name: str | None) -> str | None:
    """Return the `DATASETS` key for `name`, which is a key or a title in any case, or None."""
    for key, entry in DATASETS.items():
        if name and name.casefold() in (key.casefold(), entry.title.casefold()):
            return key
    return None


def find_dataset_directory(path: Path) -> Path | None:
    """Return the parent or grandparent of `path` whose name is a `DATASETS` key, or None."""
    return next((parent for parent in path.parents[:2] if parent.name in DATASETS), None)


def load_paper_scores() -> dict[tuple[str, int, str], tuple[float, float]]:
    """Load the paper's Table 2: (dataset, label rate, method) → (accuracy, macro-F1) in percent."""
    _, *rows = csv.reader((CONFIG_DIRECTORY / "paper-table2.csv").read_text("utf-8").splitlines())
    return {
        (dataset, int(label_rate), method): (float(accuracy), float(macro_f1))
        for dataset, label_rate, method, accuracy, macro_f1 in rows
    }


def list_data_directories(data_dir: str | None) -> list[Path]:
    """Return the search path: `data_dir`, $AMGCN_DATA, the checkout's data/, ./data, the cache."""
    paths = [Path(name).expanduser() for name in (data_dir, os.environ.get("AMGCN_DATA")) if name]
    if CONFIG_DIRECTORY.parent != PACKAGE_DIRECTORY:  # a checkout, not an installed wheel
        paths.append(CONFIG_DIRECTORY.parent / "data")
    return [*paths, Path("data"), get_cache_directory() / "downloads"]


def find_local_dataset(name: str, data_dir: str | None) -> Path | None:
    """Return the directory or zip archive of dataset `name` on the search path, or None."""
    for directory in list_data_directories(data_dir):
        if any((directory / name).glob("*.label")):
            return directory / name
        if (directory / f"{name}.zip").is_file():
            return directory / f"{name}.zip"
    return None


def has_expected_checksum(name: str, archive: Path) -> bool:
    """Return whether `archive` is identical to the authors' zip archive of dataset `name`."""
    content = archive.read_bytes()
    blob_id = hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest()
    return DATASETS[name].checksum in (hashlib.sha256(content).hexdigest(), f"git:{blob_id}")


def locate_dataset(name: str, data_dir: str | None) -> File:
    """Return the directory (on disk or in a zip) of dataset `name`, downloading it if necessary."""
    path = find_local_dataset(name, data_dir) or download_dataset(name, data_dir)
    if path.is_dir():
        return path
    root = zipfile.Path(open_zip(path), f"{name}/")
    if not has_expected_checksum(name, path):
        logger.info(f"the checksum of {path} differs from that of the authors' {name}.zip")
    return root


def download_dataset(name: str, data_dir: str | None) -> Path:
    """Download and verify the zip archive of dataset `name`, and return its path in the cache."""
    url = f"{os.environ.get('AMGCN_DATA_URL', DEFAULT_BASE_URL).rstrip('/')}/{name}.zip"
    archive = get_download_directory("downloads") / f"{name}.zip"
    # Without a writable cache, this process may already have it in its temporary directory.
    if archive.is_file() and has_expected_checksum(name, archive):
        return archive
    hint = (
        f"Download {url} and put it in {list_data_directories(data_dir)[0].resolve()}. "
        "`python main.py` with no arguments needs no download."
    )
    with write_atomically(archive) as temporary_path:
        try:
            _fetch_with_retries(url, temporary_path)
        except OSError as error:  # also the base class of requests' exceptions
            raise InputError(
                f"dataset {name} was not found locally, and its download failed "
                f"({_describe_error(error)}). {hint}"
            ) from error
        if not has_expected_checksum(name, temporary_path):
            raise InputError(f"the downloaded {name}.zip has an incorrect checksum. {hint}")
    return archive


def _fetch_with_retries(url: str, path: Path) -> None:
    """Download `url` to `path`, retrying after a transient HTTP status or a truncated body only."""
    import pooch
    from requests.exceptions import ChunkedEncodingError, HTTPError

    downloader = pooch.HTTPDownloader(timeout=HTTP_TIMEOUT)
    for delay in RETRY_DELAYS:
        try:
            return downloader(url, str(path), None)
        except ChunkedEncodingError:
            time.sleep(delay)
        except HTTPError as error:
            if error.response is None or error.response.status_code not in TRANSIENT_STATUSES:
                raise
            retry_after = error.response.headers.get("Retry-After", "")
            time.sleep(min(int(retry_after), MAX_RETRY_DELAY) if retry_after.isdecimal() else delay)
    return downloader(url, str(path), None)


def _describe_error(error: OSError) -> str:
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP {response.status_code} {response.reason or ''}".strip()
    return error.strerror or type(error).__name__
