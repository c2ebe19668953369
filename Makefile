PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BACKENDS := tensorflow jax torch
export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: bench demo test lint $(BACKENDS:%=test-%)

demo: $(VENV)/.installed
	$(BIN)/python examples/mnist.py

bench: $(VENV)/.installed
	$(BIN)/python -m benchmarks $(ARGS)

test: lint
	$(MAKE) --jobs=2 --output-sync --no-print-directory $(BACKENDS:%=test-%)

$(BACKENDS:%=test-%): test-%: $(VENV)/.installed-dev
	KERAS_BACKEND=$* $(BIN)/pytest -q -p no:cacheprovider

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.installed
