PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: setup model demo test bench lint docs

setup: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev,bench]"
	touch $@

model: setup
	$(BIN)/python -c 'from flobject_scale.encoders.weights import find_weights; find_weights("facebook/dinov2-small")'

demo: setup
	$(BIN)/flobject demo

test: model
	$(BIN)/python -m pytest -n 2 --dist loadfile

bench: model
	$(BIN)/python -m benchmarks

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/python docs/generate.py
