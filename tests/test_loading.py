import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl
from tests.oracles import FOREST, Machine, as_csr, both_storages, random_model


def generate_models():
    rng = np.random.default_rng(0)
    transitions, rewards = random_model(rng, 40, 2, 8)
    transitions[5, 1] = rng.dirichlet(np.ones(40))
    options = {"terminal": [3], "legal": rewards < rewards.max(), "discount": 0.9, "max_steps": 7}
    labels = {"states": [("é", n) for n in range(40)], "actions": [10, "007"]}
    yield from both_storages(transitions, rng.normal(size=transitions.shape), **options, **labels)
    yield from both_storages(transitions, rng.normal(size=40), **options)
    yield jaxrl.tabulate(Machine())
    yield jaxrl.tabulate(jaxrl.make("russell_norvig"))


def test_models_round_trip_bit_for_bit(tmp_path):
    for model in generate_models():
        model.save(tmp_path / "model.npz")
        loaded = jaxrl.load(tmp_path / "model.npz")
        assert jax.tree.structure(loaded) == jax.tree.structure(model)
        jax.tree.map(np.testing.assert_array_equal, loaded, model)


@pytest.mark.parametrize("horizon", [None, 3])
@pytest.mark.parametrize("env", [Machine(), jaxrl.make("maze")], ids=["machine", "maze"])
def test_solutions_and_policies_round_trip(env, horizon, tmp_path):
    solution = jaxrl.solve(env, horizon=horizon)
    solution.save(tmp_path / "solution")
    solution.policy.save(tmp_path / "policy")
    loaded = jaxrl.load(tmp_path / "solution")
    assert repr(loaded) == repr(solution) and loaded.table().equals(solution.table())
    for name in ("values", "q", "residuals", "policy", "error_bound", "converged", "horizon"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(solution, name))
    evaluation = jaxrl.evaluate(env, jaxrl.load(tmp_path / "policy"), horizon=horizon)
    assert evaluation.mean == pytest.approx(solution.start_value, abs=1e-6)
    assert loaded.plot().axes[0].get_xlabel()


def test_files_of_format_version_1_still_open():
    directory = Path(__file__).parent / "version_1"
    for name in ("dense", "sparse"):
        solution = jaxrl.solve(jaxrl.load(directory / f"{name}.npz"))
        assert solution.start_value == pytest.approx(
            26.244 if name == "dense" else 0.364109, abs=2e-6
        )
    assert jaxrl.load(directory / "policy.npz")("A") == "left"
    assert jaxrl.load(directory / "solution.npz").table().value[0] == pytest.approx(
        0.364109, abs=2e-6
    )
    assert jaxrl.load(directory / "average.npz").gain == pytest.approx(3.24, abs=2e-6)
    assert jaxrl.load(directory / "tabular_run.npz").metrics.regret.iloc[-1] < 1e-6
    assert jaxrl.load(directory / "estimate.npz").table()["count"].sum() == 4091
    tiger, belief_solution = (
        jaxrl.load(directory / f"{name}.npz") for name in ("pomdp", "belief_solution")
    )
    assert belief_solution.policy(tiger.start) == "listen" and tiger.emissions[0, 0, 0] == 0.85


def test_a_users_arrays_load_as_a_model(tmp_path):
    path = tmp_path / "model.npz"
    matrix = as_csr(FOREST[0].transpose(1, 0, 2))
    parts = {name: getattr(matrix, name) for name in ("data", "indices", "indptr", "shape")}
    for arrays in ({"P": FOREST[0], "R": FOREST[1]}, {**parts, "Rewards": FOREST[1]}):
        np.savez(path, **arrays, discount=0.9, start="young", states=["young", "mid", "old"])
        assert jaxrl.solve(jaxrl.load(path)).start_value == pytest.approx(26.244)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"R": [0], "data": [1], "indices": [0.5], "indptr": [0, 1], "shape": [1, 1]}, "integers"),
        ({"P": FOREST[0], "R": FOREST[1], "states": 4}, "4 labels"),
        ({"arr_0": FOREST[0]}, "needs the arrays"),
        ({"P": FOREST[0], "R": FOREST[1], "termnal": [0]}, "Did you mean 'terminal'"),
        ({"P": np.array([None]), "R": FOREST[1]}, "not a plain array"),
        ({"jaxrl": np.frombuffer(json.dumps({"format_version": 99}).encode(), "u1")}, "Upgrade"),
    ],
)
def test_invalid_archives_are_rejected(arrays, message, tmp_path):
    np.savez(tmp_path / "model.npz", **arrays)
    with pytest.raises(ValueError, match=rf"model\.npz.*{message}"):
        jaxrl.load(tmp_path / "model.npz")


def test_a_truncated_file_is_reported_as_damaged(tmp_path):
    path = tmp_path / "model.npz"
    jaxrl.MDP.from_dense(*FOREST).save(path)
    data = path.read_bytes()
    for length in range(0, len(data), 97):
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match="damaged"):
            jaxrl.load(path)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(file, **arrays):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    path = tmp_path / "model.npz"
    path.write_text("old")
    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*model\.npz"):
        jaxrl.MDP.from_dense(*FOREST).save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"
