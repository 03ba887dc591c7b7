"""The `jaxrl` command. Nothing here imports JAX until a subcommand runs."""

import argparse
import gc
import importlib.metadata
import os
import sys
import warnings
from pathlib import Path

from jaxrl.cli import compare, envs, estimate, evaluate, run, solve, train
from jaxrl.cli.hosts import initialize_distributed_job
from jaxrl.cli.parser import EXIT_INTERRUPTED
from jaxrl.formats.tables import escape_control_characters

_COMMANDS = {
    "solve": solve,
    "train": train,
    "run": run,
    "evaluate": evaluate,
    "estimate": estimate,
    "compare": compare,
    "envs": envs,
}


def main(arguments: list[str] | None = None) -> int:
    """Run a subcommand and return its exit status. Invalid input gives 2, with no traceback."""
    parser = argparse.ArgumentParser(
        prog="jaxrl", description="Solve or learn sequential decision problems."
    )
    version = importlib.metadata.version("jaxrl")
    parser.add_argument("--version", action="version", version=f"jaxrl {version}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        subparsers.add_parser(name, help=command.SUMMARY, add_help=False)
    options, command_arguments = parser.parse_known_args(arguments)
    _enable_compilation_cache()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            if options.command in ("train", "run", "solve") and not {"-h", "--help"} & {
                *command_arguments
            }:
                initialize_distributed_job()
            return int(_COMMANDS[options.command].run_command(command_arguments))
    except KeyboardInterrupt:
        print("jaxrl: interrupted", file=sys.stderr)
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit flushes it again
        return 1
    except (ValueError, MemoryError, OSError) as error:
        print(f"jaxrl: error: {_format_error(error)}", file=sys.stderr)
        return 2


def _format_error(error: Exception) -> str:
    message = str(error)
    if isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}"
    message = message.replace(
        "a discount, a horizon, both, or average=True", "--discount, --horizon, both, or --average"
    )
    return escape_control_characters(message or "out of memory")


def console() -> None:
    """Run `main` as the process's entry point, and exit with its status."""
    # Importing and tracing create millions of long-lived objects, which full collections rescan.
    gc.set_threshold(100_000, 50, 100)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status = main()
    gc.freeze()
    sys.exit(status)


def _enable_compilation_cache() -> None:
    """Enable JAX's persistent compilation cache, unless the user has configured it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jaxrl"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    if "compilation cache" not in str(message):  # an unusable cache only costs time
        print(f"jaxrl: warning: {escape_control_characters(str(message))}", file=sys.stderr)
