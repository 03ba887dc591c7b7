"""The kind of a file, detected from its content. A file is replaced only by one of its kind."""

import json
import re
import zipfile
import zlib
from pathlib import Path

ARCHIVE_HEADER = "jaxrl"
CASSANDRA_SUFFIXES = (".pomdp", ".mdp")
USER_ARCHIVE = "archive that jaxrl did not write"
USER_TABLE = "table that jaxrl did not write"
USER_FILE = "data that jaxrl did not write"

_HEAD_BYTES = 2**20
_MIN_USER_TABLE_CELLS = 5  # fewer cannot hold a log or a map
_MIN_USER_FILE_BYTES = 32  # a shorter `.npz` or `.png` file counts as damaged
_PNG_SIGNATURE = b"\x89PNG"
_NPY_SIGNATURE = b"\x93NUMPY"
_REPORT_PREFIX = b'<!doctype html><html lang="en"><meta charset="utf-8"><title>'
# The kind of each tag in an archive's header, where several tags are one kind to the user.
_ARCHIVE_KINDS = {
    "belief_policy": "policy",
    "network_policy": "policy",
    "policy_arrays": "policy",
    "tabular_run": "run",
    "estimate": "model",
}
# Patterns for the header row, in order of precedence. None may match an ordinary event log.
_TABLE_HEADERS = {
    "estimate": rb",terminated,count,probability,reward$",
    "evaluation": rb",occupancy,episode_length$",
    "what_if": rb",old_action,action,(.*,)?loss$",
    "solution": rb',action(,"?action_.*)?,ties,value(,gain)?(,count)?$',
    "belief_solution": rb'^action(,(value_[^,]*|"value_([^"]|"")*"))+$',
    "sweep": rb",start_value,error_bound,converged$",
    "comparison": rb"^policy,value,regret,",
    "experiment summary": rb"^environment,agent,(.*,)?iqm,",
    "experiment scores": rb"^environment,agent,.*\bseed,.*\bstatus,steps,score\b",
    "experiment metrics": rb"^environment,agent,.*\bseed,.*\bstep,.*\btrain_return\b",
    "run": rb"\bseed,status,steps,score\b",
    "metrics": rb"\bseed,step,.*\btrain_return\b",
}


def get_output_kind(suffix: str, result: str) -> str:
    """Return the kind of file in which a `result`, such as "solution" or "image", is saved."""
    suffix = suffix.lower()
    if suffix == ".csv":
        return f"{result} table"
    if result == "image" or (suffix, result) == (".alpha", "belief_solution"):
        return f"{suffix} file"
    return _ARCHIVE_KINDS.get(result, result)


def detect_kind(path: Path, suffix: str) -> str | None:
    """Return the kind of the file at `path`, using `suffix` for a format with no signature.

    It is None if the file is missing or empty, or is a damaged file in the format of `suffix`.
    """
    if not path.is_file():
        return None
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    suffix = suffix.lower()
    if re.match(rb"PK(\x03\x04|\x05\x06)", head):
        return _detect_archive_kind(path)
    if head.startswith(_NPY_SIGNATURE):
        return ".npy file"
    if head.startswith(_PNG_SIGNATURE):
        return ".png file"
    if head.startswith(_REPORT_PREFIX):
        return "report"
    if not head:
        return None
    if suffix in (".npz", ".png"):
        # A crash can leave a file truncated or filled with zeros.
        return None if len(head.strip(b"\0")) < _MIN_USER_FILE_BYTES else USER_FILE
    if suffix == ".csv":
        return _detect_table_kind(head)
    if suffix in CASSANDRA_SUFFIXES:
        return _detect_cassandra_kind(path)
    return f"{suffix or 'plain'} file"


def _detect_archive_kind(path: Path) -> str | None:
    import numpy as np  # `jaxrl --help` imports this module

    try:
        with open(path, "rb") as file, np.load(file) as archive:
            if ARCHIVE_HEADER not in archive:
                return USER_ARCHIVE
            tag = str(json.loads(archive[ARCHIVE_HEADER].tobytes())["kind"])
            return _ARCHIVE_KINDS.get(tag, tag)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError):
        return None


def _detect_table_kind(head: bytes) -> str | None:
    # Quoted column names may contain line breaks.
    header = re.sub(rb'"[^"]*"', lambda name: re.sub(rb"[\r\n]", b" ", name[0]), head)
    header = header.splitlines()[0]
    for result, pattern in _TABLE_HEADERS.items():
        if re.search(pattern, header):
            return f"{result} table"
    cell_count = len(re.split(rb"[,;|\s]+", head.strip(), maxsplit=_MIN_USER_TABLE_CELLS))
    return USER_TABLE if cell_count >= _MIN_USER_TABLE_CELLS else None


def _detect_cassandra_kind(path: Path) -> str | None:
    text = re.sub(rb"#[^\r\n]*", b"", path.read_bytes().replace(b"\0", b"")).lower()
    if re.search(rb"observations\s*:", text):
        return "POMDP in Cassandra's format"
    return "MDP in Cassandra's format" if re.search(rb"states\s*:", text) else None
