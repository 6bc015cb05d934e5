PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= auto
TESTS ?= not slow
CPU_VENV ?= .venv-cpu
CPU_TORCH ?= torch==2.13.0+cpu
CPU_INSTALL := $(CPU_VENV)/bin/python -m pip install -q --no-compile

.PHONY: demo test test-all test-cpu lint benchmark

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

# A short suite on a build of torch that has neither CUDA nor Triton.
test-cpu: $(CPU_VENV)/.installed
	WITHOUT_CUDA=1 $(CPU_VENV)/bin/python -m pytest -q -m "not slow and not gpu" \
		tests/compat/test_without_cuda.py tests/ops/test_ops.py tests/deploy/test_artifacts.py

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

# PyPI has no such build for Linux, so unless pip finds one it comes from PyTorch's index.
$(CPU_VENV)/.installed: pyproject.toml
	test -x $(CPU_VENV)/bin/python || $(PYTHON) -m venv $(CPU_VENV)
	$(CPU_INSTALL) "$(CPU_TORCH)" || \
		$(CPU_INSTALL) "$(CPU_TORCH)" --index-url https://download.pytorch.org/whl/cpu
	$(CPU_INSTALL) -e . numpy pytest
	touch $@
