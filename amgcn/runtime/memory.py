"""Memory limits, which are checked before a job starts, and allocator settings."""

import ctypes
import io
import os
import platform
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from amgcn.runtime.errors import InputError

GB = 10**9
MAX_UNCOMPRESSED_BYTES = 16 * GB  # uncompressed bytes of one zip or npz file
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
ZIP_ENCRYPTED_FLAG = 1  # in `ZipInfo.flag_bits`
ZIP_METHODS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA


class CgroupFiles(NamedTuple):
    """The files in which one version of control groups reports memory."""

    limit: str
    usage: str
    file_pages: tuple[str, ...]  # keys of memory.stat; the kernel can reclaim these pages


CGROUP_V1 = CgroupFiles(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
CGROUP_V2 = CgroupFiles("memory.max", "memory.current", ("active_file", "inactive_file"))


def _list_cgroups() -> Iterator[tuple[Path, CgroupFiles]]:
    """Yield this process's control group and its ancestors: a container's, or SLURM's."""
    for line in _read_text(CGROUP_MEMBERSHIP_FILE).splitlines():
        _, controllers, name = line.split(":", 2)
        leaf = Path(name.lstrip("/"))
        for group in (leaf, *leaf.parents):
            if not controllers:
                yield CGROUP_ROOT / group, CGROUP_V2
            elif "memory" in controllers.split(","):
                yield CGROUP_ROOT / "memory" / group, CGROUP_V1


def _read_text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _list_cgroup_headroom(process_bytes: int) -> Iterator[int]:
    """Yield the free bytes under each limit. `process_bytes` replaces an unreadable usage."""
    for directory, files in _list_cgroups():
        limit = _read_text(directory / files.limit)
        if not limit.isdigit():
            continue
        usage = _read_text(directory / files.usage)
        if not usage.isdigit():
            yield int(limit) - process_bytes
            continue
        statistics = map(str.split, _read_text(directory / "memory.stat").splitlines())
        reclaimable = sum(int(value) for key, value in statistics if key in files.file_pages)
        yield int(limit) - max(int(usage) - reclaimable, 0)


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate.

    The limits are free memory, control groups and ulimit. The ranks on one machine get equal
    shares of the first two.
    """
    process = psutil.Process()
    usage = process.memory_info()
    private_bytes = usage.rss - getattr(usage, "shared", 0)
    machine_bytes = min([psutil.virtual_memory().available, *_list_cgroup_headroom(private_bytes)])
    rank_count = os.environ.get("LOCAL_WORLD_SIZE", "")
    headroom = [machine_bytes // max(int(rank_count) if rank_count.isdigit() else 1, 1)]
    if hasattr(process, "rlimit"):
        for resource, used_bytes in (psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data):
            soft_limit, _ = process.rlimit(resource)
            if soft_limit != psutil.RLIM_INFINITY:
                headroom.append(soft_limit - used_bytes)
    return max(min(headroom), 0)


def require_memory(
    required_bytes: float, job: str, advice: str, available_bytes: int | None = None
) -> None:
    """Raise `InputError` if `job` needs more memory than is available.

    Parameters
    ----------
    required_bytes : float
        Estimated memory use of the job.
    job : str
        Noun phrase that starts the error message.
    advice : str
        Remedy that ends the error message.
    available_bytes : int, optional
        By default, the result of `get_available_memory`.
    """
    available_bytes = get_available_memory() if available_bytes is None else available_bytes
    if required_bytes > available_bytes:
        raise InputError(
            f"{job} needs about {required_bytes / GB:,.1f} GB of memory, "
            f"but {available_bytes / GB:,.1f} GB are available; {advice}"
        )


def keep_freed_memory() -> None:
    """Configure glibc to retain freed memory, so that its pages are not remapped each epoch."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-3, 2**25)  # M_MMAP_THRESHOLD, at its maximum
        mallopt(-1, 2**28)  # M_TRIM_THRESHOLD


def prefer_huge_pages() -> None:
    """Make torch request transparent huge pages, which saves 25% of an epoch on large graphs.

    Large tensors are remapped in every epoch, page by page. torch reads THP_MEM_ALLOC_ENABLE at
    its first allocation, so a program that creates tensors earlier must set the variable itself.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def open_zip(path: Path, in_memory: bool = False, content: bytes | None = None) -> zipfile.ZipFile:
    """Open a zip archive, after checking its uncompressed size.

    zipfile never returns more of a member than its declared size, so their sum is an upper bound.

    Parameters
    ----------
    path : Path
        The archive, or only its name for error messages if `content` is passed.
    in_memory : bool, default=False
        Whether the uncompressed members must also fit in the available memory.
    content : bytes, optional
        The archive's bytes, if they have already been read.

    Raises
    ------
    InputError
        If the archive is damaged, encrypted or too large, or its compression is unsupported.
    """
    try:
        archive = zipfile.ZipFile(path if content is None else io.BytesIO(content))
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
        raise InputError(
            f"{path} is damaged or truncated, or is not a {path.suffix} file"
        ) from error
    size = sum(member.file_size for member in archive.infolist())
    try:
        for member in archive.infolist():
            if member.flag_bits & ZIP_ENCRYPTED_FLAG:
                raise InputError(f"{path} is encrypted; extract it first")
            if member.compress_type not in ZIP_METHODS:
                raise InputError(
                    f"{path} is compressed with the unsupported zip method "
                    f"{member.compress_type}; extract it first"
                )
        if size > MAX_UNCOMPRESSED_BYTES:
            raise InputError(
                f"{path} unpacks to {size / GB:,.1f} GB, "
                f"over the limit of {MAX_UNCOMPRESSED_BYTES // GB} GB"
            )
        if in_memory:
            require_memory(2 * size, f"unpacking {path}", "store its matrices in sparse form")
    except InputError:
        archive.close()
        raise
    return archive
