# Each target sets up what it needs in $(VENV). It needs only Python 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2
SLOW := $(PYTEST) --dist worksteal --durations 10
# For tests that spend their time compiling, LLVM does not optimise. XLA's own passes still run.
UNOPTIMISED := XLA_FLAGS=--xla_backend_optimization_level=0
# XLA's older code generator is quicker again. The default tests keep the one that users get.
QUICKEST := $(UNOPTIMISED)' --xla_cpu_use_fusion_emitters=false'

.PHONY: demo test test-slow test-long lint bench

demo: $(VENV)/.base
	$(BIN)/compjax sweep anchor --out runs/anchor

test: $(VENV)/.dev
	$(UNOPTIMISED) $(PYTEST) --dist loadfile

test-slow: $(VENV)/.dev
	$(QUICKEST) $(SLOW) -m 'slow and not long and compile_bound'
	$(SLOW) -m 'slow and not long and not compile_bound'

test-long: $(VENV)/.dev $(VENV)/.bench
	$(QUICKEST) $(SLOW) -m 'long and compile_bound'
	$(SLOW) -m 'long and not compile_bound'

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
