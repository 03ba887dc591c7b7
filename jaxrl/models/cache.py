"""The cache of environments' models, its invalidation, and the exact methods' float64 scope."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.backend.devices import use_device
from jaxrl.backend.precision import is_traced, use_float64_device
from jaxrl.core.env import Env, FiniteEnv, declares_average, require_env
from jaxrl.core.introspection.definitions import refresh_definition
from jaxrl.core.introspection.snapshots import compute_checksum
from jaxrl.models.matrix_free import MatrixFree
from jaxrl.models.matrix_free_builder import build_model
from jaxrl.models.mdp import MDP
from jaxrl.runtime.array_types import PyTree


class _CacheEntry(NamedTuple):
    """An environment's definition, and its models by the value of `matrix_free`."""

    definition: object
    models: dict[bool | None, MDP]


_CACHE: weakref.WeakKeyDictionary[Env, _CacheEntry] = weakref.WeakKeyDictionary()
# The definition that each model, and each environment inside a matrix-free one, was built from.
_DEFINITIONS: weakref.WeakKeyDictionary[Env, object] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def use_float64(*inputs: PyTree) -> Iterator[None]:
    """Compute in float64, on the CPU unless a model is large. JAX's settings are restored.

    Raises:
        TypeError: If the call or any of `inputs` is traced.
        ValueError: If the environment of a matrix-free model in `inputs` has been edited.
    """
    if is_traced(inputs):
        raise TypeError(
            "solve, evaluate and tabulate cannot run under jit, vmap or grad. "
            "Use the pure functions in jaxrl.planning."
        )
    with jax.enable_x64(True), use_device(), use_float64_device():
        for model in inputs:
            if isinstance(model, MDP) and isinstance(model.transitions, MatrixFree):
                env = model.transitions.env
                require_definition(env, _DEFINITIONS.get(env), "this matrix-free model")
        yield


def read_definition(env: Env) -> object:
    """Return a value that changes whenever the environment's model does. Needs a float64 scope."""
    if not isinstance(env, FiniteEnv):
        return None
    checksums = [compute_checksum(np.asarray(leaf)) for leaf in jax.tree.leaves(env)]
    return refresh_definition(env, _probe_model), checksums


def require_definition(env: Env, expected: object, result: str) -> None:
    """Raise a `ValueError` that names `result` if `read_definition(env)` is not `expected`."""
    if expected is not None and read_definition(env) != expected:
        raise ValueError(
            f"{type(env).__name__} was edited after {result} was computed: one of its methods, or "
            "a global, closure variable, class attribute or array that they read, has changed. "
            "Solve it again, or make the value an annotated parameter and use `replace`."
        )


def require_model_of(env: Env, model: MDP) -> None:
    """Raise a `ValueError` if `env` was edited after `model` was built. Needs a float64 scope."""
    require_definition(env, _DEFINITIONS.get(model), "this result")


def _probe_model(env: FiniteEnv) -> PyTree:
    spaces = env.observation_space, env.action_space
    state, action = (space.element(jnp.zeros((), int)) for space in spaces)
    tables = env.start_table(), env.outcome_table(state, action), env.legal_actions(state)
    return tables, env.post_decision_element(state, action), spaces, declares_average(env)


def tabulate(problem: Env) -> MDP:
    """Build the stored model of a `FiniteEnv`, over the states that its start can reach.

    The model is cached until the environment's definition or parameters change.

    Args:
        problem: A `FiniteEnv`. An `MDP` is returned unchanged.

    Returns:
        The validated `MDP`.

    Raises:
        ValueError: If `problem` is not finite, or if a reachable state has an invalid outcome.
        MemoryError: If the table would not fit in memory.
        TypeError: If it is called under `jit`, `vmap` or `grad`.
    """
    require_env(problem, unused=["final_values"])
    return get_model(problem, matrix_free=False)


def get_model(problem: Env, matrix_free: bool | None = None) -> MDP:
    """Return the problem's cached model. With `matrix_free=None`, its size selects the storage."""
    require_env(problem, unused=("discount", "horizon", "max_steps", "final_values"))
    if not isinstance(matrix_free, bool | None):
        raise ValueError(f"matrix_free must be True, False or None, not {matrix_free!r}.")
    if isinstance(problem, MDP):
        if matrix_free and not problem.is_matrix_free:
            raise ValueError(
                "matrix_free=True needs a FiniteEnv, and this problem is already a table. "
                "Omit matrix_free."
            )
        return problem
    if not isinstance(problem, FiniteEnv):
        raise ValueError(
            f"{type(problem).__name__} is not a finite problem, so it cannot be solved exactly. "
            "Exact methods need an MDP or a FiniteEnv; `evaluate` can score a policy by sampling."
        )
    with use_float64(problem):
        definition = read_definition(problem)
        if problem not in _CACHE or _CACHE[problem].definition != definition:
            _CACHE[problem] = _CacheEntry(definition, {})
        models = _CACHE[problem].models
        if matrix_free is None and False in models:
            return models[False]
        if matrix_free not in models:
            model = build_model(problem, matrix_free)
            models[matrix_free] = model
            models[model.is_matrix_free] = model
            _DEFINITIONS[model] = definition
            if isinstance(model.transitions, MatrixFree):
                env = model.transitions.env
                _DEFINITIONS[env] = read_definition(env)
    return models[matrix_free]
