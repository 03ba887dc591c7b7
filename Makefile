PYTHON ?= python3
VENV ?= .venv
# gymnax has no build for Python 3.15. PYENV_VERSION overrides .python-version under pyenv.
PYTHON_314 ?= env PYENV_VERSION=3.14 python3.14
BIN := $(VENV)/bin

.PHONY: demo test lint reference benchmark benchmark-learning benchmark-accelerator

demo: $(VENV)/.has-test
	$(BIN)/jaxrl solve racetrack --track L --crash restart --plot racetrack.png

# Many tests start a process, which would compile the package again without cached bytecode.
test: $(VENV)/.has-test
	OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal $(TESTS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

reference: $(VENV)/.has-test
	$(BIN)/python -m docs.write_reference

benchmark: $(VENV)/.has-benchmark .venv-mdpax/bin/python
	$(MAKE) .venv-3.14/.has-test PYTHON="$(PYTHON_314)" VENV=.venv-3.14
	.venv-3.14/bin/python -m benchmarks.envs
	$(BIN)/python -m benchmarks.solve
	$(BIN)/python -m benchmarks.objectives
	$(BIN)/python -m benchmarks.inventory --mdpax .venv-mdpax/bin/python
	$(BIN)/python -m benchmarks.bandwidth
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.logs.speed
	$(BIN)/python -m benchmarks.logs.trust
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.entry_points

benchmark-accelerator:
	$(PYTHON) -m benchmarks.accelerator

REJAX := .venv-rejax-0.1.2/bin/python .venv-rejax-0.1.3/bin/python
SB3 := .venv-sb3/bin/python

benchmark-learning: $(VENV)/.has-benchmark $(REJAX) $(SB3)
	$(BIN)/python -m benchmarks.learning.throughput --rejax $(REJAX)
	$(BIN)/python -m benchmarks.learning.first_score --rejax $(REJAX) --sb3 $(SB3)
	$(BIN)/python -m benchmarks.learning.scores
	$(BIN)/python -m benchmarks.learning.tabular

.venv-rejax-%/bin/python:
	$(PYTHON_314) -m venv .venv-rejax-$*
	$@ -m pip install --quiet rejax==$* gymnax==0.0.9

.venv-mdpax/bin/python:
	$(PYTHON) -m venv .venv-mdpax
	$@ -m pip install --quiet mdpax

$(SB3):
	$(PYTHON) -m venv .venv-sb3
	$@ -m pip install --quiet stable-baselines3

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	touch $@
