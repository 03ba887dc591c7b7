"""Alignment of pandas arguments by label, given the meaning of each argument's axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl.core.finite_spaces import Discrete, FiniteSpace, get_fields
from jaxrl.core.labels import (
    Axis,
    align_labels,
    is_default_index,
    is_pandas,
    iterate_indexes,
    split_levels,
)
from jaxrl.core.states import States
from jaxrl.models.build import AxisLabels
from jaxrl.models.inputs import LabelsLike, TableLike, create_axis_labels, is_mask_series


def has_labels(value: TableLike) -> bool:
    """Return whether `value` is, or is a list of, pandas objects with a non-default index."""
    return any(iterate_indexes(value, 3))


def find_shape(value: TableLike) -> tuple[int, ...]:
    """Return the shape of an array or of nested lists, with the maximum where sizes differ."""
    if not isinstance(value, list | tuple):
        return np.shape(value)
    return len(value), *map(max, zip(*map(find_shape, value), strict=False))


def align_arguments(
    shape: tuple[int, int],
    axes: str,
    transitions: TableLike,
    rewards: TableLike,
    options: dict[str, Any],
) -> tuple[TableLike, TableLike, dict[str, Any]]:
    """Return `transitions` and `rewards` in model order, and `options` with inferred labels."""
    terminal = options.get("terminal") if is_mask_series(options.get("terminal")) else None
    values = (transitions, rewards, options.get("legal"), options.get("start"), terminal)
    if not any(map(has_labels, values)):
        return transitions, rewards, options
    labels = create_axis_labels(shape, options.get("states"), options.get("actions"))
    state, action = _get_axes(labels)
    layouts = (
        _get_transition_axes(labels, axes),
        _find_reward_axes(rewards, labels, axes),
        (state, action),
        (state,),
        (state,),
    )
    arguments = list(zip(values, layouts, strict=True))
    for axis_name, size in zip(("state", "action"), shape, strict=True):
        if options.get(f"{axis_name}s") is None:
            options = options | {f"{axis_name}s": _infer_labels(axis_name, size, arguments)}
    labels = create_axis_labels(shape, options["states"], options["actions"])
    transitions = align_labels(transitions, "transitions", *_get_transition_axes(labels, axes))
    return transitions, align_rewards(rewards, labels, axes), options


def align_rewards(rewards: TableLike, labels: AxisLabels, axes: str) -> TableLike:
    """Return `rewards` in the model's order, in a shape that `read_rewards` accepts for `axes`."""
    layout = _find_reward_axes(rewards, labels, axes)
    aligned = align_labels(rewards, "rewards", *layout)
    if not (layout and len(layout[0]) == 2 and is_pandas(rewards)) or axes == "sas":
        return aligned
    if is_default_index(rewards.index):
        return aligned
    aligned = aligned.reshape(*labels.shape, *aligned.shape[1:])
    return aligned.swapaxes(0, 1) if aligned.ndim == 3 else aligned


def align_emissions(
    emissions: TableLike, labels: AxisLabels, observations: LabelsLike
) -> tuple[TableLike, States, LabelsLike]:
    """Return `emissions` [A, S, O] or [S, O] in order, the states and the observation labels."""
    shape = find_shape(emissions)
    states = labels.states
    layout = (*_get_axes(labels)[::-1], {"observation": Discrete(shape[-1])})[-len(shape) :]
    if states.space == Discrete(len(states)):
        state_labels = _infer_labels("state", len(states), [(emissions, layout)])
        states = states if state_labels is None else States(space=Discrete(state_labels))
    if observations is None:
        observations = _infer_labels("observation", shape[-1], [(emissions, layout)])
    space = Discrete(shape[-1] if observations is None else observations)
    layout = ({"action": labels.actions}, {"state": states}, {"observation": space})[-len(shape) :]
    return align_labels(emissions, "observation probabilities", *layout), states, observations


def _get_axes(labels: AxisLabels) -> tuple[Axis, Axis]:
    return {"state": labels.states}, {"action": labels.actions}


def _get_transition_axes(labels: AxisLabels, axes: str) -> tuple[Axis, ...]:
    state, action = _get_axes(labels)
    return (action, state, state) if axes == "ass" else (state, action, state)


def _find_reward_axes(rewards: TableLike, labels: AxisLabels, axes: str) -> tuple[Axis, ...]:
    """Return the axes of R(s), R(s, a) or R(s, a, s'); none if `rewards` has no labels."""
    if not has_labels(rewards):
        return ()
    shape = find_shape(rewards)
    if len(shape) > 2:
        return _get_transition_axes(labels, axes)
    state, action = _get_axes(labels)
    if is_pandas(rewards) and not is_default_index(rewards.index):
        level_count = len(get_fields(labels.states.space)) + len(get_fields(labels.actions))
        has_pairs = rewards.index.nlevels == level_count
    else:
        has_pairs = shape[0] == labels.shape[0] * labels.shape[1]
    if has_pairs and shape[0] != labels.shape[0]:
        return {**state, **action}, state
    return state, action


def _infer_labels(
    axis_name: str, size: int, arguments: Sequence[tuple[TableLike, Sequence[Axis]]]
) -> list[Any] | None:
    """Return the labels of the first complete `axis_name` axis; None for 0 to `size` - 1."""
    for value, layout in arguments:
        for position, index in iterate_indexes(value, len(layout)):
            if axis_name in layout[position]:
                spaces: dict[str, FiniteSpace] = {
                    name: axis.space if isinstance(axis, States) else axis
                    for name, axis in layout[position].items()
                }
                labels = split_levels(index, spaces)[axis_name][0].unique().tolist()
                if len(labels) == size:
                    return None if set(labels) == set(range(size)) else labels
    return None
