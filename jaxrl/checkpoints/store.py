"""Checkpoints of named arrays: writing, verification and retention.

A checkpoint is the directory `checkpoints/PREFIX-ID` in an output directory. It holds the bytes of
each non-empty array as `arrays/NUMBER.npy`, and `index.json` with the names, shapes, dtypes and
checksums. The index is written last, so a checkpoint without one is incomplete. No operation waits
for another host.
"""

import contextlib
import json
import re
import shutil
import uuid
import warnings
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxrl.formats.archive import FORMAT_VERSION, Arrays, require_supported_version
from jaxrl.formats.files import DamagedFileError, write_atomically
from jaxrl.formats.output_directories import SETTINGS_FILE

CHECKPOINT_DIRECTORY = "checkpoints"
INDEX_FILE = "index.json"
LOCK_FILE = ".lock"
# The older checkpoint is the fallback if the newest is damaged.
RETAINED_CHECKPOINT_COUNT = 2
_ARRAY_DIRECTORY = "arrays"
_CHECKSUM_BLOCK_BYTES = 2**20
# A checkpoint, or a flag file with which one host signals the others.
_ENTRY_NAME = re.compile(r"(\d+|solve)-[0-9a-f]{8}|\d+\.(stop|is_terminated)")


class CheckpointWarning(RuntimeWarning):
    """A checkpoint could not be written, or a damaged one was skipped."""


class CheckpointEntry(NamedTuple):
    """The directory of a complete checkpoint, and the metadata that was saved with it."""

    path: Path
    metadata: dict[str, Any]


def write_json(path: Path, fields: dict[str, Any]) -> None:
    """Write `fields` and the format version to `path` atomically."""
    with write_atomically(path) as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=1).encode())


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that `write_json` wrote.

    Raises:
        DamagedFile: The file is not a JSON object with a format version.
        ValueError: The format version is newer than this release can read.
    """
    try:
        fields = dict(json.loads(path.read_bytes()))
        version = int(fields["format_version"])
    except (ValueError, TypeError, KeyError):
        raise DamagedFileError(f"{path} is damaged, or was not written by jaxrl.") from None
    require_supported_version(path, version)
    return fields


def list_checkpoints(output_directory: Path) -> list[CheckpointEntry]:
    """List the complete checkpoints in `output_directory`, sorted by name."""
    entries = []
    for index_path in sorted(output_directory.glob(f"{CHECKPOINT_DIRECTORY}/*/{INDEX_FILE}")):
        try:
            entries.append(CheckpointEntry(index_path.parent, read_json(index_path)["notes"]))
        except DamagedFileError:
            _emit_warning(f"Skipping the damaged checkpoint {index_path.parent}.")
    return entries


def save_checkpoint(
    output_directory: Path, prefix: str, arrays: Arrays, metadata: dict[str, Any]
) -> Path | None:
    """Write a new checkpoint.

    Args:
        output_directory: The directory of the job.
        prefix: The start of the checkpoint's name: "solve", or a training launch number.
        arrays: The arrays to save, by name.
        metadata: JSON values that `list_checkpoints` returns without reading the arrays.

    Returns:
        The checkpoint's directory. If writing fails, the result is None and a `CheckpointWarning`
        is emitted, as the job can continue without a checkpoint.
    """
    path = output_directory.resolve() / CHECKPOINT_DIRECTORY / f"{prefix}-{uuid.uuid4().hex[:8]}"
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    array_types = {name: [array.shape, array.dtype.name] for name, array in arrays.items()}
    try:
        path.mkdir(parents=True)
        for number, array in enumerate(arrays.values()):
            if array.size:
                # The array is saved as bytes, because `.npy` cannot name dtypes such as bfloat16.
                with write_atomically(_get_array_path(path, number)) as file:
                    np.save(file, array.reshape(-1).view(np.uint8), allow_pickle=False)
        index = {"notes": metadata, "arrays": array_types, "files": _compute_checksums(path)}
        write_json(path / INDEX_FILE, index)
    except (OSError, ValueError) as error:
        remove_checkpoint(path)
        reason = str(error)[:200]
        _emit_warning(f"A checkpoint could not be written in {output_directory}: {reason}")
        return None
    return path


def restore_checkpoint(path: Path) -> Arrays | None:
    """Return the arrays of a checkpoint, or warn and return None if a checksum differs."""
    index = read_json(path / INDEX_FILE)
    if index.get("files") != _compute_checksums(path):
        _emit_warning(f"Skipping the damaged checkpoint {path}.")
        return None
    arrays = {}
    for number, (name, (shape, dtype_name)) in enumerate(index["arrays"].items()):
        dtype = jnp.dtype(dtype_name)
        if 0 in shape:
            arrays[name] = np.empty(shape, dtype)
        else:
            data = np.load(_get_array_path(path, number), allow_pickle=False)
            arrays[name] = data.view(dtype).reshape(shape)
    return arrays


def prune_checkpoints(newest_first: Sequence[Path]) -> list[Path]:
    """Delete all but the first `RETAINED_CHECKPOINT_COUNT` checkpoints, and return those."""
    for path in newest_first[RETAINED_CHECKPOINT_COUNT:]:
        remove_checkpoint(path)
    return list(newest_first[:RETAINED_CHECKPOINT_COUNT])


def remove_checkpoint(path: Path) -> None:
    """Delete a checkpoint, starting with its index so that a crash leaves it incomplete."""
    if not _ENTRY_NAME.fullmatch(path.name):
        return
    with contextlib.suppress(OSError):
        (path / INDEX_FILE).unlink()
    shutil.rmtree(path, ignore_errors=True)


def remove_all(output_directory: Path) -> None:
    """Delete all checkpoints and flag files, but no file that the job did not write."""
    for path in output_directory.glob(f"{CHECKPOINT_DIRECTORY}/*"):
        remove_checkpoint(path)
        if _ENTRY_NAME.fullmatch(path.name):
            with contextlib.suppress(OSError):
                path.unlink()
    with contextlib.suppress(OSError):
        (output_directory / CHECKPOINT_DIRECTORY).rmdir()


def remove_directory(output_directory: Path) -> None:
    """Delete the checkpoints, the settings and the lock, and then the directory if it is empty."""
    remove_all(output_directory)
    with contextlib.suppress(OSError):
        for name in (SETTINGS_FILE, LOCK_FILE):
            (output_directory / name).unlink(missing_ok=True)
        output_directory.rmdir()


def _get_array_path(checkpoint_path: Path, number: int) -> Path:
    return checkpoint_path / _ARRAY_DIRECTORY / f"{number}.npy"


def _compute_checksums(checkpoint_path: Path) -> dict[str, int]:
    """Compute the CRC-32 of every file, including the metadata files of release 0.1.0."""
    checksums = {}
    for path in filter(Path.is_file, (checkpoint_path / _ARRAY_DIRECTORY).rglob("*")):
        checksum = 0
        with open(path, "rb") as file:
            while block := file.read(_CHECKSUM_BLOCK_BYTES):
                checksum = zlib.crc32(block, checksum)
        checksums[path.relative_to(checkpoint_path).as_posix()] = checksum
    return checksums


def _emit_warning(message: str) -> None:
    warnings.warn(message, CheckpointWarning, stacklevel=2)
