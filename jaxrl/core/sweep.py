"""Sweeps: each combination of swept values, with each seed."""

import itertools
import math
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxrl.core.env import Env
from jaxrl.core.keys import require_seed
from jaxrl.runtime.validation import require_count

MAX_TRIALS = 1_000_000


class Sweep(NamedTuple):
    """The `values` of each swept name, and the `seeds`. Trials are in that order, seeds last."""

    values: dict[str, tuple[float, ...]]
    seeds: tuple[int, ...]

    @staticmethod
    def from_arguments(sweep: object, seeds: Any, allow_text: bool = False) -> "Sweep":
        """Validate the `sweep` and `seeds` arguments of `train` or `solve`.

        Args:
            sweep: A mapping from names to lists of distinct values, or None.
            seeds: A count, or distinct seeds.
            allow_text: Whether the values may be strings.
        """
        if not isinstance(sweep, Mapping | None):
            raise TypeError(
                "sweep must map names to values, as in {'learning_rate': [1e-3, 3e-3]}, "
                f"not {reprlib.repr(sweep)}."
            )
        values = {
            name: _parse_values(name, argument, allow_text)
            for name, argument in (sweep or {}).items()
        }
        seeds = seeds.item() if getattr(seeds, "shape", None) == () else seeds
        if not isinstance(seeds, Iterable) or isinstance(seeds, str):
            require_count(seeds, "seeds")
            seeds = range(int(seeds))
        seeds = list(itertools.islice(seeds, MAX_TRIALS + 1))
        if (size := len(seeds) * math.prod(map(len, values.values()))) > MAX_TRIALS:
            raise MemoryError(f"{size:,} seeds and settings are over the limit of {MAX_TRIALS:,}.")
        for seed in seeds:
            require_seed(seed)
        return Sweep(values, _require_distinct("seeds", tuple(map(int, seeds))))

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of values of each name, followed by the number of seeds."""
        return (*map(len, self.values.values()), len(self.seeds))

    def list_settings(self) -> list[dict[str, float]]:
        """List every combination of values."""
        combinations = itertools.product(*self.values.values())
        return [dict(zip(self.values, values, strict=True)) for values in combinations]

    def get_setting(self, index: int) -> dict[str, float]:
        """Return one combination of values, without listing the others."""
        indices = np.unravel_index(index, self.shape[:-1])
        return {name: x[i] for (name, x), i in zip(self.values.items(), indices, strict=True)}

    def list_trials(self) -> list[dict[str, float]]:
        """List every setting with every `seed`."""
        return [setting | {"seed": seed} for setting in self.list_settings() for seed in self.seeds]


def describe_setting(setting: Mapping[str, float | str]) -> str:
    """Format a setting or a trial, as in `learning_rate=0.001, seed=3`."""
    texts = (value if isinstance(value, str) else f"{value:.10g}" for value in setting.values())
    return ", ".join(map("{}={}".format, setting, texts))


def apply_env_changes(env: Env, changes: Mapping[str, float]) -> Env:
    """Call `env.replace`. Without `changes`, return `env` itself, so that its model is reused."""
    typed = {
        n: float(x) if isinstance(getattr(env, n, 0), float) else x for n, x in changes.items()
    }
    return env.replace(**typed) if changes else env


def _parse_values(name: str, argument: Any, allow_text: bool) -> tuple[Any, ...]:
    values = np.asarray(list(argument) if isinstance(argument, Iterable) else argument)
    if (
        allow_text
        and values.ndim == 1
        and values.dtype.kind == "U"
        and not isinstance(argument, str)
    ):
        return _require_distinct(f"sweep[{name!r}]", tuple(values.tolist()))
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise ValueError(f"sweep[{name!r}] must be a list of numbers, not {argument!r}.")
    if np.isnan(values).any():
        raise ValueError(f"sweep[{name!r}] holds NaN.")
    # Conversion through a string keeps a float32 0.001 equal to 0.001.
    values = values.astype(str).astype(float) if values.dtype.kind == "f" else values
    return _require_distinct(f"sweep[{name!r}]", tuple(values.tolist()))


def _require_distinct(name: str, values: tuple[Any, ...]) -> tuple[Any, ...]:
    if not values or len(set(values)) < len(values):
        raise ValueError(
            f"{name} must list one value or more, all different, not {reprlib.repr(list(values))}."
        )
    return values
