"""Monte Carlo prediction and on-policy control (Sutton and Barto, 2018, chapter 5)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.agents.tabular.base import TabularAgent, TabularState, TabularTransition, increment_count
from jaxrl.agents.tabular.control import ControlAgent
from jaxrl.agents.tabular.prediction import PredictionAgent
from jaxrl.agents.tabular.rates import ByVisits, Decay, Rate
from jaxrl.backend.fusion import prevent_fusion
from jaxrl.backend.table_access import read_entry, read_row, write_entry, write_row
from jaxrl.runtime.validation import require_count


class EpisodeBuffer(NamedTuple):
    """The steps of the current episode, and counts for each table entry.

    Attributes:
        steps: The state, the action, and whether the visit is learned from [L, 3].
        rewards: The reward [L] of each step.
        length: The number of filled rows.
        episode_number: The number of the current episode, from 1.
        last_episodes: The number [S, A] of the episode that last visited each entry.
        update_counts: The number of returns [S, A] that each entry has learned from.
    """

    steps: jax.Array
    rewards: jax.Array
    length: jax.Array
    episode_number: jax.Array
    last_episodes: jax.Array
    update_counts: jax.Array


class _BackwardPass(NamedTuple):
    remaining_steps: jax.Array
    next_return: jax.Array
    q: jax.Array
    update_counts: jax.Array


class MonteCarlo(TabularAgent):
    """Moves the value of each step of a finished episode towards its return, last step first.

    The return is G(t) = r(t) + discount * G(t + 1). If a time limit or `max_episode` truncates the
    episode, the return bootstraps from the current value estimate.

    Attributes:
        first_visit: Whether only the first visit to an entry in each episode is learned from.
        max_episode: The maximum number of steps that are buffered before an update.
    """

    first_visit: bool = True
    max_episode: int = 16_384

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(self.max_episode, "max_episode")

    def create_auxiliary_state(self, q: jax.Array) -> EpisodeBuffer:
        zeros = jnp.zeros(q.shape, jnp.int32)
        return EpisodeBuffer(
            steps=jnp.zeros((self.max_episode, 3), jnp.int32),
            rewards=jnp.zeros(self.max_episode, q.dtype),
            length=jnp.int32(0),
            episode_number=jnp.int32(1),
            last_episodes=zeros,
            update_counts=zeros,
        )

    def update_values(
        self, table: TabularState, key: jax.Array, transition: TabularTransition
    ) -> TabularState:
        buffer: EpisodeBuffer = table.auxiliary
        last_episode = read_entry(buffer.last_episodes, transition.state, transition.action)
        is_counted = (last_episode != buffer.episode_number) | (not self.first_visit)
        step = prevent_fusion(jnp.stack([transition.state, transition.action, is_counted]))
        steps = write_row(buffer.steps, buffer.length, step)
        rewards = write_row(buffer.rewards, buffer.length, transition.reward)
        length = buffer.length + 1
        is_complete = transition.ended | (length == self.max_episode)

        def update_previous_step(carry: _BackwardPass) -> _BackwardPass:
            remaining_steps, next_return, q, update_counts = carry
            state, action, is_counted = read_row(steps, remaining_steps - 1)
            reward = read_row(rewards, remaining_steps - 1)
            step_return = reward + jnp.asarray(self.discount) * next_return
            count = read_entry(update_counts, state, action)
            count = prevent_fusion(increment_count(count, is_counted))
            error = jnp.where(is_counted == 1, step_return - read_entry(q, state, action), 0)
            q = self.apply_td_update(table._replace(q=q), state, action, error, count).q
            return _BackwardPass(
                remaining_steps - 1,
                step_return,
                q,
                write_entry(update_counts, state, action, count),
            )

        next_value = self.compute_expected_value(table, transition.next_state)
        next_value = prevent_fusion(jnp.where(transition.terminated, 0, next_value))
        step_count = jnp.where(is_complete, length, 0)
        result = jax.lax.while_loop(
            lambda carry: carry.remaining_steps > 0,
            update_previous_step,
            _BackwardPass(step_count, next_value, table.q, buffer.update_counts),
        )
        last_episodes = write_entry(buffer.last_episodes, step[0], step[1], buffer.episode_number)
        buffer = EpisodeBuffer(
            steps=steps,
            rewards=rewards,
            length=jnp.where(is_complete, 0, length),
            episode_number=buffer.episode_number + is_complete,
            last_episodes=last_episodes,
            update_counts=result.update_counts,
        )
        return table._replace(q=result.q, auxiliary=buffer)


class MonteCarloPrediction(MonteCarlo, PredictionAgent):
    """Estimates V(s) as the mean of the returns that follow s under `target_policy`."""

    learning_rate: Rate = ByVisits()


class MonteCarloControl(MonteCarlo, ControlAgent):
    """Estimates Q(s, a) from the returns of the behaviour policy, which is on-policy control."""

    learning_rate: Rate = ByVisits(scale=4)
    epsilon: Rate = Decay(0.5, 0.1, 0.3)
