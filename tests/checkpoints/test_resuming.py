import contextlib
import signal

import jax
import numpy as np
import optax
import pytest
from flax import linen

import jaxrl
from benchmarks import crashes
from jaxrl.checkpoints import store
from jaxrl.checkpoints.fingerprints import compute_fingerprint
from jaxrl.planning.file_checkpointer import FileCheckpointer
from jaxrl.training.driver import Driver
from tests.oracles import random_model

CLASSROOM = jaxrl.make("classroom")


class SimulatedCrash(Exception):
    pass


@contextlib.contextmanager
def expect_crash(owner, method_name, call_count):
    calls = []
    original = getattr(owner, method_name)

    def call_then_crash(*arguments):
        original(*arguments)
        calls.append(None)
        if len(calls) == call_count:
            raise SimulatedCrash

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SimulatedCrash):
        patch.setattr(owner, method_name, call_then_crash)
        yield


def train_classroom(**options):
    settings = {"steps": 4000, "seeds": 3, "progress": False, "vectorize": False} | options
    return jaxrl.train(CLASSROOM, jaxrl.QLearning(), **settings)


def assert_runs_equal(first, second):
    assert first.metrics.equals(second.metrics)
    assert all(map(np.array_equal, *map(jax.tree.leaves, (first.policy, second.policy))))


