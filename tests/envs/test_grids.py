import numpy as np
import pytest

import jaxrl

MAZE = ["#######", "#S..#E#", "#.#...#", "#.#####", "#######"]


def test_russell_norvig_matches_the_published_values():
    solution = jaxrl.solve(jaxrl.make("russell_norvig"))
    published = [0.812, 0.868, 0.918, 1, 0.762, 0.660, -1, 0.705, 0.655, 0.611, 0.388]
    np.testing.assert_allclose(solution.values, published, atol=5e-4)
    assert [solution.policy(row=2, column=c) for c in range(4)] == ["up", "left", "left", "left"]


@pytest.mark.parametrize(
    ("discount", "expected"),
    [
        (1, [0.364109, 0.610410, 0.668154, 0.733546, 0.800030, 0.866671, 0.933334, 1, 0.694490]),
        (0.8, [0.014463, 0.264552, 0.140767, 0.126186, 0.240597, 0.414298, 0.658505, 1, 0.483874]),
    ],
)
def test_classroom_matches_the_reference_values(discount, expected):
    table = jaxrl.solve(jaxrl.make("classroom"), discount=discount).table()
    assert "".join(table.state) == "ABCDEFGTM"
    np.testing.assert_allclose(table.value, expected, atol=1.5e-6)


def test_a_small_maze_has_the_expected_values_and_path():
    env = jaxrl.make("maze", maze=MAZE)
    solution = jaxrl.solve(env)
    assert solution.start_value == pytest.approx(100 - 5)
    assert solution.q[solution.states.index(row=2, column=1), 2] == pytest.approx(-100 + 93)
    route = [[1, 1], [1, 2], [1, 3], [2, 3], [2, 4], [2, 5], [1, 5]]
    assert env.path(solution.policy).tolist() == route


@pytest.mark.parametrize("slip", [0.0, 0.3])
def test_a_long_maze_still_leads_to_the_exit(slip):
    matrix = np.zeros((31, 30), int)
    matrix[1::4, :-1] = matrix[3::4, 1:] = 1
    env = jaxrl.make("maze", maze=matrix, slip=slip)
    path = env.path(jaxrl.solve(env).policy)
    assert path[[0, -1]].tolist() == [[0, 0], [30, 29]] and len(path) > 400
    assert (abs(np.diff(path, axis=0)).sum(1) == 1).all() and not matrix[tuple(path.T)].any()


@pytest.mark.parametrize(
    ("maze", "message"),
    [
        (["#.E"], "no start"),
        (["S.."], "no exit"),
        (["S.SE"], "2 start cells"),
        ([[0, 1], [1, 0]], "unreachable"),
        ([[0, 2], [0, 0]], "2 at row 0, column 1"),
        ([0, 0], "2 axes"),
    ],
)
def test_invalid_mazes_are_rejected(maze, message):
    with pytest.raises(ValueError, match=message):
        jaxrl.make("maze", maze=maze)
