"""Transfer of a table policy to another problem's spaces, matching states and actions by label."""

import re

import numpy as np

from jaxrl.core.finite_spaces import Discrete, FiniteSpace, get_fields, list_elements
from jaxrl.core.policy import TablePolicy
from jaxrl.core.spaces import Space
from jaxrl.core.states import States
from jaxrl.runtime.array_types import Array

# Generated field names, as a `Transition` carries none.
_PLACEHOLDER = re.compile(r"(state|action|obs|s|a)_?\d+")


def is_from_log(policy: object, states: object) -> bool:
    """Whether `policy` is a table, and it or the problem's `states` came from a log."""
    if not isinstance(policy, TablePolicy):
        return False
    return policy.states.acting is not None or getattr(states, "acting", None) is not None


def match_policy_labels(policy: TablePolicy, observations: Space, actions: Space) -> TablePolicy:
    """Restrict `policy` to its states in `observations`. An action not in `actions` becomes -1."""
    if not (isinstance(observations, FiniteSpace) and isinstance(actions, FiniteSpace)):
        raise ValueError("A policy from a log needs a problem with finite states and actions.")
    policy_actions = policy.action_space
    state_axis = int(policy.timed)
    elements, has_state = _translate_elements(
        policy.states.elements(), policy.states.space, observations, "state"
    )
    action_elements, has_action = _translate_elements(
        list_elements(policy_actions), policy_actions, actions, "action"
    )
    state_indices = np.flatnonzero(
        has_state if policy.states.acting is None else has_state & policy.states.acting
    )
    for kind, match_count, policy_space, problem_space in (
        ("state", len(state_indices), policy.states.space, observations),
        ("action", has_action.sum(), policy_actions, actions),
    ):
        if not match_count:
            raise ValueError(
                f"No {kind} of the policy, {policy_space!r}, has the label of one of the "
                f"problem's, {problem_space!r}. "
                "For a log from `rollout`, give `estimate` the problem."
            )
    state_indices = state_indices[
        np.lexsort(elements[state_indices].reshape(len(state_indices), -1).T[::-1])
    ]
    table = np.asarray(policy.table).take(state_indices, state_axis)
    numbers = np.where(has_action, actions.number(action_elements), -1).astype(np.int32)
    if policy.stochastic:
        table = table @ (numbers[:, None] == np.arange(actions.size)).astype(table.dtype)
    states = States(
        space=observations, subset=elements[state_indices], acting=np.ones(len(state_indices), bool)
    )
    table = table if policy.stochastic else numbers[table]
    return policy.replace(table=table, states=states, action_space=actions)


def _translate_elements(
    elements: Array, source: FiniteSpace, target: FiniteSpace, kind: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the elements [N, ...] of `target` with the same labels, and which [N] exist."""
    columns = np.asarray(elements).reshape(len(elements), -1)
    source_fields = list(get_fields(source).values())
    exists = np.ones(len(elements), bool)
    translated = []
    order = _match_fields(source, target, kind)
    for index, field in zip(order, get_fields(target).values(), strict=True):
        values, has_value = _translate_field(columns[:, index], source_fields[index], field)
        exists &= has_value
        translated.append(values)
    return np.stack(translated, -1).astype(np.int32).reshape(len(exists), *target.shape), exists


def _match_fields(source: FiniteSpace, target: FiniteSpace, kind: str) -> list[int]:
    """Return the index in `source` of each field of `target`: by name, or else by position."""
    source_names = _normalize_field_names(source)
    target_names = _normalize_field_names(target)
    if sorted(source_names) == sorted(target_names) and len(set(source_names)) == len(source_names):
        return list(map(source_names.index, target_names))
    has_placeholders = any(
        all(map(_PLACEHOLDER.fullmatch, get_fields(space))) for space in (source, target)
    )
    if len(source_names) == len(target_names) and (len(source_names) == 1 or has_placeholders):
        return list(range(len(source_names)))
    raise ValueError(f"The policy's {kind}s are {source!r}, the problem's {target!r}.")


def _normalize_field_names(space: FiniteSpace) -> list[str]:
    return [re.sub(r"[\W_]", "", name.casefold()) for name in get_fields(space)]


def _translate_field(
    values: np.ndarray, source: Discrete, target: Discrete
) -> tuple[np.ndarray, Array]:
    # Enum members match by name, or by value if the other field has no labels.
    is_numeric = [field.is_enum or not field.labels for field in (source, target)]
    if source == target or (all(is_numeric) and not (source.labels and target.labels)):
        return values, target.contains(values)
    normalize = str.casefold if source.is_enum or target.is_enum else str

    def list_spellings(field: Discrete, value: int) -> list[str]:
        return [normalize(str(field.label(value))), *[str(value)] * field.is_enum]

    distinct, inverse = np.unique(values, return_inverse=True)
    target_values = range(target.start, target.start + target.size)
    value_by_text = {
        text: value for value in target_values for text in list_spellings(target, value)
    }
    candidates = (
        list_spellings(source, value)[: 2 - target.is_enum] for value in distinct.tolist()
    )
    # pandas formats an integer column that has missing values as floats.
    value_by_text = {f"{text}.0": value for text, value in value_by_text.items()} | value_by_text
    absent = target.start - 1
    translated = np.array(
        [
            next((value_by_text[t] for t in texts if t in value_by_text), absent)
            for texts in candidates
        ]
    )
    return translated[inverse], (translated != absent)[inverse]
