"""Environments: pytrees of pure functions, written for one instance."""

import contextlib
import os
import reprlib
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.typing import DTypeLike

from jaxrl.core.finite_spaces import FiniteSpace, convert_to_finite_space
from jaxrl.core.introspection.faults import convert_to_flag
from jaxrl.core.introspection.members import (
    copy_explicit_members,
    record_class_body,
    require_members_read,
    track_explicit_members,
)
from jaxrl.core.spaces import Space
from jaxrl.core.struct import Struct
from jaxrl.runtime.array_types import PyTree


class Env(Struct):
    """A sequential decision problem. Annotated class attributes are its parameters.

    Subclasses define `observation_space`, `action_space`, `reset` and `step`, for one instance.

    Attributes:
        discount: The discount of the problem's objective, if it declares one.
        horizon: The number of steps in that objective, if finite.
        max_steps: The step at which `rollout` truncates an episode. Scores of finite problems
            ignore it.
    """

    discount: float | None = None
    horizon: int | None = None
    max_steps: int | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        record_class_body(cls)
        track_explicit_members(cls)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the named parameters changed, validated like a new instance."""
        result = super().replace(**changes)
        copy_explicit_members(self, result, changes)
        return result

    @property
    def observation_space(self) -> Space:
        """The space of `observe`'s results."""
        raise NotImplementedError(f"{type(self).__name__} must define observation_space.")

    @property
    def action_space(self) -> Space:
        """The space of `step`'s actions."""
        raise NotImplementedError(f"{type(self).__name__} must define action_space.")

    @property
    def time_limit(self) -> int | None:
        """The step at which a rollout truncates an episode."""
        return min((n for n in (self.max_steps, self.horizon) if n is not None), default=None)

    def reset(self, key: jax.Array) -> PyTree:
        """Sample a start state.

        Args:
            key: A random key.

        Returns:
            The state: any pytree of arrays.
        """
        raise NotImplementedError(f"{type(self).__name__} must define reset(key).")

    def step(self, key: jax.Array, state: PyTree, action: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        """Sample one transition. It must be pure and traceable.

        Args:
            key: A random key.
            state: The current state.
            action: An element of `action_space`.

        Returns:
            The next state, with the structure, shapes and dtypes of `state`; the scalar reward;
            and whether the episode terminated.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step(key, state, action).")

    def observe(self, state: PyTree) -> PyTree:
        """Return the element of `observation_space` for `state`; by default the state itself."""
        return state

    def legal_actions(self, state: PyTree) -> jax.Array | None:
        """Return the mask [A] of legal actions in `state`, or None if all are always legal."""
        return None


class Outcome(NamedTuple):
    """One possible result of a step or, if its fields have a leading axis [K], K results.

    Attributes:
        probability: The probability of this result.
        state: The next state.
        reward: The reward of the step.
        terminated: Whether the episode ends.
    """

    probability: PyTree
    state: PyTree
    reward: PyTree = 0.0
    terminated: PyTree = False


class FiniteEnv(Env):
    """A problem that defines p(s', r | s, a) once, from which its sampler and its model derive.

    Subclasses define `states` and `actions` (each `Fields`, a count, a `range` or an `IntEnum`),
    `start`, `outcomes` and optionally `legal` and `post_decision`.
    """

    @property
    def states(self) -> Any:
        """Every state that could occur; only those reachable from the start are tabulated."""
        raise NotImplementedError(f"{type(self).__name__} must define states.")

    @property
    def actions(self) -> Any:
        """Every action."""
        raise NotImplementedError(f"{type(self).__name__} must define actions.")

    def start(self) -> PyTree:
        """Return the start state or, for a random start, an `Outcome` or a list of them."""
        raise NotImplementedError(f"{type(self).__name__} must define start().")

    def outcomes(self, state: PyTree, action: PyTree) -> Outcome | list[Outcome]:
        """List the possible results of an action. It must be pure and traceable.

        Args:
            state: An integer or, for `Fields`, a named tuple of integers.
            action: Likewise.

        Returns:
            An `Outcome` or a list of them. The probabilities sum to 1, and any may be 0.
        """
        raise NotImplementedError(f"{type(self).__name__} must define outcomes(state, action).")

    def legal(self, state: PyTree, action: PyTree) -> PyTree:
        """Return whether `action` may be taken in `state`. Both are as in `outcomes`."""
        return True

    def post_decision(self, state: PyTree, action: PyTree) -> PyTree:
        """Optionally return the post-decision state of `state` and `action`, one of `states`.

        Pairs with the same result must have the same probabilities of each next state and of
        termination. Their rewards may differ.
        """
        return None

    @property
    def observation_space(self) -> FiniteSpace:
        return _convert_to_integer_space(self.states)

    @property
    def action_space(self) -> FiniteSpace:
        return _convert_to_integer_space(self.actions)

    def start_table(self) -> Outcome:
        """Return `start` as an `Outcome` of arrays [K], with states [K, *shape]."""

        def build_table() -> Outcome:
            start = self.start()
            if (
                isinstance(start, list)
                and not self.observation_space.shape
                and not isinstance(start[0], tuple)
            ):
                raise TypeError(
                    "For a random start, return an Outcome(probability, state) for each."
                )
            first = start[0] if isinstance(start, list) and start else start
            return self._stack_outcomes(
                start if isinstance(first, Outcome) else Outcome(1.0, start)
            )

        return _call_definition(build_table)

    def outcome_table(self, state: PyTree, action: PyTree) -> Outcome:
        """Return `outcomes` as an `Outcome` of arrays [K], with states [K, *shape]."""
        states = self.observation_space
        actions = self.action_space

        def build_table(state: jax.Array, action: jax.Array) -> Outcome:
            return self._stack_outcomes(self.outcomes(states.unpack(state), actions.unpack(action)))

        return _call_definition(build_table, states.pack(state), actions.pack(action))

    def post_decision_element(self, state: PyTree, action: PyTree) -> jax.Array | None:
        """Call `post_decision` with, and return its result as, elements of the spaces."""
        states = self.observation_space
        actions = self.action_space

        def compute_element(state: jax.Array, action: jax.Array) -> jax.Array | None:
            result = self.post_decision(states.unpack(state), actions.unpack(action))
            return None if result is None else states.pack(result)

        return _call_definition(compute_element, state, action)

    def reset(self, key: jax.Array) -> PyTree:
        return self.observation_space.unpack(_sample_outcome(key, self.start_table()).state)

    def step(self, key: jax.Array, state: PyTree, action: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        _, state, reward, terminated = _sample_outcome(key, self.outcome_table(state, action))
        return self.observation_space.unpack(state), reward.astype(jnp.float32), terminated

    def observe(self, state: PyTree) -> jax.Array:
        return self.observation_space.pack(state)

    def legal_actions(self, state: PyTree) -> jax.Array | None:
        if type(self).legal is FiniteEnv.legal:
            return None
        states = self.observation_space
        actions = self.action_space

        def is_legal(state: jax.Array, action: jax.Array) -> jax.Array:
            return jnp.asarray(self.legal(states.unpack(state), actions.unpack(action)), bool)

        all_actions = actions.element(jnp.arange(actions.size, dtype=jnp.int32))
        return _call_definition(jax.vmap(is_legal, (None, 0)), self.observe(state), all_actions)

    def _stack_outcomes(self, outcomes: PyTree) -> Outcome:
        space = self.observation_space
        outcomes = [outcomes] if isinstance(outcomes, Outcome) else outcomes
        if not outcomes or not all(
            isinstance(outcome, tuple) and 2 <= len(outcome) <= 4 for outcome in outcomes
        ):
            raise TypeError(
                f"{type(self).__name__} must return an Outcome(probability, state, reward, "
                "terminated) or a list of them."
            )
        parts = []
        for probability, state, reward, terminated in (Outcome(*outcome) for outcome in outcomes):
            state = space.pack(state)
            scalars = [jnp.asarray(probability, float), jnp.asarray(reward, float)]
            terminated = jnp.asarray(terminated)
            is_float = jnp.issubdtype(terminated.dtype, jnp.floating)
            scalars.append(convert_to_flag(terminated) if is_float else terminated.astype(bool))
            batch_shape = state.shape[: state.ndim - len(space.shape)]
            batch_shape = jnp.broadcast_shapes(batch_shape, *(number.shape for number in scalars))
            probability, reward, terminated = (
                jnp.broadcast_to(x, batch_shape).ravel() for x in scalars
            )
            state = jnp.broadcast_to(state, batch_shape + space.shape).reshape(-1, *space.shape)
            parts.append((probability, state, reward, terminated))
        return Outcome(*map(jnp.concatenate, zip(*parts, strict=True)))


def require_env(problem: object, unused: Collection[str] = ()) -> None:
    """Raise a `TypeError` that names the remedy unless `problem` is a well-formed `Env`.

    Args:
        problem: What the user passed as a problem.
        unused: Members that the caller overrides or ignores, so that their values do not matter:
            any of "discount", "horizon", "max_steps" and "final_values".
    """
    if isinstance(problem, Env):
        require_members_read(problem, unused)
        return
    if isinstance(problem, type):
        advice = f"Make an instance of it: {problem.__name__}()."
    elif isinstance(problem, str | os.PathLike):
        entry_point = "load" if os.path.exists(problem) else "make"
        advice = f"Use jaxrl.{entry_point}({os.fspath(problem)!r})."
    else:
        advice = "See jaxrl.make, jaxrl.load, MDP.from_dense and MDP.from_gymnasium."
    raise TypeError(f"Expected an environment or an MDP, not {reprlib.repr(problem)}. {advice}")


def declares_average(env: Env) -> bool:
    """Whether the problem sets `average = True`, making its objective the average reward."""
    return getattr(env, "average", False) is True


def draw_index(key: jax.Array, weights: jax.Array) -> jax.Array:
    """Sample an index in proportion to `weights` [K], by inverse transform sampling."""
    weights = jnp.asarray(weights, jnp.float32)
    cumulative = jnp.cumsum(weights)
    exceeds_sample = cumulative > jax.random.uniform(key, dtype=jnp.float32) * cumulative[-1]
    # Parallel sums round unevenly, so a zero weight could otherwise be drawn.
    is_possible = weights > 0
    last_possible = jnp.max(jnp.where(is_possible, jnp.arange(len(weights)), 0))
    return jnp.argmax((exceeds_sample & is_possible).at[last_possible].set(True)).astype(jnp.int32)


def _sample_outcome(key: jax.Array, table: Outcome) -> Outcome:
    index = draw_index(key, table.probability)
    return Outcome(*(column[index] for column in table))


def _call_definition(function: Callable[..., PyTree], *elements: PyTree) -> PyTree:
    """Return `function(*elements)`, for a `function` that calls the user's methods.

    In a float64 scope the `elements` are int64, as JAX divides and takes logarithms of int32 in
    float32. The NumPy arrays that `function` reads are copied: JAX caches an array's conversion
    for as long as a trace holds it, whatever the precision asked for next, and a user's global
    table is read in float64 to solve and in float32 to sample.
    """

    def trace_with_dtype(dtype: DTypeLike) -> PyTree:
        arguments = [jnp.asarray(element).astype(np.dtype(dtype)) for element in elements]
        return jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()

    try:
        traced, shapes = trace_with_dtype(jnp.result_type(int))
    except TypeError:
        # `lax.cond` and `lax.scan` require equal dtypes, and the user's other value may be int32.
        traced = None
        with contextlib.suppress(TypeError):
            traced, shapes = trace_with_dtype(np.int32)
        if traced is None or _rounds_integers(traced.jaxpr):
            raise
    constants = [np.array(c) if isinstance(c, np.ndarray) else c for c in traced.consts]
    results = jax.core.eval_jaxpr(traced.jaxpr, constants)
    return jax.tree.unflatten(jax.tree.structure(shapes), map(jnp.asarray, results))


def _rounds_integers(jaxpr: Any) -> bool:
    """Whether `jaxpr` converts an int32 to a float32."""
    return any(
        [x.aval.dtype for x in (*equation.invars, *equation.outvars)] == [np.int32, np.float32]
        or any(map(_rounds_integers, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _convert_to_integer_space(values: object) -> FiniteSpace:
    space = convert_to_finite_space(values)
    if space.needs_python:
        # `action == "repair"` would silently be False for a traced integer.
        raise TypeError(
            "The states and actions of a FiniteEnv are integers: give a count, a range with "
            f"step 1, or an enum.IntEnum to name them, not the labels in {space!r}."
        )
    return space
