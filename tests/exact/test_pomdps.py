"""The POMDP solvers, against expectimax and published values."""

import json

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.cli.main import main

ignore_convergence_warnings = pytest.mark.filterwarnings("ignore::jaxrl.ConvergenceWarning")


def sample_model_arrays(seed, size=3):
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet(np.full(size, 0.3), (2, size))
    emissions = rng.multinomial(5, [0.5, 0.3, 0.2], (2, size)) / 5
    return transitions, emissions, rng.normal(size=(size, 2))


def compute_expectimax(arrays, belief, steps, discount):
    """The belief need not sum to 1, as the value is homogeneous."""
    transitions, emissions, rewards = arrays
    if steps == 0:
        return 0
    return max(
        belief @ rewards[:, a]
        + discount
        * sum(
            compute_expectimax(arrays, belief @ transitions[a] * e, steps - 1, discount)
            for e in emissions[a].T
        )
        for a in range(2)
    )


@ignore_convergence_warnings
@pytest.mark.parametrize("seed", range(6))
def test_bounds_hold_at_every_stop(seed):
    arrays = sample_model_arrays(seed, size=(3, 130)[seed == 5])
    model = jaxrl.POMDP.from_dense(*arrays, axes="ass")
    for objective, slack in (({"horizon": 5}, 0), ({"discount": 0.25}, 5 * 0.25**5)):
        expected = compute_expectimax(arrays, model.start, 5, objective.get("discount", 1))
        limits = [{"max_iterations": 1}, {"time_limit": 1e-9}, {"method": "qmdp"}]
        for options in (*limits, {"method": "fast_informed"}, {"tolerance": 1e-7}):
            solution = jaxrl.solve(model, **objective, **options)
            assert solution.lower - slack <= expected <= solution.upper + slack
        assert solution.converged and solution.error_bound <= 1e-7


@pytest.mark.parametrize("seed", range(40))
def test_the_policy_attains_the_lower_bound(seed):
    """A deterministic model reaches few beliefs, so the return can be summed exactly."""
    rng = np.random.default_rng(seed)
    transitions = rng.integers(6, size=(3, 6))
    observations = rng.integers(2, size=(3, 6))
    rewards = rng.normal(size=(6, 3))
    total = 0
    model = jaxrl.POMDP.from_dense(
        np.eye(6)[transitions], np.eye(2)[observations], rewards, discount=0.9
    )
    solution = jaxrl.solve(model)
    masses = [model.start]
    for step in range(130):
        actions = [solution.policy(mass / mass.sum()) for mass in masses]
        pairs = list(zip(masses, actions, strict=True))
        total += 0.9**step * sum(mass @ rewards[:, action] for mass, action in pairs)
        masses = [
            np.bincount(transitions[a], m, 6) * (observations[a] == o)
            for m, a in pairs
            for o in (0, 1)
        ]
        masses = [mass for mass in masses if mass.any()]
    assert solution.lower - 1e-4 <= total <= solution.upper + 1e-4


def test_tiger_has_its_known_values_and_policy():
    tiger = jaxrl.make("tiger")
    solution = jaxrl.solve(tiger)
    assert (
        solution.lower <= 19.371375 and solution.upper >= 19.371365 and solution.error_bound <= 1e-3
    )
    assert jaxrl.solve(tiger, method="qmdp").upper == pytest.approx(189)
    assert jaxrl.solve(tiger, method="fast_informed").upper == pytest.approx(87.17949)
    assert (solution.policy([0.5, 0.5]), solution.policy([0.99, 0.01])) == ("listen", "open-right")
    for result in (solution, jaxrl.solve(tiger, horizon=5)):
        score = jaxrl.evaluate(tiger, result.policy, horizon=result.horizon)
        assert abs(score.mean - result.lower) < np.ptp(score.interval)
    with pytest.raises(ValueError, match="give a horizon"):
        jaxrl.solve(tiger, discount=1)


def test_belief_updates_follow_bayes_rule():
    transitions, emissions, rewards = sample_model_arrays(0, size=40)
    for matrices in (transitions, np.roll(np.eye(40), 1, 1)[None].repeat(2, 0)):
        model = jaxrl.POMDP.from_dense(matrices, emissions, rewards)
        beliefs = np.random.default_rng(0).dirichlet(np.ones(40), 3)
        actions = np.array([0, 1, 1])
        joint = np.einsum("bs,bst->bt", beliefs, matrices[actions]) * emissions[actions, :, 2]
        for update in (model.update_belief, jax.jit(model.update_belief)):
            updated = update(beliefs, actions, 2)
            assert updated == pytest.approx(joint / joint.sum(1, keepdims=True), abs=1e-6)
    with pytest.raises(ValueError, match="'tiger-right' is impossible"):
        jaxrl.make("tiger", accuracy=1).update_belief([1, 0], "listen", "tiger-right")


@pytest.mark.slow
def test_the_command_line_solves_saves_and_evaluates(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jaxrl.make("tiger").save("t.pomdp")
    assert (
        main(["solve", "t.pomdp", "--out", "t.alpha", "--json", "--plot", "--episodes", "0"]) == 0
    )
    printed = json.loads(capsys.readouterr().out)
    blocks = [block.split("\n") for block in (tmp_path / "t.alpha").read_text().split("\n\n")[:-1]]
    values = [np.array(vector.split(), float).mean() for _, vector in blocks]
    assert (max(values), blocks[np.argmax(values)][0]) == (pytest.approx(printed["lower"]), "0")
    assert main(["solve", "tiger", "--out", "t.npz", "--episodes", "0"]) == 0
    assert jaxrl.load("t.npz").upper == pytest.approx(printed["upper"], abs=1e-3)
    assert main(["evaluate", "t.pomdp", "t.npz"]) == 0


@ignore_convergence_warnings
@pytest.mark.parametrize(
    ("name", "max_iterations", "low", "high"),
    [
        ("shuttle_95", None, 32.88972, 32.88972),
        ("paint_95", None, 3.29360, 3.29360),
        ("4x3_95", None, 1.88988, 1.891),
        ("1d", None, 1.26034, 1.261),
        ("network", 12, 293.18174, 293.3),
        ("hallway.original", 12, 0.991, 1.206),
        ("tag_avoid", 12, -6.399, -1),
    ],
)
@pytest.mark.slow(
    except_for=[
        "shuttle_95-None-32.88972-32.88972",
        "paint_95-None-3.2936-3.2936",
        "1d-None-1.26034-1.261",
    ]
)
def test_point_based_bounds_match_published_values(data, name, max_iterations, low, high):
    solution = jaxrl.solve(jaxrl.load(data / f"pomdp/{name}.pomdp"), max_iterations=max_iterations)
    assert low - 1e-3 <= solution.lower <= high + 1e-5 and solution.upper >= low - 1e-5
    assert solution.upper <= 1.25 or "hallway" not in name


def test_informed_bounds_and_mdp_values_match_published_values(data):
    hallway, tag = (
        jaxrl.load(data / f"pomdp/{n}.pomdp") for n in ("hallway.original", "tag_avoid")
    )
    assert jaxrl.solve(hallway, method="fast_informed").upper == pytest.approx(1.28937, abs=1e-5)
    assert jaxrl.solve(tag, method="qmdp").upper == pytest.approx(0.82642, abs=1e-5)
    assert jaxrl.solve(jaxrl.load(data / "pomdp/test12.mdp")).start_value == pytest.approx(
        15.78947, abs=1e-5
    )
