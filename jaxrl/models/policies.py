"""Conversion of any policy to a validated table over a model's states."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl.core.introspection.faults import Faults, find_faults
from jaxrl.core.policy import (
    SUM_TOLERANCE,
    FunctionPolicy,
    Policy,
    RandomPolicy,
    TablePolicy,
)
from jaxrl.core.policy_inputs import build_table_policy, convert_to_policy, extract_policy
from jaxrl.core.policy_matching import is_from_log, match_policy_labels
from jaxrl.models.build import AxisLabels
from jaxrl.models.mdp import MDP
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.validation import require_memory

# A `Policy`, a function of the state, a table of actions or probabilities, or None for uniform.
type PolicyLike = Any


def tabulate_policy(
    labels: AxisLabels, legal: np.ndarray, policy: PolicyLike, horizon: int | None
) -> TablePolicy:
    """Return `policy` as a table over `labels.states`, with any probabilities in float64.

    Args:
        labels: The model's states and actions.
        legal: The mask [S, A] of the legal actions.
        policy: The policy to convert.
        horizon: The number of steps, which a time-dependent policy must match.

    Raises:
        ValueError: If the policy omits a state, takes an illegal action, or has another horizon.
    """
    states, actions = labels
    if policy is None or callable(policy) or isinstance(policy, Policy):
        policy = convert_to_policy(policy, states.space, actions)
    if isinstance(policy, RandomPolicy):
        policy = legal / legal.sum(1, keepdims=True)
    elif isinstance(policy, FunctionPolicy):
        policy = _evaluate_function_policy(policy, labels)
    elif isinstance(policy, Policy) and not isinstance(policy, TablePolicy):
        choices = policy.choices(states.elements(), legal)
        policy = TablePolicy(table=choices, states=states, action_space=actions)
    if not isinstance(policy, TablePolicy):
        policy = build_table_policy(policy, states, actions, timed=horizon is not None)
    if policy.timed and len(policy.table) != horizon:
        step_count = len(policy.table)
        raise ValueError(
            f"The policy depends on the time over {step_count} steps: give horizon={step_count}."
        )
    table = np.asarray(policy.table)
    if policy.states is not states:
        indices = policy.states.find(states.elements())
        if (is_missing := indices < 0).any():
            raise ValueError(
                f"The policy has no action for {is_missing.sum():,} of the problem's states, such "
                f"as {states.describe(is_missing.argmax())}."
            )
        table = table.take(indices, axis=int(policy.timed))
    if policy.stochastic:
        table = table / table.sum(-1, keepdims=True, dtype=np.float64)
    is_taken = table > 0 if policy.stochastic else table[..., None] == np.arange(actions.size)
    if (is_illegal := is_taken & ~legal).any():
        reason = "the policy takes this action, which is illegal"
        labels.raise_row_error(is_illegal.argmax() % legal.size, reason)
    return policy.replace(table=table, states=states)


def tabulate_policy_with_fallback(
    mdp: MDP, policy: PolicyLike, horizon: int | None
) -> tuple[TablePolicy, np.ndarray]:
    """Apply `tabulate_policy`, using `mdp.fallback` where the policy has no usable action.

    The fallback applies only between a log and another model, whose states and actions may differ.

    Returns:
        The table policy, and the mask [S] of the states that use the fallback.
    """
    policy = extract_policy(policy)
    uses_fallback = np.zeros(mdp.num_states, bool)
    if is_from_log(policy, mdp.states) and policy.states is not mdp.states:
        policy = match_policy_labels(policy.single(), mdp.states.space, mdp.actions)
        indices = policy.states.find(mdp.states.elements())
        if (indices[~mdp.terminal] < 0).all() and not mdp.terminal.all():
            raise ValueError(f"The policy has no state in common with {mdp.states!r}.")
        table = policy.table.take(indices, axis=int(policy.timed))
        require_memory(32 * len(table) ** policy.timed * mdp.rewards.size, "Matching the policy")
        weights = table if policy.stochastic else table[..., None] == np.arange(mdp.num_actions)
        # An action that a log lacks is only unobserved, but an illegal one in a model is an error.
        is_allowed = mdp.legal if mdp.states.acting is not None else np.True_
        weights = weights * (is_allowed & ((indices >= 0) & ~mdp.terminal)[:, None])
        remainder = 1 - weights.sum(-1, keepdims=True)
        remainder = np.where(remainder > SUM_TOLERANCE, remainder, 0)
        uses_fallback = remainder.reshape(-1, mdp.num_states).any(0) & ~mdp.terminal
        if uses_fallback.any() or policy.stochastic:
            table = weights + remainder * mdp.fallback
        else:
            table = weights.argmax(-1)
        policy = policy.replace(table=table, states=mdp.states)
    labels = AxisLabels(mdp.states, mdp.actions)
    return tabulate_policy(labels, mdp.legal, policy, horizon), uses_fallback


def _evaluate_function_policy(
    policy: FunctionPolicy, labels: AxisLabels
) -> TablePolicy | np.ndarray | Callable[..., PyTree]:
    """Return a table or probabilities [S, A], or the function itself if it cannot be traced."""
    states, actions = labels

    def select_action(element: jax.Array) -> Faults:
        faults = find_faults(lambda: policy.choose(element))
        return faults._replace(codes=0 if faults.codes is None else faults.codes.max())

    try:
        elements = states.elements().astype(np.int64)
        choices, codes, messages = jax.device_get(jax.jit(jax.vmap(select_action))(elements))
    except TypeError:  # These are JAX's tracing errors. Any other recurs on concrete values.
        return policy.function
    if codes.any():
        state = np.flatnonzero(codes)[0]
        raise ValueError(
            f"In state {states.describe(state)}, the policy depends on {messages[codes[state]]}."
        )
    if choices.dtype.kind == "f":
        return choices
    if not (is_inside := actions.contains(choices)).all():
        state = int(is_inside.argmin())
        raise ValueError(
            f"The policy gives {actions.describe(choices[state])} in state "
            f"{states.describe(state)}, which is outside {actions!r}."
        )
    return TablePolicy(table=actions.number(choices), states=states, action_space=actions)
