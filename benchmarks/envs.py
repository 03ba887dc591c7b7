"""Steps a second beside gymnax and Gymnasium, with random actions and auto-reset."""

import argparse
import functools
import math
import statistics

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl
from benchmarks.harness import describe_machine, time_call


class PlainCartPole(jaxrl.Env):
    """The same task as a user might first write it: one vector, `jnp.sin`, no thought of speed."""

    max_steps = 500
    observation_space = jaxrl.Box(-np.inf, np.inf, (4,))
    action_space = jaxrl.Discrete(2)

    def reset(self, key):
        return jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)

    def step(self, key, state, action):
        _, velocity, angle, angular_velocity = state
        force = (
            jnp.where(action == 1, 10.0, -10.0) + 0.05 * angular_velocity**2 * jnp.sin(angle)
        ) / 1.1
        angular_acceleration = (9.8 * jnp.sin(angle) - jnp.cos(angle) * force) / (
            2 / 3 - jnp.cos(angle) ** 2 / 22
        )
        state = state + 0.02 * jnp.array(
            [
                velocity,
                force - angular_acceleration * jnp.cos(angle) / 22,
                angular_velocity,
                angular_acceleration,
            ]
        )
        return state, 1.0, (abs(state[0]) > 2.4) | (abs(state[2]) > math.radians(12))


CONTROL = ("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1")
SHARED = {name: name for name in CONTROL} | {"catch": "Catch-bsuite"}
# Steps for each number of instances
STEPS = {16: 10_000, 1024: 1000, 65_536: 64}
ROUNDS = 7


def sum_transitions(reward, terminated):
    """Terminations are counted too, or a constant reward would let XLA skip the dynamics."""
    return reward.sum(0), terminated.sum(0)


def step_with_rollout(env, num_envs, keep, key):
    moves = jaxrl.rollout(env, None, key, num_envs=num_envs, num_steps=STEPS[num_envs])
    return moves if keep else sum_transitions(moves.reward, moves.terminated)


def step_with_batch(env, num_envs, keep, key):
    """The same work as the peer's reduction: totals carried through the scan."""
    batch = jaxrl.Batch(env=env, num_envs=num_envs)

    def step(carry, _):
        state, rewards, ends = carry
        state, move = batch.step(state, batch.act(state, None))
        return (state, rewards + move.reward, ends + move.terminated), None

    start = (batch.reset(key), jnp.zeros(num_envs), jnp.zeros(num_envs, int))
    return jax.lax.scan(step, start, length=STEPS[num_envs])[0][1:]


def step_with_gymnax(name, num_envs, keep, key):
    """gymnax at its best: one bulk draw of actions a step, and totals carried through the scan."""
    import gymnax

    env, params = gymnax.make(name)
    space = env.action_space(params)

    def step(carry, key):
        obs, state, rewards, ends = carry
        act_key, step_key = jax.random.split(key)
        if hasattr(space, "n"):
            action = jax.random.randint(act_key, (num_envs,), 0, space.n)
        else:
            action = jax.random.uniform(act_key, (num_envs, 1), minval=space.low, maxval=space.high)
        keys = jax.random.split(step_key, num_envs)
        after, state, reward, terminated, truncated, info = jax.vmap(env.step, (0, 0, 0, None))(
            keys, state, action, params
        )
        move = jaxrl.Transition(
            obs, action, reward, info["final_observation"], terminated, truncated
        )
        return (after, state, rewards + reward, ends + terminated), move if keep else None

    reset_key, key = jax.random.split(key)
    obs, state = jax.vmap(env.reset, (0, None))(jax.random.split(reset_key, num_envs), params)
    start = (obs, state, jnp.zeros(num_envs), jnp.zeros(num_envs, int))
    carry, moves = jax.lax.scan(step, start, jax.random.split(key, STEPS[num_envs]))
    return moves if keep else carry[2:]


