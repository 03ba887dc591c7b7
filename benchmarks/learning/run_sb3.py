"""Stable-Baselines3's side of the benchmarks. It runs in its own environment, and prints JSON."""

import json
import sys

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.learning.cases import TARGETS


def create_linear_schedule(start):
    return lambda remaining: start * remaining


# The values in RL Baselines3 Zoo: instances, steps, and PPO's settings.
TUNED = {
    "CartPole-v1": (
        8,
        100_000,
        {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
        | {
            "learning_rate": create_linear_schedule(1e-3),
            "clip_range": create_linear_schedule(0.2),
        },
    ),
    "Acrobot-v1": (16, 1_000_000, {"n_steps": 256, "gae_lambda": 0.94, "n_epochs": 4}),
    "Pendulum-v1": (
        4,
        100_000,
        {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3}
        | {"use_sde": True, "sde_sample_freq": 4},
    ),
}
SCORE_EVERY = 8192


def train_to_target(name, seed):
    """Train until the greedy policy's mean over 16 episodes, and then 128, meets the target."""
    torch.set_num_threads(1)  # faster than two on networks this small
    instances, steps, settings = TUNED[name]
    env, *trials = (make_vec_env(name, count, seed=int(seed)) for count in (instances, 16, 128))
    if name == "Acrobot-v1":
        env = VecNormalize(env)
        trials = [VecNormalize(trial, training=False, norm_reward=False) for trial in trials]
        trials[0].obs_rms = trials[1].obs_rms = env.obs_rms
    model = PPO("MlpPolicy", env, seed=int(seed), **settings)
    scores = [-float("inf")]

    def should_continue(*_):
        if model.num_timesteps % SCORE_EVERY == 0:
            for trial in trials:
                scores.append(evaluate_policy(model, trial, trial.num_envs)[0])
                if scores[-1] < TARGETS[name]:
                    break
        return scores[-1] < TARGETS[name]

    model.learn(steps, callback=should_continue)
    print(json.dumps({"met": bool(scores[-1] >= TARGETS[name])}))


if __name__ == "__main__":
    {"first_score": train_to_target}[sys.argv[1]](*sys.argv[2:])
