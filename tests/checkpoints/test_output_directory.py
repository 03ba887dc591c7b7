"""An output directory accepts only the job that created it."""

import json
import types

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from jaxrl.checkpoints import fingerprints
from jaxrl.checkpoints.output_directory import lock_output_directory
from jaxrl.checkpoints.store import write_json
from jaxrl.training.request import TrainingRequest
from tests.probes import Arms, Averager


@pytest.mark.parametrize("reader", ["env", "agent"])
def test_a_changed_input_file_is_detected(reader, tmp_path):
    data_path = str(tmp_path / "scale.txt")

    class FileEnv(Arms):
        def step(self, key, time, action):
            return time, float(np.loadtxt(data_path)), True

    class FileAgent(Averager):
        def init(self, key, spaces):
            return super().init(key, spaces) + jnp.float32(np.loadtxt(data_path))

    def lock_with_scale(scale):
        np.savetxt(data_path, [scale])
        env = FileEnv() if reader == "env" else Arms()
        agent = FileAgent() if reader == "agent" else Averager()
        with TrainingRequest(env, agent).lock_directory(tmp_path / "out"):
            pass

    lock_with_scale(1)
    lock_with_scale(1)
    with pytest.raises(ValueError, match=f"whose {reader} computed other results"):
        lock_with_scale(2)

    # A digest from another version of JAX is not comparable.
    settings_path = tmp_path / "out" / "settings.json"
    saved = json.loads(settings_path.read_text())
    [digests] = saved["traces"].values()
    write_json(settings_path, saved | {"traces": {"jax 0.1": digests}})
    lock_with_scale(2)


@pytest.mark.parametrize(
    "create", [scipy.stats.poisson, lambda x: types.SimpleNamespace(table=np.pad([x], 1000))]
)
def test_released_fingerprints_of_library_objects_still_match(create, tmp_path, monkeypatch):
    def lock_with_value(directory, value):
        with lock_output_directory(directory, lambda: {"demand": create(value)}, []):
            pass

    with monkeypatch.context() as patch:
        patch.setattr(fingerprints, "_list_hidden_parameters", lambda value: [])
        released_settings = fingerprints.compute_fingerprint({"demand": create(1.0)})
    write_json(tmp_path / "released" / "settings.json", {"settings": released_settings})
    lock_with_value(tmp_path / "released", 1.0)

    lock_with_value(tmp_path / "new", 1.0)
    with pytest.raises(ValueError, match="other settings: demand"):
        lock_with_value(tmp_path / "new", 2.0)
