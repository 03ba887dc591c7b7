"""Policies from simulated logs, against the truth: their values, and their intervals' coverage."""

import argparse
import warnings

import jax
import numpy as np
import pandas as pd

import jaxrl

SMALL = (300, 3_000, 30_000)
LARGE = (3_000, 20_000, 100_000)
PROBLEMS = {
    "classroom": SMALL,
    "russell_norvig": SMALL,
    "FrozenLake-v1": SMALL,
    "forest": SMALL,
    "gridworld_5x5": SMALL,
    "gambler": LARGE,
    "inventory": LARGE,
    "tic_tac_toe": LARGE,
    "racetrack": LARGE,
}
SIZES = ("small", "medium", "large")


def run_trials(name, sizes, count):
    """Half the logs come from random play, and half from optimal play with 40% random moves."""
    # At discount 1, a car that never finishes scores -inf, which no mean can take.
    env = jaxrl.make(name, **({"discount": 0.99} if name == "racetrack" else {}))
    best = jaxrl.solve(env)
    mdp = jaxrl.tabulate(env)
    mixed = 0.4 * mdp.fallback + 0.6 * np.eye(mdp.num_actions)[best.best_actions]
    behavior_policies = (None, best.policy.replace(table=mixed))
    floor = jaxrl.evaluate(env, None).mean
    for size, steps in zip(SIZES, sizes, strict=True):
        for seed in range(count):
            key = jax.random.key(seed)
            behavior_policy = behavior_policies[seed % 2]
            log = jaxrl.rollout(env, behavior_policy, key, num_envs=4, num_steps=steps // 4)
            model = jaxrl.estimate(log, problem=env)
            pessimistic, plain = (jaxrl.solve(model.replace(pessimism=p)) for p in (1, 0))
            reference = [
                jaxrl.evaluate(env, solution.policy).mean for solution in (pessimistic, plain)
            ]
            low, high = pessimistic.held_out.interval
            fractions = (np.array(reference) - floor) / (best.start_value - floor)
            width = (high - low) / (best.start_value - floor)
            yield name, size, *fractions, low <= reference[0] <= high, width


def score_tic_tac_toe(path, games=5000, splits=5):
    """Scores on a model of the other games, which falls back on the logged behaviour."""
    log = pd.read_csv(path)
    game = (log.State == ".........").cumsum() - 1
    for seed in range(splits):
        is_used = np.random.default_rng(seed).permutation(game.max() + 1)[game] < games
        model = jaxrl.estimate(log[is_used], discount=1)
        rest = jaxrl.estimate(log[~is_used], discount=1)
        pessimistic, plain = (jaxrl.solve(model.replace(pessimism=p)) for p in (1, 0))
        scores = [jaxrl.evaluate(rest, solution.policy).mean for solution in (pessimistic, plain)]
        yield *scores, plain.start_value, pessimistic.held_out.mean, *pessimistic.held_out.interval


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--problems", nargs="*", default=list(PROBLEMS))
    parser.add_argument("--tic-tac-toe", metavar="CSV", help="the log of R's ReinforcementLearning")
    options = parser.parse_args()
    warnings.simplefilter("ignore", jaxrl.UnknownStatesWarning)
    if options.tic_tac_toe:
        columns = ["default", "plain", "plain claims", "held out", "low", "high"]
        table = pd.DataFrame(score_tic_tac_toe(options.tic_tac_toe), columns=columns)
        print(table.round(3), table.mean().round(3), sep="\n", flush=True)
    rows = [
        row for name in options.problems for row in run_trials(name, PROBLEMS[name], options.trials)
    ]
    table = pd.DataFrame(rows, columns=["problem", "size", "default", "plain", "covered", "width"])
    print("Values are 0 for random play and 1 for optimal; widths are medians on that scale.")
    summary = {"default": "mean", "plain": "mean", "covered": "mean", "width": "median"}
    for keys in (["problem", "size"], ["size"]):
        print(table.groupby(keys, sort=False).agg(summary).round(3).to_string())


if __name__ == "__main__":
    main()
