PYTHON ?= python3
VENV ?= .venv
CONDA ?= micromamba
BIN := $(VENV)/bin

export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: docs test-browser demo test test-slow test-flavors test-install test-stores lint bench

demo: $(VENV)/.package
	$(BIN)/mlflow-conformal demo

test: $(VENV)/.tools
	$(BIN)/python -m pytest -q -n 2

# Spark, the examples, the demo and `mlflow run`. Spark needs Java.
test-slow: $(VENV)/.tools
	$(BIN)/python -m pytest -q -n 2 -m slow

# Installs the libraries of the models that are tested, and downloads DistilBERT. Spark needs Java.
test-flavors: $(VENV)/.tools
	$(BIN)/python -m pip install -q torch==2.13.0 transformers onnx onnxruntime skl2onnx prophet
	$(BIN)/python -m pytest -q -m flavors tests/flavors

# Builds many fresh environments from the package index, which takes some minutes.
test-install: $(VENV)/.tools
	$(BIN)/python -m pytest -v -m install tests/test_installation.py

# Installs PostgreSQL and MySQL from conda-forge, and runs the lifecycle tests on each.
test-stores: $(VENV)/.tools
	test -d $(VENV)/stores || $(CONDA) create -q -y -p $(abspath $(VENV))/stores -c conda-forge postgresql mysql-server
	$(BIN)/python -m pip install -q psycopg2-binary pymysql
	$(BIN)/python tests/on_stores.py $(VENV)/stores/bin

# Needs Chromium or Chrome on the PATH.
test-browser: $(VENV)/.tools
	$(BIN)/python -m pip install -q playwright
	$(BIN)/python -m pytest -q -m browser tests/test_browser.py

# Writes the API page from the docstrings, and draws the pictures of the concepts.
docs: $(VENV)/.tools
	$(BIN)/python docs/write_api.py
	$(BIN)/python docs/draw_concepts.py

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
