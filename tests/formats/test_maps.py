import numpy as np
import pytest

import jaxrl
from jaxrl.formats import maps
from jaxrl.formats.files import read_text

ENCODERS = {
    "plain": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "lower": lambda text: text.lower().encode(),
    "upper": lambda text: text.upper().encode(),
    "blank lines": lambda text: f"\n{text}\n  \n\n".encode(),
    "no last newline": lambda text: text[:-1].encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
}


def generate_cells(rng):
    cells = rng.integers(2, size=rng.integers(2, 30, 2))
    cells.flat[rng.permutation(cells.size)[:2]] = maps.START, maps.GOAL
    return cells


def format_map(cells, legend, separator=""):
    return "".join(separator.join(legend[cell] for cell in row) + "\n" for row in cells)


@pytest.mark.parametrize("variant", ENCODERS)
def test_maps_are_independent_of_encoding_case_and_whitespace(variant, tmp_path):
    rng = np.random.default_rng(0)

    def save_and_read(text):
        (tmp_path / "map").write_bytes(ENCODERS[variant](text))
        return maps.read_map_lines(tmp_path / "map")

    for _ in range(25):
        cells = generate_cells(rng)
        height, width = cells.shape
        walled = np.pad(cells, 1, constant_values=maps.WALL)
        stripped = "".join(row.rstrip() + "\n" for row in format_map(cells, " XSG").splitlines())
        for expected, text in [
            (cells, format_map(cells, ".#SF")),
            (cells, f"My track\n{height},{width}\n{format_map(cells, '.#SF')}"),
            (cells, f"{width}\n{height}\n{format_map(cells, ' XSG')}"),
            (cells, f"{width}\n{height}\n{stripped}\n"),
            (walled, f"# note\ndiscount 1.0\n---\n{format_map(walled, ' @sf')}"),
        ]:
            assert maps.is_track(save_and_read(text))
            np.testing.assert_array_equal(
                maps.parse_track(save_and_read(text), "map").cells, expected
            )
        assert not maps.is_track(save_and_read(format_map(walled, " #SE")))
        np.testing.assert_array_equal(
            maps.parse_maze(save_and_read(format_map(walled, " #SE")), "map"), walled
        )
        matrix = format_map(cells, "0100", rng.choice(["", " ", ",", ";", "\t"]))
        np.testing.assert_array_equal(
            maps.parse_maze(save_and_read(matrix), "map") == maps.WALL, cells == 1
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no map"),
        ("S.F\n.?.\n", "line 2, column 2: unexpected '\\?'"),
        ("S.F\n..\n...\n", "line 2: 2 cells, not 3"),
        ("2,3\nS.F\n", "line 1: the header says 2 rows"),
        ("3\n1\nS G\nXXX\n", "header says 1 rows"),
        ("3\n1\nS  G\n", "line 3: 4 cells, not 3"),
        ("99999\n99999\nS G\n", "is over"),
        ("discount high\n---\n@sf@\n", "line 1: discount needs one number"),
        ("errorProbabilty 0.1\n---\n@sf@\n", "unknown setting"),
        ("useErrorIsWind 1\n---\n@sf@\n", "not supported"),
        ("0,0\n0,2\n", "line 2: '2' is not 0"),
    ],
)
def test_invalid_maps_report_the_line_and_cause(text, message, tmp_path):
    (tmp_path / "map.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        jaxrl.load(tmp_path / "map.txt")


def test_damaged_maps_load_or_raise_a_value_error(tmp_path):
    rng = np.random.default_rng(1)
    loaded_count = 0
    samples = [b"2,3\nS.F\n...\n", b"3\n2\nS G\nXX\n", b"discount 1\n---\n@s f@\n", b"0,1\n0,0\n"]
    for _ in range(600):
        data = bytearray(samples[rng.integers(4)])
        data[rng.integers(len(data))] = rng.choice([*b"\n #@09-,", rng.integers(256)])
        (tmp_path / "map").write_bytes(data)
        try:
            loaded_count += isinstance(jaxrl.load(tmp_path / "map"), jaxrl.FiniteEnv)
        except ValueError as error:
            assert "map" in str(error) or "discount" in str(error)
    assert 0 < loaded_count < 600


def test_a_file_over_the_size_limit_is_rejected(tmp_path):
    (tmp_path / "map").write_text("." * 101)
    with pytest.raises(ValueError, match="limit"):
        read_text(tmp_path / "map", 100)


@pytest.mark.parametrize(
    "rows", [["S # E", "     ", "  #  "], ["S#E", "   ", "###"], ["S #E", "    "]]
)
def test_a_row_of_spaces_is_parsed_as_free_cells(rows):
    dotted = [row.replace(" ", ".") for row in rows]
    np.testing.assert_array_equal(maps.parse_maze(rows, "map"), maps.parse_maze(dotted, "map"))


@pytest.mark.parametrize("rows", [['"0","1"', '"0","0"'], ["[[0 1]", " [0 0]]"]])
def test_quotes_and_brackets_in_a_matrix_are_ignored(rows):
    np.testing.assert_array_equal(
        maps.parse_maze(rows, "map"), maps.parse_matrix_maze([[0, 1], [0, 0]])
    )


def test_a_matrix_marks_its_start_and_exit():
    expected = maps.parse_maze(["E..", "##S"], "map")
    np.testing.assert_array_equal(maps.parse_maze(["3 0 0", "1 1 2"], "map"), expected)
    np.testing.assert_array_equal(maps.parse_matrix_maze([[3, 0, 0], [1, 1, 2]]), expected)
    with pytest.raises(ValueError, match="has 3 at row 0, column 1"):
        maps.parse_matrix_maze([[0, 3]])


@pytest.mark.parametrize(
    ("name", "text"),
    [("model.tra", "0 0 1 1\n1 0 1 1\n"), ("model.prism", "mdp\nmodule coin\nendmodule\n")],
)
def test_other_tools_models_are_rejected_as_unsupported(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match="unsupported format"):
        jaxrl.load(tmp_path / name)
