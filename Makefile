# Each target sets up what it needs in $(VENV). It needs only Python 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadfile
# For tests that spend their time compiling, LLVM does not optimise. XLA's own passes still run.
UNOPTIMISED := XLA_FLAGS=--xla_backend_optimization_level=0

.PHONY: demo test test-slow lint bench

demo: $(VENV)/.base
	$(BIN)/compjax sweep anchor --out runs/anchor

test: $(VENV)/.dev
	$(UNOPTIMISED) $(PYTEST)

test-slow: $(VENV)/.dev $(VENV)/.bench
	$(UNOPTIMISED) $(PYTEST) -m 'slow and compile_bound'
	$(PYTEST) -m 'slow and not compile_bound'

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m experiments.benchmarks

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "compjax needs Python 3.11 or newer; try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e .
	@touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$*]'
	@touch $@
