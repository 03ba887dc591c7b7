import itertools

import jax
import numpy as np
import pytest

import jaxrl

PREAMBLE = "discount: 0.9\nvalues: reward\nstates: a b c\nactions: L R\nobservations: x y\n"
BODY = "T: * uniform\nO: * uniform\n"


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "m.pomdp").write_bytes(text.encode(encoding))
        return jaxrl.load(tmp_path / "m.pomdp")

    return load


def get_arrays(model):
    contents = model.to_contents()
    return contents.transitions.toarray(), model.emissions, model.rewards, model.start


def generate_file(rng):
    """Return a file with statements of every form, and the dense arrays that it defines."""
    names = {"a": ["L", "R"], "s": ["a", "b", "c"], "o": ["x", "y"]}
    tables = {
        "T": np.full((2, 3, 3), 1 / 3),
        "O": np.full((2, 3, 2), 0.5),
        "R": np.zeros((2, 3, 3, 2)),
    }
    text = PREAMBLE + BODY
    for keyword in rng.choice(list("TORR"), 14):
        axes = {"T": "ass", "O": "aso", "R": "asso"}[keyword]
        depth = rng.integers(1, 5 if keyword == "R" else 3)
        indices = [rng.integers(-1, len(names[axis])) for axis in axes[:depth]]
        index_tokens = [
            "*" if index < 0 else rng.choice([str(index), names[axis][index]])
            for axis, index in zip(axes, indices, strict=False)
        ]
        shape = tables[keyword].shape[depth:]
        head = f"{keyword}{rng.choice([':', ' : '])}{':'.join(index_tokens)}"
        if keyword == "R":
            values = rng.integers(-9, 9, shape) * 1.5
        else:
            values = rng.multinomial(4, np.ones(shape[-1]) / shape[-1], shape[:-1]) / 4
        tables[keyword][tuple(slice(None) if index < 0 else index for index in indices)] = values
        if keyword != "R" and depth == 2 and rng.random() < 0.5:
            text += "".join(f"{head} : {i} {value}\n" for i, value in enumerate(values))
        else:
            separators = rng.choice([" ", "\n", "\t", " # note: 1\r\n"], np.size(values))
            text += (
                head
                + "".join(
                    f"{separator}{value:e}"
                    for separator, value in zip(separators, np.ravel(values), strict=True)
                )
                + "\n"
            )
    return text, *tables.values()


@pytest.mark.parametrize("seed", range(25))
def test_every_form_matches_dense_assignment_and_round_trips(load, tmp_path, seed):
    text, transitions, emissions, rewards = generate_file(np.random.default_rng(seed))
    model = load(text)
    expected_rewards = np.einsum("ast,ato,asto->sa", transitions, emissions, rewards)
    for actual, expected in zip(
        get_arrays(model),
        (transitions.swapaxes(0, 1).reshape(6, 3), emissions, expected_rewards),
        strict=False,
    ):
        assert actual == pytest.approx(expected, abs=1e-12)
    for name in ("reloaded.pomdp", "reloaded.npz"):
        model.save(tmp_path / name)
        reloaded = jaxrl.load(tmp_path / name)
        assert (repr(reloaded), list(reloaded.states)) == (repr(model), ["a", "b", "c"])
        for actual, expected in zip(get_arrays(reloaded), get_arrays(model), strict=True):
            assert actual == pytest.approx(expected, abs=1e-12)
        assert reloaded.to_contents().rewards == pytest.approx(model.to_contents().rewards)


def test_sampled_rewards_depend_on_the_observation(load):
    model = load(PREAMBLE + BODY + "R: * : * : * : y 4\n")
    steps = jaxrl.rollout(model, None, jax.random.key(0), num_envs=16, num_steps=8)
    assert np.array_equal(steps.reward, 4 * steps.next_obs)


@pytest.mark.parametrize(
    ("start", "belief"),
    {
        "": [1, 1, 1],
        "start: uniform": [1, 1, 1],
        "start: .5 0 5e-1": [1, 0, 1],
        "start: b": [0, 1, 0],
        "start: 2": [0, 0, 1],
        "start: a c": [1, 0, 1],
        "start include: a 1": [1, 1, 0],
        "start exclude : a": [0, 1, 1],
    }.items(),
)
def test_each_form_of_start_gives_its_distribution(load, start, belief):
    model = load(f"{PREAMBLE}{start}\nT: * identity\nT: R : a reset\nO: * uniform", "utf-16")
    assert model.start == pytest.approx(np.divide(belief, sum(belief)))
    assert get_arrays(model)[0][:2] == pytest.approx(np.array([[1, 0, 0], model.start]))


