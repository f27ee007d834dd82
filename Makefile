PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
# Test processes that each used every core would spend their time waiting for one another.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadgroup

.PHONY: demo test test-slow test-full lint

demo: .venv/installed
	$(BIN)/python -m rnnhub.demo

test: .venv/installed-dev
	$(PYTEST) -m "not slow and not exhaustive"

test-slow: .venv/installed-dev
	$(PYTEST) -m "slow and not exhaustive"

# All that `test` leaves out: `test-slow`, and the rest of each parameter grid.
test-full: .venv/installed-dev
	$(PYTEST) -m "slow or exhaustive"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	touch $@

.venv/installed-dev: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@ .venv/installed
