"""A policy's experience, from many instances at once."""

import functools

import jax

from jaxrl.backend.precision import is_traced
from jaxrl.core.batch import Batch, BatchState, Transition
from jaxrl.core.env import Env
from jaxrl.core.memory import require_call_memory
from jaxrl.core.policy import Policy
from jaxrl.core.policy_inputs import get_policy_env, resolve_policy
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.validation import require_count

# The memory check would slow down a rollout with at most this many steps in total.
_UNCHECKED_STEPS = 256


def rollout(
    env: Env,
    policy: object,
    key: jax.Array,
    *,
    num_envs: int,
    num_steps: int,
    vary: dict[str, PyTree] | None = None,
) -> Transition:
    """Run a policy in many instances of an environment, with auto-reset. It is pure.

    Args:
        env: The environment.
        policy: A `Policy` or a solution, a function of the state, an array, or None to act at
            random.
        key: One random key.
        num_envs: The number of instances, N.
        num_steps: The number of steps in each instance, T.
        vary: Parameters of `env` that differ by instance, each [N, ...], as for `Batch`.

    Returns:
        The transitions [T, N, ...].

    Raises:
        ValueError: If a count or `vary` is invalid, or the policy's spaces differ from `env`'s.
        MemoryError: If the result does not fit in the device's memory.
    """
    require_count(num_steps, "num_steps")
    env = get_policy_env(env, policy)
    batch = Batch(env=env, num_envs=num_envs, vary=vary)
    policy = resolve_policy(env, policy)
    # Under the caller's `jit`, the parts of the result that it does not use are never stored.
    if num_envs * num_steps > _UNCHECKED_STEPS and not is_traced(batch, policy, key):
        purpose = f"A rollout with num_envs={num_envs:,} and num_steps={num_steps:,}"
        advice = "Use smaller values, or reduce the result inside jax.jit."
        trace = functools.partial(_rollout.trace, batch, policy, key, num_steps)
        require_call_memory(trace, (batch, policy), purpose, advice)
    return _rollout(batch, policy, key, num_steps)


@jax.jit(static_argnums=3)
def _rollout(batch: Batch, policy: Policy, key: jax.Array, num_steps: int) -> Transition:
    def step_batch(state: BatchState, _: None) -> tuple[BatchState, Transition]:
        return batch.step(state, batch.act(state, policy))

    return jax.lax.scan(step_batch, batch.reset(key), length=num_steps)[1]
