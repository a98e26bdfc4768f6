"""Process group setup for distributed runs that `torchrun` or another launcher starts."""

import os
import socket
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from datetime import timedelta
from typing import TYPE_CHECKING

import psutil

from amgcn.runtime.errors import InputError, format_examples

if TYPE_CHECKING:
    from torch.distributed import Store

PROCESS_GROUP_TIMEOUT = timedelta(minutes=5)  # for an unresponsive rank
LAUNCHER_VARIABLES = ("RANK", "MASTER_ADDR", "MASTER_PORT")


@contextmanager
def join_process_group(arguments: Namespace) -> Iterator[None]:
    """Run a block in the launcher's process group, if WORLD_SIZE is above 1.

    Only rank 0 prints. If a rank fails, the others raise InputError.

    Parameters
    ----------
    arguments : Namespace
        The parsed options; `command` and `device` are read.
    """
    if not os.environ.get("WORLD_SIZE") or _read_integer("WORLD_SIZE") <= 1:
        yield
        return
    if arguments.command not in ("train", "predict"):
        raise InputError(
            f"{arguments.command} runs in parallel with --jobs or --scheduler, not under torchrun "
            f"or another launcher; got WORLD_SIZE={os.environ['WORLD_SIZE']}"
        )
    _check_launcher_variables()
    _check_network_interfaces()
    import torch.distributed as dist

    _initialize_process_group(arguments.device)
    with ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        if dist.get_rank() > 0:
            null_stream = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
            stack.enter_context(redirect_stdout(null_stream))
            stack.enter_context(redirect_stderr(null_stream))
        try:
            yield
        except RuntimeError as error:
            if not (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
                raise
            raise InputError(
                "another rank has stopped or cannot be reached; with --out, the same command "
                "resumes from the last checkpoint"
            ) from error


def _read_integer(variable: str) -> int:
    value = os.environ[variable]
    if not value.strip().isdecimal():
        raise InputError(f"{variable} must be a non-negative integer, got {value!r}")
    return int(value)


def _check_launcher_variables() -> None:
    world_size = _read_integer("WORLD_SIZE")
    if missing := [name for name in LAUNCHER_VARIABLES if not os.environ.get(name)]:
        raise InputError(
            f"WORLD_SIZE={world_size} requires {', '.join(missing)} to be set too; for a single "
            "process, unset WORLD_SIZE"
        )
    if (rank := _read_integer("RANK")) >= world_size:
        raise InputError(f"RANK must be below WORLD_SIZE={world_size}, got {rank}")
    if (port := _read_integer("MASTER_PORT")) >= 2**16:
        raise InputError(f"MASTER_PORT must be below 65536, got {port}")


def _check_network_interfaces() -> None:
    if not (requested_names := os.environ.get("GLOO_SOCKET_IFNAME")):
        return
    usable_names = [
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(address.family in (socket.AF_INET, socket.AF_INET6) for address in addresses)
    ]
    unknown_names = [name for name in requested_names.split(",") if name not in ("", *usable_names)]
    if unknown_names:
        raise InputError(
            f"GLOO_SOCKET_IFNAME must name network interfaces that have an IP address "
            f"({format_examples(usable_names, 10)}), got {format_examples(unknown_names)}"
        )


def _initialize_process_group(device: str) -> None:
    import torch.distributed as dist

    try:
        store, rank, world_size = next(dist.rendezvous("env://", timeout=PROCESS_GROUP_TIMEOUT))
        # torchrun's store outlives a restart, with the addresses of the ranks that have exited.
        restart_count = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"amgcn/restart-{restart_count}", store)
        _set_local_ranks(store, rank, world_size)
        dist.init_process_group(
            select_backend(device),
            store=store,
            rank=rank,
            world_size=world_size,
            timeout=PROCESS_GROUP_TIMEOUT,
        )
    except RuntimeError as error:
        names = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "GLOO_SOCKET_IFNAME")
        values = ", ".join(f"{name}={os.environ[name]}" for name in names if name in os.environ)
        cause = str(error).partition("\n")[0]
        raise InputError(f"the ranks could not connect with {values}: {cause}") from error


def _set_local_ranks(store: Store, rank: int, world_size: int) -> None:
    """Derive LOCAL_RANK and LOCAL_WORLD_SIZE from the host names, unless the launcher set them."""
    store.set(f"host-{rank}", socket.gethostname())
    if "LOCAL_RANK" in os.environ and "LOCAL_WORLD_SIZE" in os.environ:
        return
    hosts = [store.get(f"host-{index}") for index in range(world_size)]
    os.environ.setdefault("LOCAL_RANK", str(hosts[:rank].count(hosts[rank])))
    os.environ.setdefault("LOCAL_WORLD_SIZE", str(hosts.count(hosts[rank])))


def select_backend(device: str) -> str:
    """Set this rank's current GPU, and return the backend for `device`, the value of --device."""
    import torch

    gpu_count = torch.cuda.device_count() if device != "cpu" and torch.cuda.is_available() else 0
    if gpu_count:  # "auto" and "cuda" then refer to this rank's GPU
        torch.cuda.set_device(_read_integer("LOCAL_RANK") % gpu_count)
    # NCCL does not support ranks that share a GPU, but gloo does.
    is_exclusive = device in ("auto", "cuda") and gpu_count >= _read_integer("LOCAL_WORLD_SIZE")
    return "cpu:gloo,cuda:nccl" if is_exclusive else "gloo"
