"""Jobs that release 0.1.0 checkpointed must resume to the results of an uninterrupted job."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.checkpoints import store

ARCHIVE = Path(__file__).parents[1] / "version_1" / "checkpoints.zip"
TRAINING_JOBS = {
    "dqn": ("CartPole-v1", jaxrl.DQN(hidden=(4,), buffer_size=256, learning_starts=64)),
    "ppo": ("Pendulum-v1", jaxrl.PPO(hidden=(4,), num_envs=2, num_steps=32)),
    "sarsa": ("classroom", jaxrl.SARSALambda(record_episodes=4)),
}
SOLVE_JOBS = {
    "discounted": ("inventory", {"method": "policy_iteration"}),
    "horizon": ("russell_norvig", {"horizon": 30}),
    "average": ("forest", {"average": True, "method": "value_iteration"}),
    "pomdp": ("tiger", {"max_iterations": 9}),
}


def run_training_job(name, **options):
    problem, agent = TRAINING_JOBS[name]
    settings = {"steps": 1024, "eval_episodes": 0, "progress": False}
    return jaxrl.train(jaxrl.make(problem), agent, **settings, **options)


def run_solve_job(name, **options):
    problem, settings = SOLVE_JOBS[name]
    return jaxrl.solve(jaxrl.make(problem), **settings, **options)


@pytest.fixture
def restored_paths(tmp_path, monkeypatch):
    """Unpack the checkpoints, and list those that are later restored successfully."""
    shutil.unpack_archive(ARCHIVE, tmp_path)
    paths = []
    restore = store.restore_checkpoint

    def record_path(path):
        arrays = restore(path)
        paths.extend([path] if arrays else [])
        return arrays

    monkeypatch.setattr(store, "restore_checkpoint", record_path)
    return paths


@pytest.mark.filterwarnings("ignore::jaxrl.TrainingWarning")
@pytest.mark.parametrize("name", TRAINING_JOBS)
def test_released_training_checkpoints_resume(name, tmp_path, restored_paths):
    resumed = run_training_job(name, out=tmp_path / name)
    assert restored_paths
    expected = run_training_job(name)
    assert resumed.steps == expected.steps
    for actual, leaf in zip(*map(jax.tree.leaves, (resumed.policy, expected.policy)), strict=True):
        np.testing.assert_allclose(actual, leaf, atol=1e-3)


class WideBounds(jaxrl.Env):
    """Release 0.1.0 neither scaled these actions nor standardised this image."""

    max_steps = 4
    observation_space = jaxrl.Tree((jaxrl.Box(-9, 9, (3, 3, 1)), jaxrl.Box(-9, 9, (1,))))
    action_space = jaxrl.Box(-100, 100, (1,))

    def reset(self, key):
        return jax.random.uniform(key, (1,))

    def step(self, key, state, action):
        return state, -jnp.square(action / 100 - state).sum(), False

    def observe(self, state):
        return jnp.broadcast_to(state, (3, 3, 1)), state


def test_a_released_checkpoint_resumes_with_the_networks_of_its_release(tmp_path, monkeypatch):
    def train(**options):
        agent = jaxrl.PPO(hidden=(), num_envs=2, num_steps=32)
        return jaxrl.train(
            WideBounds(), agent, steps=1024, eval_episodes=0, out=tmp_path, **options
        )

    def save_and_abort(*arguments):
        save_checkpoint(*arguments)
        raise SystemExit

    # The sample has no settings file, whose fingerprint would depend on the Python version.
    monkeypatch.setattr("jaxrl.training.request.RUN_OUTPUT_NAMES", ())
    shutil.unpack_archive(ARCHIVE.with_name("wide_bounds_checkpoint.zip"), tmp_path)
    (released_path,) = (tmp_path / "checkpoints").iterdir()
    save_checkpoint = store.save_checkpoint
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(store, "save_checkpoint", save_and_abort)
        train(checkpoint_every=256)
    shutil.rmtree(released_path)
    run = train()
    obs = WideBounds().observe(np.float32([0.5]))
    for policy in (run.policy, jaxrl.load(tmp_path).policy):
        assert policy(obs) == pytest.approx([72.6245], abs=0.01)  # from the release, uninterrupted


@pytest.mark.filterwarnings("ignore::jaxrl.ConvergenceWarning")
@pytest.mark.parametrize("name", SOLVE_JOBS)
def test_released_solver_checkpoints_resume(name, tmp_path, restored_paths):
    resumed = run_solve_job(name, out=tmp_path / f"{name}.npz")
    assert restored_paths
    expected = run_solve_job(name)
    for field in ("lower", "upper") if name == "pomdp" else ("values",):
        np.testing.assert_allclose(getattr(resumed, field), getattr(expected, field), atol=2e-6)
