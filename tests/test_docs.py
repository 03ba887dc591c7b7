import re
from pathlib import Path

import nbclient
import nbformat
import pytest

from docs import write_reference

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(list_examples, PAGES)), ids=lambda page: page.name)
@pytest.mark.slow(
    except_for=[
        "README.md",
        "solving.md",
        "models.md",
        "own-problems.md",
        "stepping.md",
        "logs.md",
        "pomdps.md",
        "batch-runs.md",
    ]
)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(list_examples(page)), {"__name__": __name__})
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target in re.findall(r"]\(([\w./-]+)[#)]", re.sub("`[^`]*`", "", page.read_text("utf-8"))):
        assert (page.parent / target).exists(), target


def test_the_reference_is_current():
    assert write_reference.PAGE.read_text(encoding="utf-8") == write_reference.build_page()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
@pytest.mark.slow
def test_notebooks_run_and_draw(path, tmp_path):
    client = nbclient.NotebookClient(nbformat.read(path, 4), timeout=300)
    cells = client.execute(cwd=tmp_path).cells
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) >= 2
