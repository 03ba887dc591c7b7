"""Sweeps and what-ifs, against single solves."""

import json

import numpy as np
import pytest

import jaxrl
from jaxrl.cli.main import main
from tests.oracles import FOREST, Machine, machine_arrays, optimal_values


@pytest.mark.slow
def test_many_settings_share_one_program(compilations):
    sweep = {"breakdown_cost": np.linspace(0, 40, 100), "discount": [0.5, 0.95]}
    batch = jaxrl.solve(Machine(), sweep=sweep)
    assert len(compilations) < 12
    assert batch.converged.all()
    for i, j in np.ndindex(100, 2):
        values = optimal_values(*machine_arrays(sweep["breakdown_cost"][i]), sweep["discount"][j])
        assert abs(batch.values[i, j] - values).max() <= batch.error_bound[i, j] + 1e-12 < 1.1e-6
    assert batch.start_value == pytest.approx(batch.values[..., 1])
    assert [*batch.table()][:3] == ["breakdown_cost", "discount", "start_value"]
    last = batch.table(by_state=True).tail(12)
    assert last.action.tolist() == batch[-1, -1].table().action.tolist()


@pytest.mark.slow
def test_settings_with_different_reachable_states_match_single_solves():
    probabilities = np.linspace(1, 0.2, 40)
    env = jaxrl.make("forest", discount=0.9)
    batch = jaxrl.solve(env, sweep={"fire": probabilities})
    assert np.isnan(batch.values[0, 1:]).all()
    expected = [
        jaxrl.solve(env.replace(fire=probability)).start_value
        for probability in probabilities[::13]
    ]
    assert batch.start_value[::13] == pytest.approx(expected, abs=2e-6)


def test_strings_and_horizons_can_be_swept():
    batch = jaxrl.solve(jaxrl.make("inventory", max_order=4), sweep={"issue": ["lifo", "fifo"]})
    assert batch.start_value[0] < batch.start_value[1]
    timed = jaxrl.solve(jaxrl.MDP.from_dense(*FOREST), discount=0.9, sweep={"horizon": [1, 3]})
    np.testing.assert_allclose(timed.values, [[0, 1, 4], [2.6973, 5.9373, 9.9373]])


def test_the_error_names_an_invalid_setting():
    with pytest.raises(ValueError, match=r"With breakdown_cost=inf: In state"):
        jaxrl.solve(Machine(), sweep={"breakdown_cost": [*range(40), np.inf]})
    with pytest.raises(ValueError, match="both given and swept"):
        jaxrl.solve(Machine(), discount=0.5, sweep={"discount": [0.9]})


def test_what_if_reports_the_loss_and_the_changed_actions():
    env = jaxrl.make("classroom", discount=0.8)
    changed = env.replace(thrown_reward=0.3)
    result = jaxrl.what_if(env, {"thrown_reward": 0.3})
    old = jaxrl.solve(env)
    new = jaxrl.solve(changed)
    assert result.loss == pytest.approx(new.start_value - jaxrl.evaluate(changed, old.policy).mean)
    assert result.loss > 0.01
    changed_states = [seat for seat in "ABCDEFGTM" if old.policy(seat) != new.policy(seat)]
    assert result.table().state.tolist() == changed_states
    assert jaxrl.what_if(env, env).table().empty


def test_newly_reachable_states_have_no_old_action():
    result = jaxrl.what_if(jaxrl.make("forest", fire=1, discount=0.9), {"fire": 0.1})
    assert result.old_actions[1:].tolist() == [-1, -1]
    assert "in 2 states the old policy has no legal action" in repr(result)


def test_a_zero_reward_cycle_that_becomes_suboptimal_is_reported():
    mdp = jaxrl.MDP.from_dense(
        np.eye(2)[[[0, 1], [1, 1]]], [[0, -1], [0, 0]], axes="sas", terminal=[1]
    )
    result = jaxrl.what_if(mdp, {"rewards": [[0, 1], [0, 0]]}, discount=1)
    assert result.table()[["old_action", "action", "loss"]].to_numpy().tolist() == [[0, 1, 1]]


def test_an_integer_for_a_float_parameter_does_not_overflow():
    class Rent(jaxrl.FiniteEnv):
        cost: float = 2
        discount = 0.5
        states = 50
        actions = 1

        def start(self):
            return 49

        def outcomes(self, state, action):
            return jaxrl.Outcome(1, state, -self.cost * state)

    assert jaxrl.solve(Rent(cost=10**8)).start_value == pytest.approx(-98e8)


def test_a_time_limit_ends_a_sweep():
    with pytest.warns(jaxrl.ConvergenceWarning, match="time limit"):
        batch = jaxrl.solve(Machine(), sweep={"breakdown_cost": range(1000)}, time_limit=1e-6)
    assert np.isnan(batch.start_value[1:]).all()


def test_the_command_line_runs_gradients_sweeps_and_what_ifs(capsys, tmp_path):
    def run_command(arguments):
        assert main([*arguments.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    result = run_command(f"solve forest --average --gradient fire --out {tmp_path}/best.npz")
    assert result["gain"] == pytest.approx(3.24, abs=1e-6)
    assert result["gradient"]["fire"] == pytest.approx(-7.2, abs=1e-4)  # of 4 (1 - fire)^2
    result = run_command(f"evaluate forest {tmp_path}/best.npz --out {tmp_path}/s.csv")
    assert result["gain"] == pytest.approx(3.24)
    fractions = np.genfromtxt(tmp_path / "s.csv", delimiter=",", names=True)["occupancy"]
    assert fractions == pytest.approx([0.1, 0.09, 0.81])
    rows = run_command("solve classroom --sweep discount=0.8,1")["settings"]
    assert [row["start_value"] for row in rows] == pytest.approx([0.014463, 0.364109], abs=1e-6)
    assert run_command("solve classroom --what-if thrown-reward=2")["changes"][0]["action"] == "up"
    assert main(["solve", "forest", "--average", "--discount", "0.9"]) == 2
