"""`load`: any saved result, model file or map."""

import pkgutil
import re
import zipfile
from pathlib import Path
from typing import Any

from jaxrl.envs.registry import make
from jaxrl.formats.files import PathLike
from jaxrl.formats.maps import is_track, read_map_lines
from jaxrl.formats.output_directories import REPORT_FILE, RUN_FILE
from jaxrl.formats.pomdp_reader import SUFFIXES, read_pomdp
from jaxrl.models.cassandra import build_mdp_from_cassandra
from jaxrl.models.mdp import MDP
from jaxrl.models.pomdp import POMDP
from jaxrl.models.saving import read_saved_model
from jaxrl.offline.model import EstimatedMDP
from jaxrl.results.belief_solution import BeliefSolution
from jaxrl.results.readers import POLICY_READERS, Reader, read_saved_file
from jaxrl.results.solution import Solution
from jaxrl.training.results import Run
from jaxrl.training.tabular_results import TabularRun

_READERS: dict[str, Reader] = {
    "model": lambda header, arrays: read_saved_model(MDP, header, arrays),
    "estimate": EstimatedMDP.from_saved,
    "pomdp": POMDP.from_saved,
    "belief_solution": BeliefSolution.from_saved,
    "solution": Solution.from_saved,
    **POLICY_READERS,
    "run": Run.from_saved,
    "tabular_run": TabularRun.from_saved,
}


def load(path: PathLike, **params: Any) -> Any:
    """Load a saved result, a model file or a map.

    Args:
        path: A file or directory that jaxrl saved; an `.npz`, `.pomdp` or `.mdp` model; or a
            racetrack or maze map.
        params: Arguments for the map's environment or the model's constructor, such as `axes`.
            A policy or run that was trained with a user's module needs that `network` again.

    Returns:
        The saved model, solution, policy, run or experiment, or the map's environment.

    Raises:
        OSError: `path` cannot be read.
        ValueError: The file is damaged or in an unsupported format, or `params` do not apply.
    """
    if Path(path, REPORT_FILE).exists():
        # Resolved by name, as experiments load their problems through this module.
        experiment_class = pkgutil.resolve_name("jaxrl.experiments.results:Experiment")
        return experiment_class.from_directory(Path(path), load)
    if Path(path).is_dir():
        path = Path(path, RUN_FILE)
    if _is_cassandra_file(path):
        contents = read_pomdp(path)
        if contents.emissions is None:
            return build_mdp_from_cassandra(MDP, contents, contents.rewards[:, 0]).replace(**params)
        return POMDP.from_contents(contents).replace(**params)
    if name := detect_map_kind(path):
        map_parameter = "track" if name == "racetrack" else "maze"
        return make(name, **{map_parameter: Path(path)}, **params)
    return read_saved_file(path, _READERS, params)


def _is_cassandra_file(path: PathLike) -> bool:
    return Path(path).suffix.lower() in SUFFIXES and not zipfile.is_zipfile(path)


def detect_map_kind(path: PathLike) -> str | None:
    """Return "racetrack" or "maze" for a map, and None for an archive or a model file.

    Raises:
        ValueError: `path` is a kind of file that `load` does not read.
    """
    suffix = Path(path).suffix.lower()
    if suffix == ".alpha":
        raise ValueError(f"{path} is only an export. Save the solution as .npz to load it again.")
    with open(path, "rb") as file:
        if file.read(2) == b"PK" or suffix in (".npz", ".npy", *SUFFIXES):
            return None
    if suffix == ".toml":
        raise ValueError(f"{path} is not a problem. An experiment is for `run`.")
    if suffix == ".py":
        raise ValueError(f"{path} is code. Name a class in it, as {Path(path).stem}:Class.")
    lines = read_map_lines(path)
    # A word in the first rows is a column name or a label.
    if suffix in (".csv", ".tsv") and re.search(r"[^\W\d]{4}", str(lines[:3])):
        raise ValueError(
            f"{path} is not a map. A log is for `estimate`, and a result loads only from .npz."
        )
    return "racetrack" if is_track(lines) else "maze"
