"""`animate`: one episode of a policy as an image file."""

from typing import Any

from jaxrl.core.env import Env
from jaxrl.core.keys import create_key
from jaxrl.core.policy_inputs import get_policy_env, resolve_policy
from jaxrl.evaluation.episodes import record_episode
from jaxrl.formats.files import PathLike
from jaxrl.runtime.validation import require_count


def animate(env: Env, policy: Any, path: PathLike, *, seed: int = 0, max_steps: int = 100) -> float:
    """Save up to `max_steps` of one episode as a `.gif`, or as a strip of frames in a `.png`.

    Frames come from the environment's `draw(axes, state)`, or else show the observation.

    Args:
        env: An environment or `MDP`.
        policy: A policy in any form that `evaluate` accepts.
        path: The image file to write.
        seed: The seed of the episode.
        max_steps: The maximum number of steps to show.

    Returns:
        The undiscounted sum of the rewards shown.

    Raises:
        ValueError: `max_steps` is below 1, or `path` holds another kind of file.
    """
    env = get_policy_env(env, policy)
    from jaxrl.plot.episode import save_episode

    require_count(max_steps, "max_steps")
    policy = resolve_policy(env, policy)
    states, rewards = record_episode(env, policy, create_key(seed), max_steps)
    save_episode(env, states, rewards, path)
    return sum(rewards)
