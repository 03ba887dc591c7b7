"""A finite problem's outcomes for every action of one state, checked for faults."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.env import FiniteEnv, Outcome
from jaxrl.core.introspection.faults import Faults, find_faults
from jaxrl.runtime.array_types import PyTree


def list_outcomes(
    env: FiniteEnv, state: jax.Array, only_legal: bool = False
) -> tuple[Outcome, jax.Array]:
    """A state's outcomes [A, K], and its legal actions [A].

    With `only_legal`, a legal action replaces each illegal one, whose NaN would reach a gradient.
    """
    actions = env.action_space
    legal = env.legal_actions(state)
    numbers = jnp.arange(actions.size, dtype=jnp.int32)
    if only_legal and legal is not None:
        numbers = jnp.where(legal, numbers, legal.argmax().astype(jnp.int32))
    outcomes = jax.vmap(functools.partial(env.outcome_table, state))(actions.element(numbers))
    return outcomes, jnp.ones(actions.size, bool) if legal is None else legal


def find_outcome_faults(function: Callable[[], PyTree], integer_bits: int = 64) -> Faults:
    """`find_faults` for a `function` that returns outcomes [..., K] and their legality [...].

    The codes [..., K] are 0 for outcomes that are certainly illegal or impossible.
    """
    faults = find_faults(function, integer_bits)
    if faults.codes is None:
        return faults
    outcomes, legal = faults.result
    codes, legal_codes = faults.codes
    state_codes = codes.state.reshape(*codes.reward.shape, -1).max(-1)
    merged = jnp.maximum(state_codes, jnp.maximum(codes.reward, codes.terminated))
    merged = jnp.maximum(codes.probability, merged * (outcomes.probability != 0))
    return faults._replace(codes=jnp.maximum(legal_codes[..., None], merged * legal[..., None]))


def expand_element(
    env: FiniteEnv, state: jax.Array, only_legal: bool = False
) -> tuple[Outcome, jax.Array]:
    """`list_outcomes`, in which a faulty outcome is legal and has probability NaN."""
    return _mark_faults(functools.partial(list_outcomes, env, state, only_legal))


def expand_start(env: FiniteEnv) -> Outcome:
    """`start_table`, in which a start that depends on a fault has probability NaN."""
    return _mark_faults(lambda: (env.start_table(), jnp.array(True)))[0]


def _mark_faults(function: Callable[[], PyTree]) -> tuple[Outcome, jax.Array]:
    (outcomes, legal), codes, _ = find_outcome_faults(function)
    if codes is None:
        return outcomes, legal
    probability = jnp.where(codes > 0, jnp.nan, outcomes.probability)
    return outcomes._replace(probability=probability), legal | codes.any(-1)


def describe_fault(env: FiniteEnv, state: PyTree = None, action: int | None = None) -> str | None:
    """The fault, if any, of the `state` and the action with that number; by default the start's."""

    def list_checked(env: FiniteEnv) -> PyTree:
        if state is None:
            return env.start_table(), jnp.array(True)
        return list_outcomes(env, jnp.asarray(state))

    faults = jax.jit(lambda env: find_outcome_faults(lambda: list_checked(env)))(env)
    code = 0 if faults.codes is None else np.asarray(faults.codes)[action].max()
    return faults.messages[code] if code else None
