PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BACKENDS := tensorflow jax torch
export TF_CPP_MIN_LOG_LEVEL ?= 2
# Python compiles the few modules that are imported, where pip would take minutes over all.
INSTALL := $(BIN)/pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE

# Two back ends are tested at once, so each gets one thread.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -p no:cacheprovider
# Most of the tests' time would go into optimizing machine code that runs a few times.
QUICK_XLA := --xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 \
	--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters
# The longest first, so that both jobs end together.
SUITES := $(BACKENDS:%=quick-xla-%) $(BACKENDS:%=default-xla-%)

.PHONY: docs bench suite reports pretrained guard-study state-study rate-study demo test test-all test-floors lint $(BACKENDS:%=test-%) $(SUITES)

# With FULL=1, the paper's four runs on all of MNIST.
demo: $(VENV)/.installed$(if $(FULL),-dev)
	$(BIN)/python examples/$(if $(FULL),chen_mnist.py --full,demo.py)

bench: $(VENV)/.installed
	$(BIN)/python -m benchmarks $(ARGS)

suite: $(VENV)/.installed-dev
	$(BIN)/python -m suite $(ARGS)

reports: $(VENV)/.installed-dev
	KERAS_BACKEND=$${KERAS_BACKEND:-jax} $(BIN)/python -m suite.reports $(ARGS)

# KerasHub needs an older Keras. Its tokenizers are not used, and with them their TensorFlow.
pretrained:
	$(PYTHON) -m venv .venv-pretrained
	.venv-pretrained/bin/pip install --no-compile --quiet --editable ".[jax]" keras==3.15.0 \
		huggingface_hub kagglehub regex safetensors sentencepiece "tokenizers<1"
	.venv-pretrained/bin/pip install --no-compile --quiet --no-deps keras-hub==0.32.0
	KERAS_BACKEND=jax .venv-pretrained/bin/python -m suite.reports.pretrained $(ARGS)

guard-study: $(VENV)/.installed-dev
	$(BIN)/python -m suite.guard $(ARGS)

state-study: $(VENV)/.installed-dev
	KERAS_BACKEND=jax $(BIN)/python -m suite.small_state

rate-study: $(VENV)/.installed-dev
	KERAS_BACKEND=jax $(BIN)/python -m suite.rates $(ARGS)

docs: $(VENV)/.installed
	$(BIN)/python -m keras_adamtype.checks.manual docs/findings.md

test: lint
	$(MAKE) --jobs=2 --output-sync --no-print-directory $(SUITES)

test-all:
	EVERY_RULE=1 $(MAKE) test

$(BACKENDS:%=test-%): test-%: quick-xla-% default-xla-%

$(BACKENDS:%=quick-xla-%): quick-xla-%: $(VENV)/.installed-dev
	KERAS_BACKEND=$* XLA_FLAGS="$(QUICK_XLA)" $(PYTEST) -m "not default_xla"

$(BACKENDS:%=default-xla-%): default-xla-%: $(VENV)/.installed-dev
	KERAS_BACKEND=$* $(PYTEST) -m default_xla

# The lowest version of each dependency that pyproject.toml declares.
test-floors:
	$(PYTHON) -m venv --clear .venv-floors
	.venv-floors/bin/pip install --no-compile --quiet . pytest hypothesis matplotlib \
		$$(sed -n 's/^    "\(.*\)>=\(.*\)",$$/\1==\2/p' pyproject.toml)
	XLA_FLAGS="$(QUICK_XLA)" .venv-floors/bin/pytest -q -p no:cacheprovider $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(INSTALL) --quiet --editable ".[dev]"
	touch $@ $(VENV)/.installed
