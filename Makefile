# Each target makes the environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint bench

demo: $(VENV)/.train
	$(BIN)/python examples/demo.py build/demo

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --quiet

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# TEXT is a JSON Lines file with a "text" field, of about 100 MB once decompressed.
bench: $(VENV)/.dev
	$(if $(TEXT),,$(error Name the text: make bench TEXT=english.jsonl.zst))
	for name in speed examples planning cerebras viewer scale memory training; do $(BIN)/python benchmarks/$$name.py "$(TEXT)" || exit; done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.train: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[train]"
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[train,hub,ray,s3,tensorboard,dev]"
	touch $@ $(VENV)/.train