@pytest.mark.filterwarnings("ignore::jaxrl.TrainingWarning")
def test_damaged_and_unwritable_checkpoints_do_not_change_the_result(tmp_path, monkeypatch):
    expected = train_classroom()
    options = {"out": tmp_path / "a", "checkpoint_every": 700, "wave": 2}
    with expect_crash(Driver, "_save_checkpoint", 8):
        train_classroom(**options)
    entries = store.list_checkpoints(tmp_path / "a")
    latest = max(entries, key=lambda entry: sum(entry.metadata["done"]))
    largest = max(latest.path.rglob("*.npy"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    with (
        pytest.warns(jaxrl.CheckpointWarning, match="damaged"),
        expect_crash(Driver, "_save_checkpoint", 1),
    ):
        train_classroom(**options)
    with pytest.raises(ValueError, match="steps is 4000 there and 5000 here"):
        train_classroom(steps=5000, **options)

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(store, "write_json", raise_disk_full)
    with pytest.warns(jaxrl.CheckpointWarning, match="No space left|damaged"):
        assert_runs_equal(expected, train_classroom(**options))
    assert_runs_equal(expected, train_classroom(**options))
    assert not (tmp_path / "a/checkpoints").exists()


@pytest.mark.filterwarnings("ignore::jaxrl.TrainingWarning")
def test_a_run_resumes_in_another_layout(tmp_path):
    with expect_crash(Driver, "_save_checkpoint", 8):
        train_classroom(out=tmp_path / "a", checkpoint_every=700, wave=2, vectorize=True)
    assert_runs_equal(train_classroom(vectorize=True), train_classroom(out=tmp_path / "a"))


@pytest.mark.slow
def test_a_process_locks_its_directory_and_resumes_after_being_killed(tmp_path):
    command = "train CartPole-v1 dqn --steps 4e4 --seeds 2 --hidden 16 --checkpoint-every 4000"
    out = tmp_path / "a"
    process = crashes.launch_command(command, out)
    crashes.wait_for_checkpoint(process, out)
    process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(ValueError, match="in use by another process"):
            train_classroom(out=out)
    finally:
        process.kill()
        process.communicate()
    assert crashes.kill_repeatedly(command, out, 2, np.random.default_rng(0), 0.2) == [-9, 143, 0]
    expected = jaxrl.train(jaxrl.make("CartPole-v1"), jaxrl.DQN(hidden=(16,)), steps=4e4, seeds=2)
    assert_runs_equal(expected, jaxrl.load(out))


@pytest.mark.filterwarnings("ignore::jaxrl.ConvergenceWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"discount": 0.9, "method": "policy_iteration"},
        {"horizon": 700},
        {"average": True, "method": "value_iteration"},
        {"max_iterations": 9},
    ],
)
def test_a_solve_resumes(tmp_path, options, monkeypatch):
    model = jaxrl.make("tiger")
    if "max_iterations" not in options:
        transitions, rewards = random_model(np.random.default_rng(0), 40, 3, successors=1)
        model = jaxrl.MDP.from_dense(transitions, rewards)
    expected = jaxrl.solve(model, **options)
    out = tmp_path / "a.npz"
    with expect_crash(FileCheckpointer, "save_if_due", 3):
        jaxrl.solve(model, out=out, checkpoint_every=1, **options)
    with pytest.raises(ValueError, match=r"tolerance is .* 0\.1 here"):
        jaxrl.solve(model, out=out, tolerance=0.1, **options)
    iteration_counts = []
    monkeypatch.setattr(
        FileCheckpointer, "save_if_due", lambda _, count, entry: iteration_counts.append(count)
    )
    jaxrl.solve(model, out=out, **options)
    assert iteration_counts[0] > 0
    assert jaxrl.load(out).table().equals(expected.table())
    assert [path.name for path in tmp_path.iterdir()] == ["a.npz"]


def test_a_multichain_solve_resumes_in_the_loop_that_stopped(tmp_path):
    # Two slowly mixing classes with different gains, and a start state that chooses between them.
    transitions = np.zeros((5, 2, 5))
    transitions[:4, :, :4] = np.kron(np.eye(2), [[0.999, 0.001], [0.002, 0.998]])[:, None]
    transitions[4, [0, 1], [0, 2]] = 1
    rewards = np.array([[1.0, 0, 3, 0, 0]] * 2).T
    model = jaxrl.MDP.from_dense(transitions, rewards)
    options = {"average": True, "method": "value_iteration"}
    with pytest.warns(jaxrl.ConvergenceWarning):
        expected = jaxrl.solve(model, max_iterations=100, **options)
        jaxrl.solve(model, max_iterations=50, out=tmp_path / "a.npz", checkpoint_every=9, **options)
        with pytest.MonkeyPatch.context() as patch:
            iteration_counts = []
            patch.setattr(
                FileCheckpointer, "save_if_due", lambda _, count, __: iteration_counts.append(count)
            )
            resumed = jaxrl.solve(model, max_iterations=100, out=tmp_path / "a.npz", **options)
    assert np.array_equal(resumed.gains, expected.gains)
    assert len(iteration_counts) < 100


def test_a_pomdp_resumed_past_its_deadline_keeps_its_progress(tmp_path):
    tiger = jaxrl.make("tiger")
    out = tmp_path / "a.npz"
    with expect_crash(FileCheckpointer, "save_if_due", 3):
        jaxrl.solve(tiger, out=out, checkpoint_every=1)
    with pytest.warns(jaxrl.ConvergenceWarning):
        resumed = jaxrl.solve(tiger, out=out, time_limit=1e-6)
        assert resumed.lower > jaxrl.solve(tiger, time_limit=1e-6).lower


def test_fingerprints_depend_on_code_closures_and_globals():
    def create_env(bonus):
        class Custom(jaxrl.Env):
            def step(self, key, state, action):
                return state, bonus, False

        return Custom()

    def create_agent(rate):
        return jaxrl.PPO(learning_rate=optax.linear_schedule(rate, 0, 9), optimizer=optax.adamw)

    def create_env_with_global(rate):
        code = "class Custom(jaxrl.Env):\n def step(self): return (lambda: helper())()\n"
        code += f"RATES = {{'a': {rate}}}\n@jax.jit\ndef helper(): return RATES['a']"
        exec(code, names := {"jax": jax, "jaxrl": jaxrl, "__name__": "custom"})
        return names["Custom"]()

    def create_network_agent(rate):
        exec(
            f"class Custom(Module):\n def __call__(self, x): return {rate} * x",
            names := {"Module": linen.Module, "__name__": __name__},
        )
        return jaxrl.PPO(network=names["Custom"]())

    for build in (create_env, create_agent, create_env_with_global, create_network_agent):
        assert (
            compute_fingerprint(build(0.1))
            == compute_fingerprint(build(0.1))
            != compute_fingerprint(build(0.2))
        )