def step_with_gymnasium(num_envs, keep, key):
    """Gymnasium's only NumPy vector environment among these; its others loop in Python."""
    import gymnasium

    env = gymnasium.make_vec("CartPole-v1", num_envs)
    rng = np.random.default_rng(0)
    env.reset(seed=0)
    retained = []
    rewards = np.zeros(num_envs)
    for action in rng.integers(2, size=(STEPS[num_envs], num_envs)):
        result = env.step(action)
        rewards += result[1]
        retained += [result] if keep else []
    return retained or rewards


def check_agreement(first, second, steps):
    """Both did the same work: mean rewards and terminations agree within sampling error."""
    results = (
        sum_transitions(r.reward, r.terminated) if hasattr(r, "reward") else r
        for r in (first, second)
    )
    for a, b in zip(*results, strict=True):
        error = math.sqrt((a.var() + b.var()) / len(a))
        assert abs(a.mean() - b.mean()) <= 6 * error + 1e-4 * steps, (a.mean(), b.mean())


def measure_step_rates(env, name, num_envs, keep):
    """Steps a second for our runners and for the peers, taking turns; and seconds to compile."""
    key = jax.random.key(1)
    runners = []
    compiling = []
    jaxrl_runners = [step_with_rollout] if keep else [step_with_batch, step_with_rollout]
    for function, subject in [
        *((function, env) for function in jaxrl_runners),
        (step_with_gymnax, name),
    ]:
        program = jax.jit(functools.partial(function, subject, num_envs, keep))
        seconds, runner = time_call(lambda program=program: program.lower(key).compile())
        runners.append(runner)
        compiling.append(seconds)
    for runner in runners[:-1]:
        check_agreement(runner(key), runners[-1](key), STEPS[num_envs])
    if name == "CartPole-v1":
        runners.append(functools.partial(step_with_gymnasium, num_envs, keep))
    rounds = [
        [
            time_call(lambda runner=runner: jax.block_until_ready(runner(key)))[0]
            for runner in runners
        ]
        for _ in range(ROUNDS)
    ]
    speeds = num_envs * STEPS[num_envs] / np.median(rounds, axis=0) / 1e6
    return speeds[: len(jaxrl_runners)], speeds[len(jaxrl_runners) :], compiling


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only", nargs="*", help="run the environments whose names contain these words"
    )
    only = parser.parse_args().only
    print(describe_machine(["jax", "gymnax", "gymnasium"]), "\n")
    columns = "Returns | Summed | Peer | Trajectory | Peer"
    print(f"| Environment | Instances | {columns} | Compile, s |\n{'|---' * 8}|")
    cases = [(name, jaxrl.make(name), peer) for name, peer in SHARED.items()]
    ratios = []
    for label, env, peer in [*cases, ("a user's CartPole", PlainCartPole(), "CartPole-v1")]:
        for num_envs in STEPS if not only or any(word in label for word in only) else ():
            cells = [label, f"{num_envs:,}"]
            row = []
            for keep in (False, True):
                speeds, peers, compiling = measure_step_rates(env, peer, num_envs, keep)
                row += list(speeds / max(peers))
                cells += [f"{speed:.1f} ({speed / max(peers):.1f}x)" for speed in speeds]
                cells.append(f"{max(peers):.1f}{'' if max(peers) == peers[0] else '*'}")
            ratios += [row] if label in SHARED else []
            print(f"| {' | '.join(cells)} | {compiling[0]:.1f} / {compiling[1]:.1f} |", flush=True)
    print("\nMillions of steps a second. The peer is gymnax, or Gymnasium where marked *.")
    for name, column in zip(
        ("Returns", "Summed", "Trajectory"), np.transpose(ratios), strict=False
    ):
        mean = statistics.geometric_mean(column)
        print(f"{name}: geometric mean {mean:.1f}, least {min(column):.1f}.")


if __name__ == "__main__":
    main()
