import jax.numpy as jnp
import numpy as np

from jaxrl.checkpoints import store


def test_arrays_keep_their_shapes_dtypes_and_values(tmp_path):
    arrays = {
        "empty": np.zeros((2, 0), np.int32),
        "scalar": np.array(True),
        "half": np.arange(6).reshape(2, 3).astype(jnp.bfloat16),
        "transposed": np.arange(6.0).reshape(2, 3).T,
    }
    path = store.save_checkpoint(tmp_path, "1", arrays, {"launch": 1})
    assert store.list_checkpoints(tmp_path) == [(path, {"launch": 1})]
    restored = store.restore_checkpoint(path)
    assert list(restored) == list(arrays)
    for name, expected in arrays.items():
        np.testing.assert_array_equal(restored[name], expected, strict=True)


def test_pruning_retains_the_two_newest_checkpoints(tmp_path):
    paths = [store.save_checkpoint(tmp_path, "1", {}, {}) for _ in range(4)]
    assert store.prune_checkpoints(paths) == paths[:2]
    assert {entry.path for entry in store.list_checkpoints(tmp_path)} == set(paths[:2])
