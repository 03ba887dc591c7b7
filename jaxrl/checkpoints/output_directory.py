"""Exclusive use of an output directory by one job, which its saved settings identify."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxrl.checkpoints.fingerprints import (
    Probe,
    compute_fingerprint,
    compute_trace_digests,
    describe_trace_context,
    get_system_info,
)
from jaxrl.checkpoints.store import LOCK_FILE, read_json, write_json
from jaxrl.formats.files import PathLike, require_local_path
from jaxrl.formats.output_directories import SETTINGS_FILE, locked_directory
from jaxrl.runtime import distributed


@contextlib.contextmanager
def lock_output_directory(
    out: PathLike | None,
    get_settings: Callable[[], dict[str, Any]],
    output_names: Iterable[str],
    probes: Mapping[str, Probe] | None = None,
) -> Iterator[Path | None]:
    """Lock the output directory for a job. The primary process locks it on behalf of all.

    Args:
        out: The directory, which is created if necessary. With None, nothing is locked.
        get_settings: Returns the arguments that identify the job, whose fingerprint is saved.
        output_names: The files that the job writes. A directory without saved settings must
            contain none of them.
        probes: As for `compute_trace_digests`.

    Yields:
        The directory, or None.

    Raises:
        ValueError: `out` names a file, is locked by another process, or belongs to another job.
    """
    if out is None:
        yield None
        return
    require_local_path(out)
    directory = Path(out)
    if directory.suffix.lower() == ".npz" or directory.is_file():
        raise ValueError(f"out must be a directory; got the file name {out}.")
    with contextlib.ExitStack() as stack:

        def claim_directory() -> None:
            stack.enter_context(_lock_directory(directory))
            _record_or_verify_job(directory, get_settings(), output_names, probes or {})

        distributed.run_on_primary(claim_directory)
        yield directory


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    import filelock

    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / LOCK_FILE).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(
            f"{directory} is in use by another process. Wait for it to end, or choose another "
            "output directory."
        ) from None
    with lock:
        token = locked_directory.set(directory.resolve())
        try:
            yield
        finally:
            locked_directory.reset(token)


def _record_or_verify_job(
    directory: Path,
    settings: dict[str, Any],
    output_names: Iterable[str],
    probes: Mapping[str, Probe],
) -> None:
    settings_path = directory / SETTINGS_FILE
    if settings_path.exists():
        _verify_job(directory, read_json(settings_path), settings, probes)
    elif existing_names := [name for name in output_names if (directory / name).exists()]:
        raise ValueError(
            f"{directory} already holds {existing_names[0]}, which this job did not write. "
            "Choose another output directory, or move it."
        )
    else:
        traces = {describe_trace_context(): compute_trace_digests(settings, probes)}
        fields = {"settings": compute_fingerprint(settings), "traces": traces, **get_system_info()}
        write_json(settings_path, fields)


def _verify_job(
    directory: Path, saved: dict[str, Any], settings: dict[str, Any], probes: Mapping[str, Probe]
) -> None:
    is_legacy = "traces" not in saved  # release 0.1.0 did not record them
    fingerprint = json.loads(json.dumps(compute_fingerprint(settings, is_legacy)))
    _require_same_settings(directory, saved.get("settings"), fingerprint)
    saved_digests = saved.get("traces", {}).get(describe_trace_context(), {})
    traced_settings = {name: value for name, value in settings.items() if name in saved_digests}
    for name, digest in compute_trace_digests(traced_settings, probes).items():
        if digest != saved_digests[name]:
            raise ValueError(
                f"{directory} holds a job whose {name} computed other results: a file or other "
                "external data that its code reads has changed. Restore that data, or choose "
                "another output directory."
            )


def _require_same_settings(directory: Path, saved: Any, current: Any, name: str = "") -> None:
    """Raise an error that names the first JSON value in which `saved` and `current` differ."""
    if isinstance(saved, dict) and isinstance(current, dict):
        for key in current | saved:
            child_name = f"{name}.{key}".lstrip(".")
            _require_same_settings(directory, saved.get(key), current.get(key), child_name)
    elif json.dumps(saved) != json.dumps(current):
        raise ValueError(
            f"{directory} holds a job with other settings: {name or 'all'} is {str(saved)[:80]} "
            f"there and {str(current)[:80]} here. Choose another output directory, or remove it."
        )
