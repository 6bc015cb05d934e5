PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= auto
TESTS ?= not slow

.PHONY: demo test test-all lint benchmark

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

# The workers fill all cores, so an idle OpenMP thread must not spin.
test: export OMP_WAIT_POLICY ?= PASSIVE

# Triton chooses between its compiler and its interpreter on import, hence two passes.
test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal -m "$(TESTS)"
	TRITON_INTERPRET=1 $(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal \
		-m "interpreted and not gpu and ($(TESTS))"

test-all:
	$(MAKE) test TESTS="slow or not slow"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks

$(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
