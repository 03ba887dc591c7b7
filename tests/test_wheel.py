import os
import subprocess
import sys
import zipfile
from pathlib import Path

import hatchling.build


def test_the_wheel_runs_the_main_job_outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parent.parent)
    with zipfile.ZipFile(tmp_path / hatchling.build.build_wheel(str(tmp_path))) as wheel:
        assert {"jaxrl/py.typed", "jaxrl/envs/maps/L.txt"} <= {*wheel.namelist()}
        wheel.extractall(tmp_path / "site")
    code = "import jaxrl; print(jaxrl.__file__, jaxrl.solve(jaxrl.make('maze')).converged)"
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, **options)
    assert printed.split() == [str(tmp_path / "site/jaxrl/__init__.py"), "True"]
