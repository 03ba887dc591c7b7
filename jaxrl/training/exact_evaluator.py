"""Exact scores for many policies of one model."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from jaxrl.core.policy import TablePolicy
from jaxrl.evaluation.evaluate import evaluate
from jaxrl.exact.solve import solve
from jaxrl.models.mdp import MDP
from jaxrl.models.objective import Objective

# A warning is due if this fraction of a policy's episodes reaches an action that was never tried.
UNTRIED_FRACTION = 0.01
_MAX_UNTRIED_SEARCH_STEPS = 200
# The solver must not wait for other hosts, as they may be training while this one scores.
_LOCAL_SOLVE_OPTIONS: dict[str, Any] = {"progress": False, "shard": False, "dtype": "float64"}


class ExactScore(NamedTuple):
    """A policy's score, and its probability of terminating within the horizon (NaN without one)."""

    score: float
    termination_probability: float


@dataclasses.dataclass(eq=False)
class ExactEvaluator:
    """Scores tables of action indices [S] or action probabilities [S, A], and caches the scores."""

    mdp: MDP
    objective: Objective
    _cache: dict[bytes, ExactScore] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def optimum(self) -> float:
        """The score of an optimal policy."""
        options = _LOCAL_SOLVE_OPTIONS | self.objective.arguments
        return float(solve(self.mdp.remove_pessimism(), **options).start_value)

    def evaluate_policy(self, table: np.ndarray) -> ExactScore:
        """Return the exact score of the policy `table`."""
        if (cache_key := table.tobytes()) not in self._cache:
            policy = self._create_policy(table)
            result = evaluate(self.mdp, policy, progress=False, **self.objective.arguments)
            probability = result.termination_probability if self.objective.horizon else math.nan
            self._cache[cache_key] = ExactScore(result.mean, probability)
        return self._cache[cache_key]

    def compute_true_values(self, discount: float, table: np.ndarray | None) -> np.ndarray:
        """Return the infinite-horizon V [S] of the policy `table`, or the optimal V for None."""
        mdp = self.mdp.replace(horizon=None) if self.mdp.horizon else self.mdp
        if table is None:
            solution = solve(mdp.remove_pessimism(), discount=discount, **_LOCAL_SOLVE_OPTIONS)
            return np.asarray(solution.values)
        return np.asarray(evaluate(mdp, self._create_policy(table), discount=discount).values)

    def find_untried_state(self, actions: np.ndarray, is_untried: np.ndarray) -> int | None:
        """Find the state at which a policy most often first takes an action that was never tried.

        Args:
            actions: The policy's action indices [S].
            is_untried: Whether training never took the policy's action in each state [S].

        Returns:
            The state's index, or None if under `UNTRIED_FRACTION` of episodes reach such states.
        """
        distribution = self.mdp.start
        hit_probabilities = np.zeros(len(actions))
        forward_matrix = self.mdp.transitions.to_scipy(actions).T
        for _ in range(int(min(self.objective.effective_horizon, _MAX_UNTRIED_SEARCH_STEPS))):
            hit_probabilities += distribution * is_untried
            if hit_probabilities.sum() >= UNTRIED_FRACTION:
                return int(hit_probabilities.argmax())
            distribution = forward_matrix @ (distribution * ~is_untried)
            if hit_probabilities.sum() + distribution.sum() < UNTRIED_FRACTION:
                break
        return None

    def _create_policy(self, table: np.ndarray) -> TablePolicy:
        return TablePolicy(table=table, states=self.mdp.states, action_space=self.mdp.actions)
