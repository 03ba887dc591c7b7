"""Seeds, sweeps, schedules and stopping, with an agent that is quick to compile."""

import _thread
import gc
import signal

import jax
import numpy as np
import pandas as pd
import pytest

import jaxrl
from jaxrl.training import groups
from jaxrl.training.schedule import Schedule
from tests.probes import Arms, Averager


def train_arms(env=None, agent=None, **options):
    return jaxrl.train(env or Arms(), agent or Averager(), **{"steps": 800} | options)


def test_seeds_differ_and_are_independent_of_other_seeds():
    all_seeds = train_arms(seeds=[7, 3, 5]).metrics
    single_seed = train_arms(seeds=[3]).metrics
    assert all_seeds.groupby("seed").estimate.last().nunique() == 3
    assert all_seeds[all_seeds.seed == 3].reset_index(drop=True).equals(single_seed)


def test_chunk_size_and_score_interval_do_not_affect_learning(monkeypatch):
    expected = train_arms()
    assert (train_arms(eval_every=52).policy.table == expected.policy.table).all()
    monkeypatch.setattr(groups, "_CHUNK_SECONDS", 0)
    assert train_arms().metrics.equals(expected.metrics)


def test_other_hyperparameters_seeds_and_lengths_do_not_recompile(compilations):
    train_arms()
    compilations.clear()
    train_arms(
        Arms(prize=2.0), Averager(rate=1), seeds=3, steps=90, sweep={"noise": [0, 1]}, target=9
    )
    assert not compilations


def test_a_sweep_varies_agent_and_environment_parameters():
    sweep = {"rate": [0, 0.5], "env.prize": np.array([-1, 2, 4])}
    run = train_arms(sweep=sweep, seeds=2)
    assert run.policy.batch_shape == run.scores.shape == (2, 3, 2)
    assert run.scores.mean(-1) == pytest.approx(np.array([[0, 0, 0], [0, 2, 4]]), abs=0.05)
    assert [policy(0) for policy in run.policy[1, :, 0]] == [0, 1, 1]
    assert run.policy[..., 1].batch_shape == (2, 3)
    last = run.metrics.groupby(["rate", "env.prize"]).estimate.last()
    assert last[0.5].tolist() == pytest.approx([-1, 2, 4], abs=0.1)
    best = run.best(episodes=100)
    assert best.setting == {"rate": 0.5, "env.prize": 4}
    assert best.mean == pytest.approx(4, abs=0.03)
    assert best.mean != run.scores[1, 2].mean()

    vectorized = train_arms(sweep=sweep, seeds=2, vectorize=True)
    pd.testing.assert_frame_equal(vectorized.metrics, run.metrics, atol=1e-5)
    np.testing.assert_allclose(vectorized.policy.table, run.policy.table, atol=1e-4)


def test_returns_are_nan_until_an_episode_ends():
    metrics = train_arms(Arms(length=100.0, noise=0.0), steps=401).metrics
    assert metrics.step.iloc[-1] == 404
    assert metrics.train_return.isna().equals(metrics.episodes == 0)
    ended = metrics.dropna(subset="train_return")
    assert (ended.episodes.sum(), *ended.episode_length) == (4, 100, 100)
    assert ended.train_return.between(35, 65).all()


@pytest.mark.parametrize("vectorize", [False, True])
def test_a_diverging_seed_is_named_and_does_not_affect_others(vectorize):
    sweep = {"rate": [0.5, 9], "env.prize": [1, 2, 3]}
    with pytest.warns(jaxrl.TrainingWarning, match=r"rate=9, env.prize=1, seed=4 \(after step"):
        run = train_arms(sweep=sweep, seeds=[4, 5], vectorize=vectorize)
    assert (run.status == np.array(["finished", "diverged"])[:, None, None]).all()
    assert np.isfinite(run.policy.table).all()
    assert (run.steps[1] < 800).all()
    assert run.scores[0, 0] == pytest.approx(train_arms(seeds=[4, 5]).scores)
    assert run.best(episodes=100).setting["rate"] == 0.5
    assert "2 diverged" in repr(run)


def test_each_seed_stops_at_the_target_only_after_confirmation():
    run = train_arms(agent=Averager(rate=0.05), sweep={"prize": [0.5, 1]}, seeds=2, target=0.9)
    assert run.status.tolist() == [["finished"] * 2, ["target"] * 2]
    assert (run.steps[1] < 400).all()
    assert (run.scores[1] >= 0.9).all()
    # One score in six would reach the target through sampling noise.
    assert train_arms(Arms(noise=0.7), target=1.1).status == "finished"


