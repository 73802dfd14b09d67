# Each target sets up what it needs in $(VENV). It needs only Python 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TANGENTS ?= .venv-tangents
PYTHON_3_11 ?= python3.11
# A worker has one core, and a second BLAS thread would only spin on the other's.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal
SLOW := $(PYTEST) --durations 10
# For tests that spend their time compiling: XLA's own passes run, and LLVM does the least it can.
QUICKEST = XLA_FLAGS='--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true \
--xla_cpu_parallel_codegen_split_count=1 $(OLD_EMITTERS)'
# These compile in less than half the time. A later XLA has dropped them, and aborts on the flag.
OLD_EMITTERS = $(shell $(BIN)/python -c 'import jaxlib.version as v; \
print("--xla_cpu_use_fusion_emitters=false" * v.__version__.startswith("0.10."))')
# A module is byte-compiled once, by the first process that imports it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-long lint docs bench

demo: $(VENV)/.base
	$(BIN)/compjax sweep anchor --out runs/anchor

# The guard against XLA's wrong sums is tested with the compiler as users have it.
test: $(VENV)/.dev
	$(BIN)/pytest --quiet tests/test_compiler.py
	$(QUICKEST) $(PYTEST) --ignore tests/test_compiler.py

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

docs: $(VENV)/.dev
	$(BIN)/python docs/generate_api.py
	$(BIN)/python -m experiments.claims

bench: $(VENV)/.bench $(TANGENTS)/.ready
	NEURAL_TANGENTS_PYTHON=$(TANGENTS)/bin/python $(BIN)/python -m experiments.benchmarks

# This baseline runs only on an old JAX. If it cannot be installed, the benchmarks go on and say so.
$(TANGENTS)/.ready:
	-$(PYTHON_3_11) -m venv $(TANGENTS) && $(TANGENTS)/bin/pip install --quiet neural-tangents==0.6.5 \
	jax==0.4.23 jaxlib==0.4.23 numpy==1.26.4 scipy==1.12.0 tensorflow==2.15.1 && touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "compjax needs Python 3.11 or newer; try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e .
	@touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[$*]'
	@touch $@
