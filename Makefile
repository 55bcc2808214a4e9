PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: demo test test-install lint bench

demo: $(VENV)/.package
	$(BIN)/mlflow-conformal demo

test: $(VENV)/.tools
	$(BIN)/python -m pytest -q -n 2

# Builds many fresh environments from the package index, which takes some minutes.
test-install: $(VENV)/.tools
	$(BIN)/python -m pytest -v -m install tests/test_installation.py

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.tools
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.tools: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[test,lint,spark,examples]"
	touch $@ $(VENV)/.package