def test_ctrl_c_returns_the_policies_learned_so_far(monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    run_chunk = groups.Group.run_chunk
    update_counts = {0: 0, 1: 0}
    sent_signals = []

    # Progress triggers the signal, as a timer could fire before the handler is installed.
    def run_chunk_and_interrupt(group, *arguments):
        run_chunk(group, *arguments)
        update_counts[group.trials[0]] = group.done
        if min(update_counts.values()) > 1000 and not sent_signals:
            sent_signals.extend(_thread.interrupt_main() for _ in range(3))

    monkeypatch.setattr(groups.Group, "run_chunk", run_chunk_and_interrupt)
    with pytest.warns(jaxrl.TrainingWarning, match="interrupted"):
        run = train_arms(steps=10**13, seeds=2, progress=False)
    assert (run.status == "interrupted").all()
    assert [policy(0) for policy in run.policy] == [1, 1]
    assert run.metrics.step.tolist() == run.steps.tolist()
    assert run.scores == pytest.approx([1, 1], abs=0.1)
    assert (run.metrics.episodes == run.metrics.step).all()


def test_a_discounted_problem_without_a_time_limit_restarts():
    env = Arms(length=1e9, discount=None)
    run = train_arms(env, sweep={"discount": [0.5, 0.9]}, eval_episodes=0)
    assert set(run.metrics.episode_length.dropna()) == {100}
    assert run.best(episodes=256).mean == pytest.approx(10, abs=0.1)
    assert run.best(env.replace(discount=0.75)).mean == pytest.approx(4, abs=0.1)


def test_a_run_of_a_custom_agent_is_saved(tmp_path):
    run = train_arms(seeds=2)
    run.save(tmp_path / "run.npz")
    assert (jaxrl.load(tmp_path / "run.npz").policy[1].table == run.policy[1].table).all()


class MisdeclaredArms(Arms):
    observation_space = jaxrl.Box(0, 1, (3,))


def test_step_counts_can_exceed_32_bits(monkeypatch):
    total = 2**33 + 5
    initialize_group = groups.Group.__init__

    def start_near_the_end(group, *arguments):
        initialize_group(group, *arguments)
        group.done = total - 10

    monkeypatch.setattr(groups.Group, "__init__", start_near_the_end)
    last = train_arms(steps=4 * total).metrics.iloc[-1]
    assert (last.step, last.episodes) == (4 * total, 40)
    assert last.progress == pytest.approx(1)


def test_device_memory_does_not_grow_with_run_length():
    def measure_live_bytes(steps):
        run = train_arms(steps=steps)
        gc.collect()
        assert 40 <= len(run.metrics) <= 60
        return sum(array.nbytes for array in jax.live_arrays())

    assert measure_live_bytes(400_000) <= measure_live_bytes(4000)


def test_every_score_coincides_with_a_report():
    rng = np.random.default_rng(0)
    for total in (*range(1, 40), *rng.integers(40, 5000, 100).tolist()):
        interval = int(rng.integers(1, total + 1))
        schedule = Schedule(total, 1, interval, None)
        reports = [0]
        while reports[-1] < total:
            reports.append(schedule.get_next_report(reports[-1]))
            assert reports[-1] > reports[-2]
        assert set(filter(schedule.is_scored, reports)) == {*range(0, total, interval), total}
        assert len(reports) <= 2 + max(100, total / interval)


def test_progress_is_logged_without_a_terminal(monkeypatch, capsys):
    for name in ("_INITIAL_DELAY_SECONDS", "_BAR_DELAY_SECONDS"):
        monkeypatch.setattr(f"jaxrl.runtime.progress.{name}", 0)
    monkeypatch.setattr("jaxrl.training.driver._POLL_SECONDS", 0.002)
    train_arms(steps=400_000)
    assert "steps/s" in capsys.readouterr().err


CARTPOLE = jaxrl.make("CartPole-v1")
PENDULUM = jaxrl.make("Pendulum-v1")
INVALID_CALLS = {
    "needs finite actions.*Use SAC or PPO": lambda: train_arms(PENDULUM, jaxrl.DQN()),
    "PQN needs finite actions": lambda: train_arms(PENDULUM, jaxrl.PQN()),
    r"batch_size \(128\) is larger than buffer_size": lambda: jaxrl.DQN(buffer_size=100),
    "must divide num_envs": lambda: jaxrl.PPO(num_minibatches=7),
    "Did you mean 'learning_rate'": lambda: jaxrl.PPO(learnin_rate=1e-3),
    "sweep 'gravty'. Did you mean 'gravity'": lambda: train_arms(CARTPOLE, sweep={"gravty": [1]}),
    "num_envs cannot be swept": lambda: train_arms(sweep={"num_envs": [1, 2]}),
    "clip_range must be": lambda: train_arms(
        CARTPOLE, jaxrl.PPO(), sweep={"clip_range": [0.1, -1]}
    ),
    "must be a list of numbers": lambda: train_arms(sweep={"rate": 0.1}),
    "one value or more, all different": lambda: train_arms(seeds=[1, 1]),
    "steps must be a whole number": lambda: train_arms(steps=0),
    "agent must be an Agent instance": lambda: train_arms(agent=jaxrl.PPO),
    "target=1 requires eval_episodes >= 1": lambda: train_arms(target=1, eval_episodes=0),
    r"declares obs \[3\], but observe gives obs \[\]": lambda: train_arms(MisdeclaredArms()),
    "double must be True or False": lambda: jaxrl.DQN(double="no"),
    "hidden must list": lambda: jaxrl.SAC(hidden=64),
    "Unknown DQN preset": lambda: jaxrl.DQN.preset("maze"),
    "over the limit of 1,000,000": lambda: train_arms(seeds=10**12),
    "Training needs .* GB": lambda: train_arms(
        CARTPOLE, jaxrl.DQN(buffer_size=10**9, hidden=(10**5, 10**5)), steps=10**11
    ),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_settings_are_rejected_before_compiling(message, monkeypatch):
    monkeypatch.setattr(jax.stages.Lowered, "compile", None)
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        INVALID_CALLS[message]()
