PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: run test pairs lint wheel-check docs gpu-check

run: .venv/.installed
	$(BIN)/turnout train quickstart
	$(BIN)/turnout generate runs/quickstart --prompt "def " --temperature 0.7 --seed 1

# Each fresh interpreter finds bytecode, even where Python is told to write none. A file's tests share their ranks.
test: .venv/.installed-dev
	$(BIN)/python -m compileall -q framework plugins
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Recipes in which every pair of features occurs. Another SEED draws other recipes.
pairs: .venv/.installed-dev
	TURNOUT_TEST_PAIRS=$(or $(SEED),0) $(BIN)/python -m pytest --numprocesses 2 tests/pairs

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the sdist, a wheel from that, and trains with the wheel outside the checkout.
wheel-check: .venv/.installed-dev
	$(BIN)/python .ci/wheel_check.py

# Writes the reference pages again from the code.
docs: .venv/.installed-dev
	$(BIN)/python docs/generate.py

# Uses the Python that is there, with its own build of torch.
gpu-check:
	PYTHONPATH=framework:plugins:.:$$PYTHONPATH $(PYTHON) benchmarks/gpu_check.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/.installed
