PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-integration lint

demo: .venv/installed
	$(BIN)/python examples/rmsnorm.py

test: .venv/installed
	$(BIN)/lit -s -v tests/lit
	$(BIN)/pytest -q -n auto -m "not slow" --ignore tests/integration

test-integration: .venv/installed
	$(BIN)/pytest -q -n auto -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p fuser

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[test,lint]'
	touch $@
