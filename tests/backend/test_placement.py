import os

import jax
import pytest

import jaxrl
from jaxrl.backend.devices import use_device
from jaxrl.cli.main import main

HAS_ACCELERATOR = jax.default_backend() != "cpu"


@pytest.mark.skipif("JAXRL_TEST_ACCELERATOR" in os.environ, reason="placement is overridden")
def test_small_work_runs_on_the_cpu_and_results_record_it(tmp_path):
    env = jaxrl.make("forest")
    results = [jaxrl.solve(env), jaxrl.train(env, jaxrl.QLearning(), steps=2000)]
    for index, result in enumerate(results):
        result.save(tmp_path / f"{index}.npz")
        assert result.device == jaxrl.load(tmp_path / f"{index}.npz").device == "cpu"


@pytest.mark.skipif(not HAS_ACCELERATOR, reason="needs an accelerator")
def test_device_overrides_the_placement():
    env = jaxrl.make("forest")
    for device in (jax.devices()[0], jax.devices("cpu")[0]):
        solution = jaxrl.solve(env, device=device.platform)
        run = jaxrl.train(env, jaxrl.QLearning(), steps=2000, device=device.platform)
        assert solution.device == run.device == device.device_kind
        assert solution.values == pytest.approx([26.244, 29.484, 33.484], abs=1e-2)


@pytest.mark.skipif(HAS_ACCELERATOR, reason="needs a machine without an accelerator")
def test_a_missing_device_is_rejected(capsys):
    with pytest.raises(ValueError, match="device='gpu' is not available"):
        jaxrl.train(jaxrl.make("forest"), jaxrl.QLearning(), device="gpu")
    with pytest.raises(ValueError, match="Unknown device 'gpus'"):
        jaxrl.solve(jaxrl.make("forest"), device="gpus")
    assert main(["solve", "forest", "--device", "tpu"]) == 2
    assert "device='tpu' is not available" in capsys.readouterr().err


def test_running_out_of_device_memory_raises_memory_error():
    with pytest.raises(MemoryError, match="ran out of memory"), use_device():
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9GiB.")
