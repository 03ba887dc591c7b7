import jax
import numpy as np
import pytest

import jaxrl
from benchmarks.scaling import launch_hosts
from tests import oracles
from tests.training import multi_device_host


@pytest.mark.slow
def test_two_hosts_of_two_devices_match_one_device(tmp_path):
    arguments = ["-m", "tests.training.multi_device_host", str(tmp_path)]
    hosts = launch_hosts(arguments, 2, JAX_NUM_CPU_DEVICES="2")
    try:
        errors = [host.communicate(timeout=200)[1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert not any(host.returncode for host in hosts), "\n".join(errors)
    with np.load(tmp_path / "results.npz") as results:
        assert results["mesh_sizes"].tolist() == [2, 4]
        for name, values in multi_device_host.solve_models().items():
            assert results[name] == pytest.approx(values, abs=2e-6)
    for seeds in (1, 5):
        out = tmp_path / str(seeds)
        assert any(out.glob("checkpoints/*/index.json"))
        expected_leaves = jax.tree.leaves(multi_device_host.train_ppo(seeds).policy)
        for run in (jaxrl.load(out / "complete.npz"), multi_device_host.train_ppo(seeds, out=out)):
            for actual, expected in zip(jax.tree.leaves(run.policy), expected_leaves, strict=True):
                assert actual == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize(
    "objective", [{"discount": 0.999}, {"discount": 1}, {"horizon": 300}, {"average": True}]
)
@pytest.mark.filterwarnings("ignore::jaxrl.ConvergenceWarning")
def test_float32_error_bounds_cover_the_true_error(objective):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        transitions, rewards = oracles.random_model(rng, 20, 3)
        rewards = (rewards - 5 * (seed % 2)) * 10.0 ** rng.integers(-3, 5)
        options = {"terminal": [0]} if objective.get("discount") == 1 else {}
        for model in oracles.both_storages(transitions, rewards, **options):
            reference = jaxrl.solve(model, **objective)
            solution = jaxrl.solve(model, **objective, dtype="float32")
            name = "gains" if "average" in objective else "values"
            expected = getattr(reference, name)
            assert (
                abs(getattr(solution, name) - expected).max()
                <= solution.error_bound + reference.error_bound
            )
            assert 1e-8 < solution.error_bound / abs(expected).max() < 0.02
            assert "in float32" in repr(solution)
