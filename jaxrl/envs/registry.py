"""The registry of built-in environments, and `make`."""

import pkgutil
from typing import Any

from jaxrl.core.env import Env
from jaxrl.envs.from_gymnax import from_gymnax
from jaxrl.runtime.validation import import_subclass, require_known

GYMNAX = "gymnax:"

# Each class is imported on first use.
REGISTRY = {
    "CartPole-v1": "control.cart_pole:CartPole",
    "Acrobot-v1": "control.acrobot:Acrobot",
    "MountainCar-v0": "control.mountain_car:MountainCar",
    "MountainCarContinuous-v0": "control.mountain_car:MountainCarContinuous",
    "Pendulum-v1": "control.pendulum:Pendulum",
    "racetrack": "finite.racetrack:Racetrack",
    "maze": "finite.maze:Maze",
    "russell_norvig": "finite.russell_norvig:RussellNorvig",
    "classroom": "finite.classroom:Classroom",
    "tic_tac_toe": "finite.tic_tac_toe:TicTacToe",
    "rock_paper_scissors": "finite.rock_paper_scissors:RockPaperScissors",
    "FrozenLake-v1": "finite.frozen_lake:FrozenLake",
    "CliffWalking-v1": "finite.cliff_walking:CliffWalking",
    "gridworld_5x5": "finite.gridworlds:Gridworld5x5",
    "gridworld_4x4": "finite.gridworlds:Gridworld4x4",
    "random_walk": "finite.random_walk:RandomWalk",
    "car_rental": "finite.car_rental:CarRental",
    "inventory": "finite.inventory:Inventory",
    "gambler": "finite.gambler:Gambler",
    "forest": "finite.forest:Forest",
    "bernoulli_bandit": "finite.bandits:BernoulliBandit",
    "gaussian_bandit": "finite.bandits:GaussianBandit",
    "tiger": "finite.tiger:Tiger",
    "random_maze": "images.random_maze:RandomMaze",
    "catch": "images.catch:Catch",
}


def get_env_class(name: str) -> type[Env]:
    """Return the class for a built-in environment's `name` or for a `module:Class` reference."""
    if ":" in name:
        return import_subclass(name, Env)
    require_known(name, REGISTRY, "environment")
    env_class: type[Env] = pkgutil.resolve_name(f"jaxrl.envs.{REGISTRY[name]}")
    return env_class


def make(name: str, **params: Any) -> Any:
    """Create an environment by name.

    Args:
        name: A built-in environment's name, `module:Class`, or `gymnax:NAME`.
        **params: Values for the environment's fields, in place of their defaults.

    Returns:
        An instance of the environment's class.

    Raises:
        ValueError: `name` or a parameter name is unknown, or a value is invalid.
    """
    if name.startswith(GYMNAX):
        return from_gymnax(name.removeprefix(GYMNAX)).replace(**params)
    return get_env_class(name)(**params)
