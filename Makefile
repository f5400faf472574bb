# Every target sets up what it needs in .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
# Packages are installed without bytecode, and Python writes it for the few modules that are imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all wheel mario lint oldest newest bench gpu field clean

demo: .venv/core.stamp
	$(BIN)/tropism train CartPole-v1

# Installing takes one core, so Mario's environment is set up beside the main one.
test:
	$(MAKE) --no-print-directory -j2 mario lint wheel
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile $(LONG)

test-all:
	$(MAKE) --no-print-directory test LONG=--long

wheel: .venv/dev.stamp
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
	$(BIN)/python .ci/versions.py oldest

# The same at the newest versions, PyTorch's included, in .venv-newest.
newest: | $(BIN)/python
	$(BIN)/python .ci/versions.py newest

bench: .venv/dev.stamp
	$(BIN)/python -m benchmarks.speed

# The GPU's tests, and then its benchmark even if one fails. `make gpu LONG=--long` adds the slow tests.
gpu: .venv/dev.stamp
	@$(BIN)/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "PyTorch sees no GPU here.")'
	$(BIN)/pytest -q -n auto --maxprocesses 12 tests/gpu $(LONG); tests=$$?; $(BIN)/python -m benchmarks.gpu && exit $$tests

field: .venv/dev.stamp
	$(BIN)/python -m benchmarks.field

# Forget the compiled kernels, to time a first run.
clean:
	find src -name '*.nb[ci]' -delete

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "Tropism needs Python 3.11 or later, which $(PYTHON) is not. Name one: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/core.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q --no-compile -c constraints.txt -e .
	touch $@

.venv/dev.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q --no-compile -c constraints.txt -e '.[dev]'
	touch $@
