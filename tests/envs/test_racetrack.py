import itertools
from fractions import Fraction

import numpy as np
import pytest

import jaxrl


@pytest.mark.parametrize(
    ("name", "params", "value", "states"),
    [
        ("L-track.txt", {}, -12.506966, 4132),
        ("L-track.txt", {"crash": "restart"}, -15.188618, 4132),
        ("L-track.txt", {"discount": 0.9}, -7.296258, 4132),
        ("O-track.txt", {}, -26.682534, 4364),
        ("O-track.txt", {"crash": "restart"}, -36.769850, 4364),
        ("small-b.racetrack", {}, -13.266056, None),
        ("barto-small.track", {"crash": "restart", "slip": 0.1, "max_speed": 10}, -13.266056, None),
    ],
)
def test_tracks_match_the_reference_values(tracks, name, params, value, states):
    solution = jaxrl.solve(jaxrl.load(tracks / name, **params))
    assert solution.start_value == pytest.approx(value, abs=1.5e-6)
    assert states in (None, len(solution.values))


def simulate_move(rows, row, column, down, right):
    """Return a move's final position and cell type, by sampling points off the cell borders."""
    position = (row, column)
    steps = 4 * max(abs(down), 1) * max(abs(right), 1)
    for time in (Fraction(2 * i + 1, 2 * steps) for i in range(steps)):
        r = row + round(time * down)
        c = column + round(time * right)
        cell = rows[r][c] if 0 <= r < len(rows) and 0 <= c < len(rows[0]) else "#"
        if cell in "#F":
            return position, cell
        position = (r, c)
    return position, "."


@pytest.mark.parametrize("crash", ["stop", "restart"])
def test_every_transition_matches_a_reference_simulator(crash):
    rows = ["S...#..F", "S.#...#F", "...#....", ".#......", "........"]
    model = jaxrl.tabulate(jaxrl.make("racetrack", track=rows, crash=crash, max_speed=3, slip=0.3))
    indices = {tuple(state): index for index, state in enumerate(model.states.elements().tolist())}
    expected = np.zeros((len(indices), 9, len(indices)))
    for (row, column, *speed), index in indices.items():
        for action, acceleration in enumerate(itertools.product((-1, 0, 1), repeat=2)):
            for probability, velocity in (
                (0.7, np.clip(np.add(speed, acceleration), -3, 3).tolist()),
                (0.3, speed),
            ):
                position, cell = simulate_move(rows, row, column, *velocity)
                if cell == ".":
                    expected[index, action, indices[*position, *velocity]] += probability
                elif cell == "#":
                    positions = [position] if crash == "stop" else [(0, 0), (1, 0)]
                    for position in positions:
                        expected[index, action, indices[*position, 0, 0]] += probability / len(
                            positions
                        )
    stored = model.transitions.to_scipy().toarray().reshape(expected.shape)
    np.testing.assert_allclose(stored, expected, atol=1e-15)
    np.testing.assert_allclose(model.rewards, -1)


@pytest.mark.parametrize(("track", "crash"), [("L", "stop"), ("R", "restart"), ("O", "stop")])
@pytest.mark.slow
def test_sampled_returns_match_the_exact_values(track, crash):
    env = jaxrl.make("racetrack", track=track, crash=crash)
    solution = jaxrl.solve(env)
    sampled = jaxrl.evaluate(env, solution.policy, episodes=4096)
    assert abs(sampled.mean - solution.start_value) < np.ptp(sampled.interval) < 1.5


def test_arguments_override_the_file(tmp_path):
    path = tmp_path / "a.racetrack"
    path.write_text("discount 0.9\nerrorProbability 0.1\n---\n@@@@\n@s f\n@@@@\n")
    env = jaxrl.load(path)
    assert (env.crash, env.slip, env.discount) == ("restart", 0.1, 0.9)
    env = jaxrl.make("racetrack", track=path, crash="stop", slip=0.0, discount=1.0)
    assert jaxrl.solve(env).start_value == pytest.approx(-2)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"track": ["..F"]}, "no start"),
        ({"track": ["S.."]}, "no finish"),
        ({"track": ["S.#F", "..#."]}, "unreachable from the start at row 0, column 0"),
        ({"crash": "restrat"}, "Did you mean 'restart'"),
        ({"slip": 1}, "below 1"),
        ({"slip": -0.1}, "from 0 to 1"),
        ({"max_speed": 0}, "at least 1"),
        ({"trak": "L"}, "Did you mean 'track'"),
    ],
)
def test_invalid_settings_are_rejected(params, message):
    with pytest.raises(ValueError, match=message):
        jaxrl.make("racetrack", **params)


def test_a_long_track_with_restarts_does_not_use_gauss_seidel():
    bends = ["#" * 37 + "...", "..." + "#" * 37] * 3
    rows = [row for bend in bends for row in ("." * 40, "." * 40, bend)]
    env = jaxrl.make(
        "racetrack", track=["S" + "#" * 39, *rows, "FFF" + "#" * 37], crash="restart", max_speed=2
    )
    solution = jaxrl.solve(env)
    assert solution.method == "modified_policy_iteration" and solution.start_value < -120
