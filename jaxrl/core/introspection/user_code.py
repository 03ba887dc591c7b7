"""The distinction between the user's code and that of libraries."""

import dis
import functools
import os
import site
import sys
import sysconfig
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

# jaxrl and its dependencies. Code outside these and the standard library is the user's.
LIBRARY_PACKAGES = {
    *("jaxrl", "jax", "jaxlib", "flax", "optax", "chex"),
    *("numpy", "scipy", "pandas", "matplotlib"),
}
_SITE_DIRECTORIES = (*site.getsitepackages(), site.getusersitepackages())
_SITE_DIRECTORY_NAMES = {"site-packages", "dist-packages"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_JAXRL_DIRECTORY = str(Path(__file__).parents[2]) + os.sep


class CallSite(NamedTuple):
    """The instruction at `offset` in the user's `code`, and the function that it calls."""

    code: CodeType
    offset: int
    callee: str

    @property
    def location(self) -> str:
        """The function and line, for a message."""
        lines = (line for start, end, line in self.code.co_lines() if start <= self.offset < end)
        return f"{self.code.co_qualname}, line {next(lines, None)}"

    @property
    def keywords(self) -> tuple[str, ...]:
        """The names of the call's keyword arguments."""
        *_, previous, call = (i for i in get_instructions(self.code) if i.offset <= self.offset)
        if call.opname == "CALL_KW" or previous.opname == "KW_NAMES":
            return tuple(previous.argval)
        return ()


@functools.lru_cache(256)
def get_instructions(code: CodeType) -> list[dis.Instruction]:
    """The bytecode of `code`."""
    return [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]


def is_builtin_class(cls: type) -> bool:
    """Whether jaxrl itself defines `cls`."""
    return cls.__module__.startswith("jaxrl.")


def is_user_module(name: str | None) -> bool:
    """Whether the module is outside `LIBRARY_PACKAGES` and the standard library."""
    package = (name or "builtins").partition(".")[0]
    return package not in LIBRARY_PACKAGES and package not in sys.stdlib_module_names


@functools.cache
def is_installed_file(filename: str) -> bool:
    """Whether `filename` belongs to an installed package, and not to the user's project."""
    directories = filename.split(os.sep)
    return filename.startswith(_SITE_DIRECTORIES) or bool(_SITE_DIRECTORY_NAMES & set(directories))


@functools.cache
def is_user_file(filename: str) -> bool:
    """Whether `filename` is outside `LIBRARY_PACKAGES` and the standard library."""
    if filename.startswith((_JAXRL_DIRECTORY, "<frozen ")):
        return False
    _, separator, relative_path = filename.rpartition(f"-packages{os.sep}")
    if separator:
        return relative_path.partition(os.sep)[0] not in LIBRARY_PACKAGES
    return not filename.startswith(_STANDARD_LIBRARY)


def locate_frame(frame: FrameType) -> str:
    """The function and the current line, for a message."""
    return f"{frame.f_code.co_qualname}, line {frame.f_lineno}"


def find_call_site(traceback: Any) -> CallSite | None:
    """The user's call that led to a JAX equation, or None if jaxrl's code made the call."""
    callee = ""
    for code, offset in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        if code.co_filename.startswith(_JAXRL_DIRECTORY):
            break
        if is_user_file(code.co_filename):
            return CallSite(code, offset, callee)
        callee = code.co_qualname
    return None
