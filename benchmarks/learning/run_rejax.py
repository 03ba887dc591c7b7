"""rejax's side of the benchmarks. It runs in rejax's own environment, and prints JSON."""

import json
import sys
import time

import jax
import numpy as np
import rejax

from benchmarks.learning import cases
from benchmarks.learning.cases import BUFFER_SIZE, CASES, LEARNING_RATE, LEARNING_STARTS, TAU

# The values in rejax's own configs/gymnax directory, with a score every `eval_freq` steps.
PPO = {
    "agent_kwargs": {"activation": "tanh"},
    **{"num_envs": 5, "num_steps": 100, "num_epochs": 5, "num_minibatches": 5},
    **{"learning_rate": 7.5e-4, "max_grad_norm": 0.5, "eval_freq": 10_000},
}
SAC = {
    "agent_kwargs": {"activation": "swish"},
    **{"buffer_size": 10_000, "fill_buffer": 256, "batch_size": 256},
    **{"learning_rate": 0.01, "polyak": 0.98, "eval_freq": 1000},
}
TUNED = {
    "CartPole-v1": ("ppo", PPO),
    "Acrobot-v1": ("ppo", PPO | {"normalize_observations": True}),
    "Pendulum-v1": ("sac", SAC | {"normalize_observations": True}),
}


def create_equal_work_algorithm(case):
    """The algorithm, with evaluation turned off."""
    config = {"num_envs": case.num_envs, "learning_rate": LEARNING_RATE}
    if case.batch_size:
        config |= {"batch_size": case.batch_size, "buffer_size": BUFFER_SIZE}
        config |= {"fill_buffer": LEARNING_STARTS, "polyak": 1 - TAU}
    else:
        config |= {name: getattr(case, name) for name in ("num_steps", "num_epochs")}
        config |= {"num_minibatches": case.num_minibatches}
    config |= {"agent_kwargs": {"activation": "tanh" if case.agent == "ppo" else "relu"}}
    algorithm = rejax.get_algo(case.agent).create(
        env=case.env,
        total_timesteps=case.steps,
        eval_freq=case.steps,
        skip_initial_evaluation=True,
        **config,
    )
    return algorithm.replace(eval_callback=lambda *_: ())


def serve_timings(name, seeds):
    """Serve timings: one warm run for each line of input."""
    algorithm = create_equal_work_algorithm(CASES[name])
    keys = jax.random.split(jax.random.PRNGKey(0), int(seeds))
    train = jax.jit(algorithm.train if len(keys) == 1 else jax.vmap(algorithm.train))
    keys = keys[0] if len(keys) == 1 else keys
    train = train.lower(keys).compile()
    print("{}", flush=True)
    for _ in sys.stdin:
        start_time = time.perf_counter()
        state, _ = jax.block_until_ready(train(keys))
        seconds = time.perf_counter() - start_time
        print(json.dumps({"rate": int(np.sum(state.global_step)) / seconds}), flush=True)


def train_to_target(env, seed):
    """Train until the mean over 128 episodes meets the target, or give up."""
    name, config = TUNED[env]
    period = {"total_timesteps": config["eval_freq"], "skip_initial_evaluation": True}
    algorithm = rejax.get_algo(name).create(env=env, **config, **period)
    state = jax.jit(algorithm.init_state)(jax.random.PRNGKey(int(seed)))
    state = jax.tree.map(np.asarray, state)  # or weak types make the second call compile again
    train = jax.jit(lambda state: algorithm.train(train_state=state))
    for _ in range(50):
        state, (_, returns) = train(state)
        if returns.mean() >= cases.TARGETS[env]:
            break
    print(json.dumps({"met": bool(returns.mean() >= cases.TARGETS[env])}))


if __name__ == "__main__":
    {"throughput": serve_timings, "first_score": train_to_target}[sys.argv[1]](*sys.argv[2:])
