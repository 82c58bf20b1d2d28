PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-integration test-oldest-torch lint

demo: .venv/installed
	$(BIN)/python examples/rmsnorm.py

test: .venv/installed
	$(BIN)/lit -s -v tests/lit
	$(BIN)/pytest -q -n auto -m "not slow" --ignore tests/integration

test-integration: .venv/installed .venv/cuda12/installed
	$(BIN)/pytest -q -n auto -m slow

test-oldest-torch: .venv/torch211/installed
	.venv/torch211/bin/pytest -q -n auto tests/runtime/test_torch_private.py \
		tests/integration/test_backend*.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p fuser

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[test,lint]'
	touch $@

# The oldest CUDA that we support. The tests compile kernels there, which needs no torch.
.venv/cuda12/installed: pyproject.toml
	$(PYTHON) -m venv .venv/cuda12
	.venv/cuda12/bin/pip install -q 'xdsl==0.75.*' cuda-bindings==12.9.4 'nvidia-cuda-nvrtc-cu12==12.6.*'
	touch $@

# The oldest torch that we support. Some faults of the backend show only there.
.venv/torch211/installed: pyproject.toml
	$(PYTHON) -m venv .venv/torch211
	.venv/torch211/bin/pip install -q --no-compile -e . torch==2.11.0 'transformers==5.17.*' \
		pytest pytest-xdist expecttest
	touch $@
