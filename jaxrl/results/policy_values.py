"""Exact analysis of a policy: occupancy, episode lengths and gradients."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxrl.core.env import Env, FiniteEnv
from jaxrl.core.policy import TablePolicy
from jaxrl.models.cache import require_model_of, use_float64
from jaxrl.models.inputs import read_start
from jaxrl.planning import occupancy, policy_evaluation
from jaxrl.planning.host_loop import SolverOutput
from jaxrl.planning.occupancy import Stage
from jaxrl.planning.sensitivity import (
    affects_discrete_outputs,
    compute_model_gradient,
    compute_parameter_gradients,
    get_real_parameters,
)
from jaxrl.planning.tasks import Task, get_task
from jaxrl.results.base import StateValues, compute_start_value
from jaxrl.results.convergence import warn_if_stopped
from jaxrl.runtime.validation import require_known, require_memory

_MODEL_PARTS = ("rewards", "transitions", "discount")


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PolicyValues(StateValues):
    """A `policy` with its values on a `problem`. Other properties are computed on first use."""

    policy: TablePolicy
    problem: Env | None

    def _run_evaluation(self, solver: Callable[..., SolverOutput], *args: object) -> np.ndarray:
        with use_float64(self._model):
            output = solver(self._model, self.policy, *args)
        warn_if_stopped(output, policy_evaluation.EVALUATION_OPTIONS)
        return output.values if output.gains is None else output.gains

    @functools.cached_property
    def termination(self) -> np.ndarray:
        """The probability [S] that an episode from each state terminates, within any horizon."""
        solver = policy_evaluation.compute_termination_probabilities
        return np.clip(self._run_evaluation(solver, self.horizon), 0, 1)

    @property
    def termination_probability(self) -> float:
        """The probability that an episode from the start terminates, within any horizon."""
        return min(1.0, compute_start_value(self._model.start, self.termination))

    @functools.cached_property
    def episode_lengths(self) -> np.ndarray:
        """The expected number of steps [S] from each state to termination or the horizon."""
        return self._run_evaluation(policy_evaluation.compute_episode_lengths, self.horizon)

    @property
    def episode_length(self) -> float:
        """The expected length of an episode from the start; infinite if it may not terminate."""
        return compute_start_value(self._model.start, self.episode_lengths)

    @functools.cached_property
    def bias(self) -> np.ndarray:
        """For the average reward, the expected sum [S] of future rewards minus the gain."""
        self._require_average("bias")
        return self.values - self._run_evaluation(
            policy_evaluation.compute_policy_gains,
            policy_evaluation.EVALUATION_OPTIONS,
            self.values,
        )

    @functools.cached_property
    def occupancy(self) -> np.ndarray:
        """The expected discounted visits [S] to each state; for the average, `stationary`."""
        with use_float64(self._model):
            stages = self._iterate_stages(self._model.start)
            return np.asarray(sum(stage.visits for stage in stages))

    @functools.cached_property
    def stationary(self) -> np.ndarray:
        """The long-run fraction [S] of steps in each state. The remainder to 1 has terminated."""
        if self.policy.timed:
            raise ValueError("A policy that depends on the time has no stationary distribution.")
        with use_float64(self._model):
            return occupancy.compute_stationary_distribution(self._build_chain(), self._model.start)

    def _build_chain(self) -> Task:
        """Build the Markov chain that the policy induces."""
        return get_task(self._model).restrict_to_table(self.policy.table)

    def _iterate_stages(self, start: np.ndarray) -> Iterator[Stage]:
        """Return the weight of each state and action in the objective, given `start` [S]."""
        task = get_task(self._model)
        is_active = ~self._model.finished
        if self.horizon is not None:
            stages = occupancy.iterate_stages(task, self.policy, start, self.discount, self.horizon)
        else:
            chain = self._build_chain()
            if self.objective.average:
                visits = occupancy.compute_stationary_distribution(chain, start)
            else:
                visits = occupancy.compute_discounted_visits(chain, start, self.discount)
            stages = iter([Stage(visits, self.policy.table)])
        return (stage._replace(visits=np.where(is_active, stage.visits, 0)) for stage in stages)

    def gradient(self, *names: str, start: Any = None) -> dict[str, float | np.ndarray]:
        """Differentiate the value from the start, by implicit differentiation.

        With the policy fixed, the derivative is the sum over states s and actions a of
        d(s, a) * (dR(s, a) + d(discount * P(s, a)) . V), where d is the discounted occupancy.

        Args:
            names: Parameters of the environment, "discount", "rewards" (expected, [S, A]) or
                "transitions" ([S, A, S]). By default every real parameter, or a model's rewards.
            start: A state, a dict or probabilities [S] that replace the problem's start.

        Returns:
            For each name, the derivative, in the shape of that parameter. By default, a parameter
            that acts only through integers has NaN.

        Raises:
            ValueError: A name is unknown or static, or the value has no derivative.
        """
        mdp = self._model
        env = self.problem
        params = get_real_parameters(env) if isinstance(env, FiniteEnv) else {}
        is_default = not names
        names = names or tuple(params) or ("rewards",)
        static_names = env.get_static_names() if isinstance(env, FiniteEnv) else ()
        for name in names:
            if name in static_names and name not in _MODEL_PARTS:
                raise ValueError(
                    f"{name} is static, so it has no derivative. Only a float has one."
                )
            require_known(name, (*params, *_MODEL_PARTS), "name to differentiate by")
        distribution = mdp.start if start is None else read_start(start, mdp.terminal, mdp.states)
        self._require_derivative(names, distribution)
        if "transitions" in names and "transitions" not in params:
            require_memory(24 * mdp.rewards.size * mdp.num_states, "The gradient [S, A, S]")
        with use_float64(mdp):
            iterate_stages = functools.partial(self._iterate_stages, distribution)
            if self.horizon is None:  # the single stage is computed once for all names
                iterate_stages = functools.partial(iter, list(iterate_stages()))
            values = np.atleast_2d(self.values)
            gradients = {
                name: compute_model_gradient(mdp, name, iterate_stages(), values, self.discount)
                for name in names
                if name not in params
            }
            if selected := {name: params[name] for name in names if name in params}:
                assert isinstance(env, FiniteEnv)
                require_model_of(env, mdp)
                start_values = None  # a `start` argument does not depend on the parameters
                if start is None:
                    start_values = (
                        self._select_time_step(self.values, 0) if self.gains is None else self.gains
                    )
                gradients |= compute_parameter_gradients(
                    env, selected, mdp.states, iterate_stages(), values, start_values, self.discount
                )
                discrete_names = [
                    name
                    for name in selected
                    if not gradients[name].any() and affects_discrete_outputs(env, name)
                ]
                if discrete_names and (not is_default or len(discrete_names) == len(names)):
                    raise ValueError(
                        f"{discrete_names[0]} acts only through integers, such as a rounded next "
                        "state, so the value is a step function of it. Sweep it, or split the "
                        "probability between the two nearest states."
                    )
                gradients |= {name: gradients[name] * np.nan for name in discrete_names}
        return {
            name: gradients[name] if np.ndim(gradients[name]) else float(gradients[name])
            for name in names
        }

    def _require_derivative(self, names: tuple[str, ...], start: np.ndarray) -> None:
        if not np.isfinite(compute_start_value(start, self.values)):
            raise ValueError("The value from the start is -inf, so it has no derivative.")
        if self.gains is not None and "discount" in names:
            raise ValueError("The average reward has no discount to differentiate by.")
        if self.gains is not None and np.ptp(self.gains) and names != ("rewards",):
            raise ValueError("The states' gains differ, so the only derivative is by 'rewards'.")
