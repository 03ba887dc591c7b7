"""Bounded reading and atomic writing."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxrl.formats.kinds import USER_ARCHIVE, USER_FILE, USER_TABLE, detect_kind, get_output_kind

PathLike = str | os.PathLike[str]
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


class DamagedFileError(ValueError):
    """A file that jaxrl saved is truncated or corrupt."""


def decode_text(data: bytes) -> str:
    """Decode `data` as the first of UTF-8, UTF-16 and Windows-1252 that is valid for it."""
    import charset_normalizer

    # Maps and labels are unlike natural language, so the default threshold rejects them.
    matches = charset_normalizer.from_bytes(data, threshold=float("inf"), cp_isolation=_ENCODINGS)
    for encoding in _ENCODINGS:
        for match in matches:
            if encoding in match.could_be_from_charset:
                return str(match)
    raise ValueError("This is not text in UTF-8, UTF-16 or Windows-1252.")


def read_text(path: PathLike, max_bytes: int) -> str:
    """Read a text file of at most `max_bytes`, in any encoding that `decode_text` accepts."""
    with open(path, "rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"{path} is larger than the limit of {max_bytes / 1e6:g} MB.")
    try:
        return decode_text(data)
    except ValueError:
        raise ValueError(f"{path} is not a text file.") from None


def require_local_path(path: PathLike) -> None:
    """Raise `ValueError` for `~` or a URL, which would create a directory of that name."""
    if os.fspath(path).startswith("~/") or os.fspath(path) == "~":
        raise ValueError(f"Python does not expand the ~ in {path}. Use os.path.expanduser.")
    if re.match(r"\w\w+:/", os.fspath(path)):
        raise ValueError(f"{path} is a URL. Write to a local path, and then copy the file.")


def require_writable(path: PathLike, result: str | None = None) -> None:
    """Check, before a long computation, that its result can be written to `path`.

    Args:
        path: The output path.
        result: The type of result, as for `get_output_kind`. If it is None, the kind of an
            existing file is not checked.

    Raises:
        ValueError: `path` is not writable, or holds another kind of file.
    """
    require_local_path(path)
    target = Path(path).resolve()
    ancestor = next(parent for parent in target.parents if parent.exists())
    if target.is_dir():
        raise ValueError(f"{path} is a directory. Give the path of a file.")
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise ValueError(f"{path} cannot be written, as {ancestor} is not a writable directory.")
    _require_regular_writable_file(path)
    if result is not None:
        _require_same_kind(path, get_output_kind(Path(path).suffix, result))


def detect_existing_kind(path: PathLike) -> str | None:
    """Return the kind of the file that a write to `path` would replace, as `detect_kind` does."""
    target = Path(path).resolve()
    return detect_kind(target, target.suffix or Path(path).suffix)


def _require_same_kind(path: PathLike, new_kind: str | None) -> None:
    existing_kind = detect_existing_kind(path)
    # A user's file is never replaced, even if the new file's kind is not recognised either.
    is_user_file = existing_kind in (USER_ARCHIVE, USER_FILE, USER_TABLE)
    if is_user_file or existing_kind not in (None, new_kind):
        raise ValueError(
            f"{path} holds another kind of file ({existing_kind}) than this output "
            f"({new_kind or 'table'}), so it is not replaced. Choose another path, or remove it."
        )


def _require_regular_writable_file(path: PathLike) -> None:
    """Reject a device or a read-only file, which a rename would replace without an error."""
    if not os.path.exists(path) or os.path.isdir(path):
        return
    if not os.path.isfile(path):
        raise ValueError(f"{path} is not a regular file. Choose another path.")
    if not os.access(path, os.W_OK):
        raise ValueError(f"{path} is read-only. Choose another path, or make it writable.")


@contextlib.contextmanager
def write_atomically(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is complete, if both are of the same kind.

    Symbolic links are followed, permissions are preserved, and missing directories are created.
    """
    require_local_path(path)
    _require_regular_writable_file(path)
    target = Path(path).resolve()
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        if not target.parent.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
        is_replacement = target.is_file()
        mode = target.stat().st_mode & 0o600 if is_replacement else 0o666
        with open(
            temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)
        ) as file:
            if is_replacement:
                _copy_permissions(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            _require_same_kind(path, detect_kind(temporary_path, Path(path).suffix))
        os.replace(temporary_path, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the group, mode, ACL and owner. If a step fails, `destination` stays more private."""
    status = source.stat()
    with contextlib.suppress(OSError):
        if destination.stat().st_gid != status.st_gid:
            try:
                os.chown(destination, -1, status.st_gid)
            except PermissionError:
                # The new group gets only the access that all other users have.
                destination.chmod(status.st_mode & 0o707 | (status.st_mode & 0o007) << 3)
                return
        shutil.copystat(source, destination)
        if destination.stat().st_uid != status.st_uid:
            os.chown(destination, status.st_uid, -1)
