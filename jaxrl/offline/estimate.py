"""The entry point `estimate`."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from jaxrl.core.batch import Transition
from jaxrl.core.env import Env, declares_average
from jaxrl.core.finite_spaces import FiniteSpace
from jaxrl.offline.assumptions import LegalSpec, Overrides, StartSpec, TerminalSpec, interpret_log
from jaxrl.offline.logs.columns import ColumnSpec
from jaxrl.offline.logs.sources import LogInput, describe_log
from jaxrl.offline.logs.transition_counts import read_log
from jaxrl.offline.model import EstimatedMDP, get_mdp_fields
from jaxrl.offline.transition_statistics import RewardRule, build_maximum_likelihood_model
from jaxrl.runtime.array_types import ArrayLike
from jaxrl.runtime.validation import require_count, require_known, require_positive


def estimate(
    log: LogInput | Transition,
    *,
    pessimism: float = 1.0,
    state: ColumnSpec | None = None,
    action: ColumnSpec | None = None,
    next_state: ColumnSpec | None = None,
    reward: str | RewardRule | None = None,
    done: ColumnSpec | None = None,
    truncated: ColumnSpec | None = None,
    count: ColumnSpec | None = None,
    episode: ColumnSpec | None = None,
    order: ColumnSpec | None = None,
    ignore: str | Sequence[str] = (),
    decimal: str | None = None,
    terminal: TerminalSpec | None = None,
    breaks: str | None = None,
    start: StartSpec | None = None,
    legal: LegalSpec | None = None,
    min_count: int = 1,
    problem: Env | None = None,
    discount: float | None = None,
    horizon: int | None = None,
    average: bool | None = None,
) -> EstimatedMDP:
    """Estimate a model from a log of transitions, of steps, or of counts.

    Columns are matched to roles by name. Each argument from `state` to `order` names its column
    instead, or is False for none. A match by name that contradicts the data is an error, as is an
    unused column that could fill an empty role.

    Args:
        log: A CSV, TSV or Parquet file, a DataFrame, a dict of columns, or a `Transition` with
            axes [T] or [T, N] from `rollout`.
        pessimism: The scale of the reward penalty that `solve` applies to actions with few
            samples. 0 disables it.
        state: The column or columns of the state.
        action: The column or columns of the action.
        next_state: The column or columns of the next state. Without one, the rows are steps.
        reward: A column, "-cost" for a negated column, or a rule: a number, a function of
            (state, action, next_state), or a dict by next state with "*" for all others.
        done: The column that flags terminations.
        truncated: The column that flags truncations, such as time limits.
        count: The column with each transition's number of occurrences.
        episode: The column or columns that identify an episode.
        order: The column that increases within an episode.
        ignore: Columns that have no role, regardless of their names and contents.
        decimal: The decimal mark, "." or ",", if the file's numbers are ambiguous.
        terminal: The states that end an episode, or a predicate on states.
        breaks: Whether an episode that stops without a flag terminated ("end") or was truncated
            ("cut").
        start: A state, a dict of probabilities, or "uniform". Defaults to the logged starts.
        legal: "all", or a predicate on (state, action). Defaults to each state's logged actions.
        min_count: Actions with fewer samples are illegal, unless their state has no others.
        problem: The environment that produced a `Transition`, for its labels and its objective.
        discount: The model's default discount.
        horizon: The model's default horizon.
        average: Whether the model's default objective is the average reward.

    Returns:
        The maximum-likelihood model. Print it to see the assumptions and the held-out check.

    Raises:
        ValueError: If an argument or a row is invalid, or the role of a column is ambiguous.
        TypeError: If `log` has an unsupported type.
        MemoryError: If the counts or the model would not fit in memory.
    """
    require_positive(pessimism, "pessimism", allow_zero=True)
    require_count(min_count, "min_count")
    require_known(decimal or ".", (".", ","), "decimal mark")
    require_known(breaks or "cut", ("end", "cut"), "meaning of breaks")
    reward_column = None
    reward_rule = None
    if isinstance(reward, str) or reward is False:
        reward_column = reward
    else:
        reward_rule = reward
    arguments = {
        "state": state,
        "action": action,
        "next_state": next_state,
        "done": done,
        "truncated": truncated,
        "count": count,
        "episode": episode,
        "order": order,
        "reward": reward_column,
    }
    role_specs = {role: spec for role, spec in arguments.items() if spec is not None}
    ignored_names = [ignore] if isinstance(ignore, str) else list(map(str, ignore))
    if isinstance(log, Transition):
        if role_specs or ignored_names:
            argument = min(role_specs, default="ignore")
            raise ValueError(f"A Transition has no columns to name, so {argument} does not apply.")
        log, role_specs = _convert_to_table(log, problem)
    elif problem is not None:
        raise ValueError(
            f"problem applies only to a Transition, but log is a {type(log).__name__}."
        )
    objective = {"discount": discount, "horizon": horizon, "average": bool(average)}
    if problem is not None and (discount, horizon, average) == (None, None, None):
        declared = {"discount": problem.discount, "horizon": problem.horizon}
        objective = {"average": True} if declares_average(problem) else declared
    counts = read_log(
        log,
        role_specs,
        ignored_names,
        decimal,
        breaks_terminate=breaks == "end",
        has_start=start is not None,
    )
    overrides = Overrides(reward_rule, terminal, breaks, start, legal, min_count)
    try:
        interpreted = interpret_log(counts, overrides)
    except ValueError as error:
        raise ValueError(f"{describe_log(log)}: {error}") from error
    mdp = build_maximum_likelihood_model(
        interpreted.statistics,
        interpreted.labels,
        interpreted.legal,
        start=interpreted.start,
        **objective,
    )
    return EstimatedMDP(
        **get_mdp_fields(mdp),
        evidence=interpreted.statistics,
        pessimism=pessimism,
        notes=tuple(interpreted.assumptions.items()),
    )


def _convert_to_table(
    transitions: Transition, problem: Env | None
) -> tuple[pa.Table, dict[str, ColumnSpec]]:
    """Concatenate the steps of each environment instance. Also return the columns of each role."""
    shape = np.shape(transitions.reward)
    if len(shape) not in (1, 2) or not np.size(transitions.reward):
        raise ValueError(f"A Transition must have axes [T] or [T, N], not {list(shape)}.")
    is_truncated = np.array(transitions.truncated, bool)
    is_truncated[-1] = True

    def flatten_steps(array: ArrayLike) -> np.ndarray:
        by_instance = np.asarray(array).swapaxes(0, len(shape) - 1)
        return by_instance.reshape(-1, *by_instance.shape[len(shape) :])

    columns = {
        "reward": flatten_steps(transitions.reward),
        "terminated": flatten_steps(transitions.terminated),
        "truncated": flatten_steps(is_truncated),
    }
    role_specs: dict[str, ColumnSpec] = {
        "done": "terminated",
        "truncated": "truncated",
        "order": False,
    }
    observation_space = problem.observation_space if problem else None
    action_space = problem.action_space if problem else None
    for role, array, space in (
        ("state", transitions.obs, observation_space),
        ("action", transitions.action, action_space),
        ("next_state", transitions.next_obs, observation_space),
    ):
        if not hasattr(array, "dtype") or np.dtype(array.dtype).kind not in "biu":
            received = getattr(array, "dtype", type(array).__name__)
            raise ValueError(
                f"The {role}s of log must be an integer array, not {received}. Bin them first."
            )
        values = flatten_steps(array)
        if isinstance(space, FiniteSpace):
            fields = space.columns(values, "")
        else:
            values = values.reshape(len(values), -1).T
            fields = {str(index) * (len(values) > 1): field for index, field in enumerate(values)}
        names = [f"{role}_{name}".rstrip("_") for name in fields]
        role_specs[role] = names
        for name, field in zip(names, fields.values(), strict=True):
            columns[name] = list(map(str, field)) if isinstance(field, list) else field
    return pa.table(columns), role_specs
