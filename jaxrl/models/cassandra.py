"""Conversion between an `MDP` and the contents of a file in Cassandra's format."""

from typing import TYPE_CHECKING

import numpy as np

from jaxrl.core.finite_spaces import FiniteSpace, list_elements
from jaxrl.formats.pomdp_reader import CassandraModel
from jaxrl.models.build import build_sparse, create_csr_reader
from jaxrl.models.dense import Dense
from jaxrl.models.saving import serialize_model

if TYPE_CHECKING:
    from jaxrl.models.mdp import MDP


def build_mdp_from_cassandra[M: MDP](
    cls: type[M], contents: CassandraModel, rewards: np.ndarray
) -> M:
    """Build the MDP of `contents`, with one of `rewards` [N] for each entry of its transitions."""
    matrix = contents.transitions
    lengths = np.diff(matrix.indptr).reshape(len(contents.start), -1)
    columns = (matrix.indices, matrix.data, rewards)
    read_rows = create_csr_reader(matrix.indptr, lengths.shape[1], columns)
    options = {name: contents.names[name] for name in ("states", "actions")}
    options |= {"start": contents.start, "discount": contents.discount, **contents.settings}
    options["average"] = bool(options.get("average"))
    return cls.assemble(lengths.shape, (build_sparse, lengths, read_rows), None, "sas", options)


def convert_to_cassandra(mdp: "MDP") -> CassandraModel:
    """Return the file contents for `mdp`.

    The format has no termination, so terminating transitions lead to an added absorbing state.

    Raises:
        ValueError: If the model is matrix-free or has illegal actions.
    """
    import scipy.sparse

    _, arrays = serialize_model(mdp)
    num_states, num_actions = mdp.rewards.shape
    if not mdp.legal.all():
        raise ValueError("The format cannot hold illegal actions. Save the model as .npz.")
    rewards = arrays["outcome_rewards"]
    if isinstance(mdp.transitions, Dense):
        weights = arrays["transitions"].reshape(-1, num_states)
        rows, successors = np.nonzero(weights)
        probabilities = weights[rows, successors]
        if rewards is not None:
            rewards = rewards.reshape(-1, num_states)[rows, successors]
    else:
        rows = np.arange(num_states * num_actions).repeat(np.diff(arrays["indptr"]))
        successors = arrays["indices"]
        probabilities = arrays["data"]
    if rewards is None:
        rewards = mdp.rewards.ravel()[rows]
    state_names = format_element_names(mdp.states.space, mdp.states.elements())
    action_names = format_element_names(mdp.actions, list_elements(mdp.actions))
    start = mdp.start
    terminated = arrays.get("terminated")
    if terminated is not None or mdp.terminal.any():
        absorbing_state = num_states
        num_states += 1
        terminal_rows = np.flatnonzero(np.append(mdp.terminal, True).repeat(num_actions))
        if terminated is not None:
            successors = np.where(terminated, absorbing_state, successors)
        rows = np.append(rows, terminal_rows)
        successors = np.append(successors, np.full_like(terminal_rows, absorbing_state))
        probabilities = np.append(probabilities, np.ones(len(terminal_rows)))
        rewards = np.append(rewards, np.append(mdp.rewards, np.zeros(num_actions))[terminal_rows])
        start = np.append(start, 0)
        if isinstance(state_names, int):
            state_names = num_states
        else:
            state_names.append("ended" + "_" * ("ended" in state_names))
    # Duplicate entries are merged. Averaging differences leaves equal rewards exact.
    keys, first_indices, groups = np.unique(
        rows * num_states + successors, return_index=True, return_inverse=True
    )
    totals = np.bincount(groups, probabilities)
    base_rewards = rewards[first_indices]
    deviations = np.bincount(groups, probabilities * (rewards - base_rewards[groups]))
    mean_rewards = base_rewards + deviations / totals
    matrix = scipy.sparse.csr_array(
        (totals, np.divmod(keys, num_states)), shape=(num_states * num_actions, num_states)
    )
    return CassandraModel(
        names={"states": state_names, "actions": action_names},
        discount=mdp.discount,
        start=start,
        transitions=matrix,
        emissions=None,
        rewards=mean_rewards[:, None],
        settings={name: getattr(mdp, name) for name in ("horizon", "max_steps", "average")},
    )


def format_element_names(space: FiniteSpace, elements: np.ndarray) -> int | list[str]:
    """Return the elements' labels as text, or their count if the labels are 0, 1, 2 and so on."""
    labels = [str(space.label(element)) for element in elements]
    return len(labels) if labels == list(map(str, range(len(labels)))) else labels