def test_mdp_files_are_read_and_round_trip(load, tmp_path):
    head = "discount: 0.5 values: costs states: 2 actions: 1 start: 1 T: 0 0 1 1 0\n"
    for rewards in (
        "R: 0 9 1 2 9",
        "R: 0 : 0 9 1 R: 0 : 1 : 0 2",
        "R: * : * : * : * 1 R: 0:1:*:* 2",
    ):
        assert load(head + rewards).rewards.tolist() == [[-1], [-2]]
    classroom = jaxrl.tabulate(jaxrl.make("classroom"))
    classroom.save(tmp_path / "classroom.mdp")
    assert jaxrl.solve(jaxrl.load(tmp_path / "classroom.mdp")).start_value == pytest.approx(
        0.364109, abs=2e-6
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("T: L : bb : a 1", "unknown state 'bb'. Did you mean 'b'"),
        ("T: 2 : a : a 1", "unknown action '2'"),
        ("T: L : a 0.5 0.5", "the statement needs 3 numbers, and has 2"),
        ("T: L : a 0.5 0.4 0", "the transition .* action 'L' and state 'a' sum to 0.9"),
        ("O: R : c : x 0.2", "the observation .* action 'R' and state 'c' sum to 0.7"),
        ("T: L : a 1.5 -0.5 0", "1.5 is outside 0 to 1"),
        ("R: L : a : a : x nan", "'nan' is not a number"),
        ("T: L : a : a : x 1", "T has a colon too many"),
        ("E: 3", "'E' does not begin a statement"),
        ("states: 4", "states is given twice"),
        ("start: 0.2 0.2 0.2", "the start probabilities sum to 0.6"),
    ],
)
def test_errors_give_the_line(load, line, message):
    with pytest.raises(ValueError, match=f"m.pomdp, line 9: {message}"):
        load(f"{PREAMBLE}{BODY}# R: a note\n{line}\n")


def test_damaged_and_oversized_files_are_rejected(load):
    rng = np.random.default_rng(0)
    tokens = generate_file(rng)[0].split(" ")
    for position, replacement in itertools.product(
        range(0, len(tokens), 3), ("", ":", "* 7", "1e999", "²")
    ):
        try:
            assert load(
                " ".join([*tokens[:position], replacement, *tokens[position + 1 :]])
            ).num_states
        except ValueError as error:
            assert "m.pomdp" in str(error)
    with pytest.raises(ValueError, match="line 2: 'values' is a keyword"):
        load("states: a b\nvalues cost actions: 1 T: * identity")
    with pytest.raises(ValueError, match="limit"):
        load("states: 9000000 actions: 9000000")
    with pytest.raises(MemoryError):
        load("states: 200000 actions: 1 T: * uniform")


def test_a_colon_before_the_number_and_a_detached_sign_are_accepted(load):
    standard = "T: L : a 0 0 0\nT: L : a : b 1\nO: * : a : x 1\nO: * : a : y 0\n"
    standard += "R: L : a : * : * -2\nR: R : b : c -1 +3\n"
    variant = "T: L : a 0 0 0\nT: L : a : b : 1\nO: * : a : x : 1\nO: * : a : y : 0\n"
    variant += "R: L : a : * : * : -2\nR: R : b : c - 1 +\n3\n"
    expected = get_arrays(load(PREAMBLE + BODY + standard))
    for actual_array, expected_array in zip(
        get_arrays(load(PREAMBLE + BODY + variant)), expected, strict=True
    ):
        np.testing.assert_array_equal(actual_array, expected_array)
    model = load("states: 1 actions: + - T: + 1 T: - 1 R: - 5 R: + : 0 : 0 - 2")
    assert model.rewards.tolist() == [[-2, 5]]


def test_a_saved_file_keeps_the_objective(load, tmp_path):
    pomdp = load(PREAMBLE + BODY)
    models = {
        "horizon.pomdp": pomdp.replace(horizon=3, max_steps=7),
        "horizon.mdp": pomdp.mdp.replace(horizon=3),
        "average.mdp": pomdp.mdp.replace(discount=None, average=True),
    }
    for name, expected in models.items():
        expected.save(tmp_path / name)
        actual = jaxrl.load(tmp_path / name)
        for setting in ("discount", "horizon", "max_steps", "average"):
            assert getattr(actual, setting, None) == getattr(expected, setting, None)
