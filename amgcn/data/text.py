"""Context managers that open plain or gzipped files on disk, in a zip archive or from a pipe."""

import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from amgcn.runtime.errors import InputError

type File = Path | zipfile.Path

COMMENT_PATTERN = re.compile(r"\s*([#%]+(\s|$)|```)")  # "#tag" is an id, not a comment


@contextmanager
def open_bytes(file: File) -> Iterator[Any]:
    """Open `file` as a binary stream, decompressing it if its name ends in .gz.

    Decoding and decompression errors inside the `with` block are raised as `InputError`.
    """
    if not file.exists() or file.is_dir():
        raise InputError(f"{file}: no such file")
    try:
        with file.open("rb") as stream:
            yield gzip.GzipFile(fileobj=stream) if file.name.lower().endswith(".gz") else stream
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text; save it as UTF-8") from error
    except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{file} is damaged or truncated: {error}") from error


@contextmanager
def open_text(file: File) -> Iterator[TextIO]:
    """Open `file` like `open_bytes`, and decode it as UTF-8 with an optional byte order mark."""
    with open_bytes(file) as stream, io.TextIOWrapper(stream, encoding="utf-8-sig") as text:
        yield text
