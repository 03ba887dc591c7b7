"""The entry point `run`."""

import functools
import os
import sys
import tempfile
import warnings
from pathlib import Path

from jaxrl.checkpoints.fingerprints import get_system_info
from jaxrl.checkpoints.output_directory import lock_output_directory
from jaxrl.checkpoints.store import read_json, write_json
from jaxrl.core.sweep import describe_setting
from jaxrl.experiments.config import Cell, read_experiment
from jaxrl.experiments.results import SCORES_FILE, SUMMARY_FILE, Experiment, get_run_directory
from jaxrl.formats.files import PathLike, require_writable, write_atomically
from jaxrl.formats.output_directories import (
    METRICS_FILE,
    REPORT_FILE,
    SETTINGS_FILE,
    require_job_outputs,
)
from jaxrl.formats.tables import escape_control_characters
from jaxrl.runtime import distributed
from jaxrl.training.records import TRIAL_COLUMN
from jaxrl.training.request import RUN_OUTPUT_NAMES
from jaxrl.training.results import Run
from jaxrl.training.train import TrainingWarning

# Each run's directory records its settings, so the file may gain and lose runs between launches.
_SETTINGS = {"kind": "experiment"}
_OUTPUT_KINDS = {
    SUMMARY_FILE: "experiment summary table",
    SCORES_FILE: "experiment scores table",
    METRICS_FILE: "experiment metrics table",
    REPORT_FILE: "report",
}
# The report marks the experiment as finished. Until then it has this name, and keeps its mode.
_STALE_REPORT_FILE = ".stale-report.html"


def run(
    experiment: PathLike,
    *,
    out: PathLike | None = None,
    checkpoint_every: int | None = None,
    device: str | None = None,
    progress: bool = True,
) -> Experiment:
    """Train every run that a TOML file lists, and write a report. Repeating the call resumes.

    Args:
        experiment: The file, which is validated in full before any training starts.
        out: The output directory. By default it is the file's `out`, or else the file's path
            without its suffix.
        checkpoint_every: As for `train`.
        device: As for `train`.
        progress: Whether to show progress on standard error.

    Returns:
        The runs, with tables that compare them.

    Raises:
        ValueError: The file is invalid, or `out` is in use or belongs to another job.
        KeyboardInterrupt: Ctrl-C was pressed. A checkpoint has been saved.
    """
    cells, options = read_experiment(experiment)
    default_directory = options.pop("out", Path(experiment).with_suffix(""))
    directory = Path(default_directory if out is None else out)
    event_paths = {}
    if options.pop("tensorboard", False):
        for cell in cells:
            event_paths[cell.label] = Path(
                "tensorboard", get_run_directory(directory, cell.label).name
            )
    if checkpoint_every is not None:
        options["checkpoint_every"] = checkpoint_every
    if device is not None:
        options["device"] = device
    output_names = (*_OUTPUT_KINDS, *RUN_OUTPUT_NAMES, *map(str, event_paths.values()))
    runs = {}
    with lock_output_directory(directory, lambda: _SETTINGS, output_names):
        for cell in cells:
            _validate_run_directory(directory, cell)
        distributed.run_on_primary(lambda: _start_experiment(directory, Path(experiment), cells))
        for number, cell in enumerate(cells, 1):
            if progress and distributed.is_primary_process():
                name = escape_control_characters(str(cell))
                print(f"Run {number:,} of {len(cells):,}: {name}", file=sys.stderr, flush=True)
            run_directory = get_run_directory(directory, cell.label)
            cell_run = cell.request.run(out=run_directory, progress=progress, **options)
            if (cell_run.status == "interrupted").any():
                raise KeyboardInterrupt
            runs[cell.label] = cell_run
            for message in cell.request.warning_messages:
                warnings.warn(f"{cell}: {message}", TrainingWarning, stacklevel=2)
            if event_paths:
                event_directory = directory / event_paths[cell.label]
                write_events = functools.partial(_write_events, cell_run, event_directory)
                distributed.run_on_primary(write_events)
        result = Experiment(runs=runs, folder=directory)
        distributed.run_on_primary(lambda: _finish_experiment(result))
    return result


def _validate_run_directory(directory: Path, cell: Cell) -> None:
    """Raise now, before any training, if the cell's existing directory has other settings."""
    run_directory = get_run_directory(directory, cell.label)
    if distributed.run_on_primary(run_directory.exists):
        with cell.request.lock_directory(run_directory):
            pass


def _start_experiment(directory: Path, experiment_path: Path, cells: list[Cell]) -> None:
    """Check that the outputs belong to this experiment, and record it as unfinished."""
    run_settings = {str(cell): cell.request.settings for cell in cells}
    source = os.path.relpath(experiment_path.resolve(), directory.resolve())
    previous = read_json(directory / SETTINGS_FILE)
    previous_path = (directory.resolve() / previous.get("source", source)).resolve()
    dropped_runs = previous.get("runs", {}).keys() - run_settings.keys()
    if dropped_runs and previous_path.exists() and not previous_path.samefile(experiment_path):
        raise ValueError(
            f"{directory} holds the results of {previous_path}, whose run {min(dropped_runs)!r} "
            f"is not in {experiment_path}. Choose another output directory."
        )
    require_job_outputs(directory, _OUTPUT_KINDS)
    for name in _OUTPUT_KINDS:
        require_writable(directory / name)
    if os.path.lexists(directory / REPORT_FILE):
        os.replace(directory / REPORT_FILE, directory / _STALE_REPORT_FILE)
    fields = {
        "settings": _SETTINGS,
        "source": source,
        "runs": run_settings,
        "labels": [cell.label for cell in cells],
        **get_system_info(),
    }
    write_json(directory / SETTINGS_FILE, fields)


def _finish_experiment(experiment: Experiment) -> None:
    directory = experiment.folder
    require_job_outputs(directory, _OUTPUT_KINDS)
    if os.path.lexists(directory / _STALE_REPORT_FILE):
        os.replace(directory / _STALE_REPORT_FILE, directory / REPORT_FILE)
    experiment.write_report()


def _write_events(run: Run, event_directory: Path) -> None:
    """Write each setting's means over seeds for TensorBoard, keeping other writers' event files."""
    import tensorboardX

    names = [name for name in run._columns if name != TRIAL_COLUMN]
    for index, setting in enumerate(run._plan.list_settings()):
        means = run.metrics[run._row_settings == index][names].groupby("step").mean()
        directory = event_directory / describe_setting(setting)
        with tempfile.TemporaryDirectory() as temporary_directory:
            with tensorboardX.SummaryWriter(temporary_directory) as writer:
                for (step, name), value in means.stack().dropna().items():
                    writer.add_scalar(name, value, step)
            [new_file] = Path(temporary_directory).iterdir()
            # A name starts with its creation time, so this job's earlier file sorts first.
            path = min(directory.glob("events.out.tfevents.*"), default=directory / new_file.name)
            with write_atomically(path) as file:
                file.write(new_file.read_bytes())
