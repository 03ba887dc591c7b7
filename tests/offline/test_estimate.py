import itertools
import json

import jax
import numpy as np
import pandas as pd
import pytest

import jaxrl
from jaxrl.cli.main import main

ignore_unknown_states = pytest.mark.filterwarnings("ignore::jaxrl.UnknownStatesWarning")


def build_log(*rows, extra_columns=()):
    return pd.DataFrame(rows, columns=["s", "a", "r", "sp", *extra_columns])


def estimate_from_rollout(env, step_count, seed=0, **options):
    log = jaxrl.rollout(env, None, jax.random.key(seed), num_envs=4, num_steps=step_count // 4)
    return jaxrl.estimate(log, **options)


def test_reward_rules_apply_to_a_table_of_counts():
    counts = {"state": "A", "next_state": ["A", "B", "thrown"], "count": [6, 8, 6]}
    model = jaxrl.estimate(counts, reward={"thrown": -1, "*": -0.04}, pessimism=0)
    assert model.table().probability.tolist() == [0.3, 0.4, 0.3]
    assert jaxrl.solve(model, discount=1).start_value == pytest.approx((-0.3 - 0.028) / 0.7)
    changed = model.replace(rewards={"B": 1})
    assert changed.table().reward.tolist() == [-0.04, 1, -1]
    by_function = model.replace(rewards=lambda state, action, next_state: next_state == "B")
    assert by_function.table().reward.tolist() == [0, 1, 0]


CHAIN_LOG = build_log(
    ("a", "x", 1, "b"), ("b", "y", 2, "end"), ("a", "y", 0, "b"), ("a", "x", 1, "b")
)


def test_arguments_override_the_default_assumptions():
    model = jaxrl.estimate(CHAIN_LOG)
    assert model.assumptions["episodes"] == "1 ended and 2 were cut off"
    assert model.terminal.tolist() == [False, False, True]
    assert model.legal[:2].tolist() == [[True, True], [False, True]]
    assert model.start.tolist() == [1, 0, 0]
    assert jaxrl.estimate(CHAIN_LOG, start="uniform").start.tolist() == [0.5, 0.5, 0]
    assert jaxrl.estimate(CHAIN_LOG, terminal=["b"]).terminal.all(where=[False, True, True])
    assert "unexplored" in jaxrl.estimate(CHAIN_LOG, terminal=[]).assumptions
    assert jaxrl.estimate(CHAIN_LOG, min_count=2).legal[:2].tolist() == [
        [True, False],
        [False, True],
    ]
    assert jaxrl.estimate(CHAIN_LOG, legal="all").rewards[1].tolist() == [2, 2]
    assert not jaxrl.estimate(CHAIN_LOG, legal=lambda state, action: action == "y").legal[0, 0]
    assert jaxrl.estimate(CHAIN_LOG, breaks="end").ending_probabilities()[0].tolist() == [0.5, 1]


def test_unlogged_endings_and_successors_are_not_imputed():
    model = jaxrl.estimate(build_log(("a", "x", -1, "z", True), extra_columns=["truncated"]))
    assert model.assumptions["episodes"] == "0 ended and 1 were cut off"
    steps = {"episode": [1, 1, 2], "state": ["a", "b", "a"], "action": "x"}
    assert jaxrl.estimate(steps, reward={"b": 10}).rewards.tolist() == [[5], [0]]


def test_episodes_of_equal_length_are_truncated_not_terminated():
    log = {"machine_id": np.repeat(range(5), 4), "state": "ok", "action": "run", "reward": 1}
    assert jaxrl.solve(jaxrl.estimate(log), discount=0.9).start_value == pytest.approx(10)
    assert jaxrl.estimate(log, breaks="end").ending_probabilities().item() == 0.25


@pytest.mark.parametrize("objective", [{"discount": 0.9}, {"horizon": 20}, {"average": True}])
def test_pessimistic_policy_avoids_unexplored_states(objective):
    rows = [("a", "stay", -1, "a", False)] * 50 + [("a", "leave", -2, "unexplored", False)]
    model = jaxrl.estimate(build_log(*rows, extra_columns=["done"]))
    unpenalised = jaxrl.solve(model.replace(pessimism=0), **objective)
    assert unpenalised.policy("a") == ("stay" if "average" in objective else "leave")
    solution = jaxrl.solve(model, **objective)
    assert (solution.policy("a"), solution.policy("unexplored")) == ("stay", None)
    assert solution.held_out.behaviour < solution.held_out.mean


def test_penalty_scales_with_rewards_and_decreases_with_sample_count():
    def solve_bandit(scale=1, copies=1, **options):
        rows = [("s", "frequent", reward * scale, "end", 200 * copies) for reward in (5, 13)]
        rows.append(("s", "rare", 10 * scale, "end", 2 * copies))
        return jaxrl.solve(
            jaxrl.estimate(build_log(*rows, extra_columns=["count"]), **options), discount=1
        )

    assert solve_bandit(pessimism=0).policy("s") == "rare"
    assert solve_bandit().policy("s") == "frequent"
    assert solve_bandit(scale=1e-3).start_value == pytest.approx(solve_bandit().start_value * 1e-3)
    assert solve_bandit(copies=10**6).start_value == pytest.approx(10, abs=1e-3)
    assert solve_bandit().table()["count"].tolist() == [0, 400]


@ignore_unknown_states
def test_intervals_cover_the_true_value_and_pessimism_improves_it():
    env = jaxrl.make("classroom")
    covered_count = 0
    gains = []
    for seed in range(12):
        model = estimate_from_rollout(env, 400, seed, problem=env)
        pessimistic = jaxrl.solve(model)
        unpenalised = jaxrl.solve(model.replace(pessimism=0))
        true_value = jaxrl.evaluate(env, pessimistic.policy).mean
        low, high = pessimistic.held_out.interval
        covered_count += low <= true_value <= high
        gains.append(true_value - jaxrl.evaluate(env, unpenalised.policy).mean)
    assert covered_count >= 11
    assert np.mean(gains) > 0


@pytest.mark.parametrize(
    "objective", [{"discount": 0.9}, {"horizon": 3, "discount": 1}, {"average": True}]
)
def test_estimates_from_a_long_log_approach_the_true_values(objective):
    env = jaxrl.make("forest")
    model = estimate_from_rollout(env, 100_000)
    optimum = jaxrl.solve(env, **objective).start_value
    held_out = model.held_out(**objective)
    low, high = held_out.interval
    assert low <= optimum <= high < low + optimum / 5
    assert held_out.behaviour == pytest.approx(
        jaxrl.evaluate(model, model.behaviour, **objective).mean, 1e-4
    )
    assert held_out.supported


def test_policies_are_matched_by_label():
    first = build_log(("b", "up", 1, "end"), ("b", "down", 0, "end"), ("c", "up", 0, "end"))
    rows = [("a", "down", 4, "b"), ("b", "up", 10, "end"), ("a", "across", 0, "b")]
    other = jaxrl.estimate(build_log(*rows, ("b", "down", 100, "end")), start="a", discount=1)
    policy = jaxrl.solve(jaxrl.estimate(first), discount=1).policy
    with pytest.warns(jaxrl.UnknownStatesWarning, match="1 of 2 states, such as 'a'"):
        score = jaxrl.evaluate(other, policy)
    assert (score.mean, score.unknown_states) == (pytest.approx(12), ["a"])
    steps = jaxrl.rollout(other, policy, jax.random.key(0), num_envs=64, num_steps=2)
    assert set(steps.reward.ravel().tolist()) == {0, 4, 10}
    with pytest.raises(ValueError, match="No state of the policy"):
        jaxrl.evaluate(jaxrl.make("forest"), policy)


@ignore_unknown_states
def test_fields_are_matched_with_or_without_their_names():
    env = jaxrl.make("russell_norvig")
    for options in ({"problem": env}, {"discount": 1}):
        policy = jaxrl.solve(estimate_from_rollout(env, 40_000, **options)).policy
        assert jaxrl.evaluate(env, policy).mean == pytest.approx(0.705, abs=0.02)


def test_command_line_estimates_and_solves_a_log(tmp_path, capsys):
    log, model, policy = (str(tmp_path / name) for name in ("log.csv", "m.npz", "policy.csv"))
    build_log(("=cmd()", "@go", 1, "\x1b[2J"), ("007", "@go", 2, "=cmd()")).to_csv(log, index=False)
    assert main(["estimate", log, "--out", model, "--start", "007"]) == 0
    output = capsys.readouterr().out
    assert output.startswith("This log cannot support") and "\x1b" not in output
    assert main(["solve", model, "--discount", "0.5", "--out", policy, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["held_out"]["claimed"] == 2.5
    assert pd.read_csv(policy, dtype=str).state.tolist() == ["\x1b[2J", "007", "'=cmd()"]
    assert main(["estimate", log, "--without", "next_state"]) == 2
    assert "--without episode" in capsys.readouterr().err


def test_saved_models_and_solutions_round_trip(tmp_path):
    model = estimate_from_rollout(jaxrl.make("forest"), 400, discount=0.9, pessimism=2)
    solution = jaxrl.solve(model)
    for saved in (model, solution):
        path = tmp_path / f"{type(saved).__name__}.npz"
        saved.save(path)
        loaded = jaxrl.load(path)
        assert repr(loaded) == repr(saved)
        assert loaded.table().equals(saved.table())


@ignore_unknown_states
@pytest.mark.slow
def test_tic_tac_toe_policy_from_5000_games_is_legal_and_scores_well(data):
    log = pd.read_csv(data / "logs/tictactoe.csv.gz")
    scores = []
    full_model = jaxrl.estimate(data / "logs/tictactoe.csv.gz", pessimism=0, discount=1)
    assert full_model.terminal.sum() == 870
    assert jaxrl.solve(full_model).start_value == pytest.approx(0.973, abs=5e-4)
    game = (log.State == ".........").cumsum() % 20
    for split in range(3):
        solution = jaxrl.solve(jaxrl.estimate(log[game == split]), discount=1)
        moves = solution.table().dropna()
        for board, action in zip(moves.state, moves.action, strict=True):
            assert board[int(action[1]) - 1] == "."
        test_model = jaxrl.estimate(log[game != split], discount=1)
        scores.append(jaxrl.evaluate(test_model, solution.policy).mean)
    assert np.mean(scores) >= 0.85


@pytest.mark.slow
def test_summary_reports_insufficient_data_first(data):
    medium = jaxrl.estimate(data / "logs/aa228_medium.csv", discount=0.95)
    assert (medium.num_states, medium.terminal.sum()) == (22_530 + 57, 57)
    assert repr(medium).startswith("This log cannot support a recommendation")
    assert jaxrl.estimate(data / "logs/aa228_small.csv").support.supported


@pytest.mark.parametrize("seed", range(3))
def test_episodes_of_varying_length_are_truncated_only_if_censored(seed):
    generator = np.random.default_rng(seed)

    def estimate_start_value(is_done):
        rows = []
        for episode in range(100):
            for step in itertools.count():
                rows.append((episode, state := generator.integers(3), 0, 1.0))
                if is_done(episode, step, state):
                    break
        log = pd.DataFrame(rows, columns=["episode", "state", "action", "reward"])
        return jaxrl.solve(jaxrl.estimate(log, pessimism=0), discount=0.9).start_value

    assert estimate_start_value(
        lambda episode, step, _: step >= 15 + episode % 20
    ) == pytest.approx(10)
    random_ending_value = estimate_start_value(lambda *_: generator.random() < 0.1)
    assert random_ending_value == pytest.approx(1 / (1 - 0.9 * 0.9), rel=0.2)
    assert estimate_start_value(lambda _, step, state: step >= 15 and state == 0) < 8


def test_behaviour_policy_is_matched_to_another_model_by_label():
    log = {"state": "here", "action": ["rest", "work", "work", "work"], "next_state": "here"}
    model = jaxrl.estimate(log | {"reward": 1})
    names = {"states": ["here"], "actions": ["work", "rest"]}
    true_model = jaxrl.MDP.from_dense(np.ones((1, 2, 1)), [[1, 0]], axes="sas", **names)
    assert jaxrl.evaluate(true_model, model.behaviour, discount=0).mean == pytest.approx(0.75)
