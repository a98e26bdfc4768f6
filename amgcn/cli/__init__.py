"""The command line's entry point. This package parses arguments and prints results.

Each command is a module with a `run_command(arguments)` function.
"""

import gc
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import ModuleType

from amgcn.cli.launcher import join_process_group
from amgcn.cli.parser import parse_arguments
from amgcn.runtime.diagnostics import collect_messages
from amgcn.runtime.errors import IS_COMMAND_LINE, InputError
from amgcn.runtime.memory import keep_freed_memory
from amgcn.runtime.progress import PROGRESS_DISPLAY
from amgcn.runtime.terminal import escape_controls

OUT_OF_MEMORY_MESSAGE = "out of memory; lower nhid1, nhid2 or k with --set"
TORCH_OUT_OF_MEMORY_PHRASES = ("can't allocate memory", "not enough memory", "out of memory")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line.

    Parameters
    ----------
    argv : sequence of str, optional
        The arguments. By default they are read from `sys.argv`, and the process's memory
        allocator and garbage collector are also tuned.

    Returns
    -------
    int
        The exit status: 0 on success, 1 if a run of a study failed, 2 for an input error, 130 for
        Ctrl-C, and 141 for a closed pipe.
    """
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a Windows code page cannot encode every user's text
            stream.reconfigure(errors="backslashreplace")
    try:
        arguments = parse_arguments(sys.argv[1:] if argv is None else list(argv))
        command = _import_command(arguments.command, tune_process=argv is None)
        with (
            IS_COMMAND_LINE.set(True),
            PROGRESS_DISPLAY.set(_show_stage_progress),
            collect_messages(_print_note),
            _exit_on_signals(),
            join_process_group(arguments),
        ):
            return command.run_command(arguments) or 0
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`; Python would raise again when it flushes stdout
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except InputError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except MemoryError:
        message = OUT_OF_MEMORY_MESSAGE
    except RuntimeError as error:
        if not any(phrase in str(error) for phrase in TORCH_OUT_OF_MEMORY_PHRASES):
            raise
        message = OUT_OF_MEMORY_MESSAGE
    print(f"error: {escape_controls(message)}", file=sys.stderr)
    return 2


def _import_command(command: str, tune_process: bool) -> ModuleType:
    """Import the module of `command`. `tune_process` allows process-wide memory settings."""
    if tune_process:
        keep_freed_memory()
        gc.disable()  # importing torch creates a million objects, and none is garbage
    module = import_module(f"amgcn.cli.{command}")
    if tune_process:
        gc.freeze()
        gc.enable()
    return module


def _show_stage_progress(stage: str, steps: Sequence) -> Iterable:
    """Wrap `steps` in a progress bar that appears after a delay, and rarely updates in a log."""
    if len(steps) < 2:
        return steps
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else 20
    return tqdm(
        steps, escape_controls(stage), leave=False, delay=max(interval, 2), mininterval=interval
    )


def _print_note(message: str) -> None:
    """Print `message` to stderr. tqdm clears any progress bar, and redraws it below."""
    from tqdm import tqdm

    tqdm.write(f"note: {escape_controls(message)}", sys.stderr, nolock=True)


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Convert SIGTERM and SIGHUP to SystemExit, so that partly written files are removed."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for name in ("SIGTERM", "SIGHUP"):
                number = getattr(signal, name, None)  # Windows has no SIGHUP
                if number and signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores it
                    handler = signal.signal(number, lambda received, _: sys.exit(128 + received))
                    stack.callback(signal.signal, number, handler or signal.SIG_DFL)
        yield
