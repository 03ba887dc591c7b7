"""Checks that keep the files in an output directory from being replaced by another job."""

import contextvars
import json
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.formats.files import PathLike, detect_existing_kind, require_writable

RUN_FILE = "run.npz"
METRICS_FILE = "metrics.csv"
SETTINGS_FILE = "settings.json"
REPORT_FILE = "report.html"
# The resolved output directory that the current job has locked.
locked_directory = contextvars.ContextVar[Path | None]("locked_directory", default=None)


def require_unreserved(path: PathLike, arrays: dict[str, Any] | None = None) -> None:
    """Raise `ValueError` if `path` is another job's run file and does not already hold `arrays`.

    That job would otherwise load the new contents as its result.
    """
    for candidate in (Path(path), Path(path).resolve()):
        directory = candidate.parent.resolve()
        is_reserved = candidate.name == RUN_FILE and _is_job_directory(directory)
        if is_reserved and directory != locked_directory.get() and not _has_arrays(path, arrays):
            raise ValueError(
                f"{candidate.parent} is the output directory of another job, and {RUN_FILE} is "
                "reserved for that job's run. Choose another path."
            )


def require_run_directory(directory: PathLike, arrays: dict[str, Any]) -> None:
    """Raise `ValueError` if saving the run with these `arrays` would replace another job's data.

    A run that `Run.save` wrote earlier may be replaced, unless `train` or `run` owns `directory`.
    """
    if Path(directory).resolve() == locked_directory.get():
        return
    run_path = Path(directory, RUN_FILE)
    require_unreserved(run_path, arrays)
    require_writable(run_path, "run")
    require_job_outputs(Path(directory), {METRICS_FILE: "metrics table"})


def require_job_outputs(directory: Path, expected_kinds: dict[str, str]) -> None:
    """Raise `ValueError` if an existing file in `directory` differs from its `expected_kinds`."""
    for name, expected_kind in expected_kinds.items():
        path = directory / name
        if path.exists() and detect_existing_kind(path) != expected_kind:
            raise ValueError(
                f"{path} was not written by this job, so it is not replaced. "
                "Move it, or choose another output directory."
            )


def _is_job_directory(directory: Path) -> bool:
    try:
        fields = json.loads((directory / SETTINGS_FILE).read_bytes())
        return {"format_version", "settings"} <= set(fields)
    except (OSError, ValueError, TypeError):
        return False


def _has_arrays(path: PathLike, arrays: dict[str, Any] | None) -> bool:
    """Return whether `path` holds the same run, ignoring the header, which has the wall time."""
    if arrays is None or detect_existing_kind(path) != "run":
        return False
    with np.load(path) as saved:
        shared_names = saved.keys() & arrays.keys()
        return "steps" in shared_names and all(
            saved[name].tobytes() == np.asarray(arrays[name]).tobytes() for name in shared_names
        )
