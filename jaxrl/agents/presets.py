"""Hyperparameters for built-in problems on which the defaults learn poorly or slowly."""

from typing import Any

PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "DQN": {
        # Optimistic initial values drive exploration: they decrease only in visited states.
        "MountainCar-v0": {
            "num_envs": 4,
            "learning_rate": 3e-3,
            "target_update_interval": 1000,
            "exploration_fraction": 0.02,
            "double": False,
            "dueling": True,
        },
    },
    "PQN": {
        "gymnax:Breakout-MinAtar": {
            "num_envs": 128,
            "num_epochs": 2,
            "num_minibatches": 32,
            "hidden": (128,),
            "learning_rate": 5e-4,
            "td_lambda": 0.65,
        },
    },
    "PPO": {"Pendulum-v1": {"discount": 0.95}},
}
