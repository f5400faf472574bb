# Every target sets up what it needs in .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test mario lint oldest bench clean

demo: .venv/core.stamp
	$(BIN)/tropism train ppo CartPole-v1

# Installing takes one core, so Mario's environment is set up beside the main one.
test:
	$(MAKE) --no-print-directory -j2 mario lint
	$(BIN)/python -m compileall -q src  # many tests start a new interpreter
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile
	.ci/wheel

mario:
	.ci/mario

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The core tests at the oldest versions that pyproject.toml allows, in .venv-oldest.
oldest: | $(BIN)/python
	$(BIN)/python .ci/oldest.py

bench: .venv/dev.stamp
	$(BIN)/python -m benchmarks.speed

# Forget the compiled kernels, to time a first run.
clean:
	find src -name '*.nb[ci]' -delete

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "Tropism needs Python 3.11 or later, which $(PYTHON) is not. Name one: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/core.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/dev.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
