"""`.npz` archives: named arrays, with a versioned JSON header if jaxrl wrote the file."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.formats.files import DamagedFileError, PathLike, write_atomically
from jaxrl.formats.kinds import ARCHIVE_HEADER
from jaxrl.formats.output_directories import require_unreserved
from jaxrl.runtime.validation import require_memory

FORMAT_VERSION = 1

# JSON values by name.
Header = dict[str, Any]
# Arrays by name. When writing, scalars are allowed and None is omitted.
Arrays = dict[str, Any]


def require_archive_suffix(path: PathLike) -> None:
    """Raise `ValueError` if the suffix of `path` names a data format other than `.npz`."""
    if Path(path).suffix.lower() in (".csv", ".tsv", ".json", ".xlsx", ".parquet", ".pkl"):
        raise ValueError(
            f"This is saved as .npz, not as {path}. "
            "A solution, evaluation or run also saves its table as .csv."
        )


def require_supported_version(path: PathLike, version: int) -> None:
    """Raise `ValueError` if the format `version` of `path` is newer than this release reads."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this jaxrl reads up to {FORMAT_VERSION}. "
            "Upgrade jaxrl."
        )


def select_by_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return the arrays whose names begin with `prefix`, with that prefix removed."""
    return {
        name.removeprefix(prefix): array
        for name, array in arrays.items()
        if name.startswith(prefix)
    }


def write_archive(path: PathLike, kind: str, header: Header, arrays: Arrays) -> None:
    """Write an archive atomically.

    Args:
        path: The output path.
        kind: The name by which `jaxrl.load` selects a reader.
        header: Metadata, to which the `kind` and the format version are added.
        arrays: The arrays to write. Entries that are None are omitted.

    Raises:
        ValueError: `header` is not JSON-serialisable, or `path` must not be replaced.
    """
    require_archive_suffix(path)
    try:
        text = json.dumps({"format_version": FORMAT_VERSION, "kind": kind, **header})
    except TypeError as error:
        raise ValueError(f"Labels must be text, numbers or tuples to be saved: {error}") from None
    entries = {name: array for name, array in arrays.items() if array is not None}
    require_unreserved(path, entries)
    entries[ARCHIVE_HEADER] = np.frombuffer(text.encode(), np.uint8)
    with write_atomically(path) as file:
        np.savez(file, allow_pickle=False, **entries)


def read_archive(path: PathLike) -> tuple[Header, Arrays]:
    """Read an archive, without unpickling.

    Returns:
        The header, which is empty if jaxrl did not write the file, and the arrays.

    Raises:
        DamagedFile: The file is not a complete `.npz` archive.
        ValueError: An entry is not a plain array, or the format version is too new.
        MemoryError: The arrays do not fit in memory.
    """
    arrays: Arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            require_memory(sum(item.file_size for item in archive.infolist()), f"Reading {path}")
            for entry_name in archive.namelist():
                name = entry_name.removesuffix(".npy")
                with archive.open(entry_name) as file:
                    try:
                        arrays[name] = np.lib.format.read_array(file, allow_pickle=False)
                    except ValueError as error:
                        raise ValueError(
                            f"{path}: {name!r} is not a plain array of numbers or text ({error})."
                        ) from None
        has_header = ARCHIVE_HEADER in arrays
        header = json.loads(arrays.pop(ARCHIVE_HEADER).tobytes()) if has_header else {}
    except (zipfile.BadZipFile, zlib.error, EOFError, json.JSONDecodeError) as error:
        raise DamagedFileError(f"{path} is damaged or is not an .npz file ({error}).") from None
    require_supported_version(path, header.get("format_version", 0))
    return header, arrays
