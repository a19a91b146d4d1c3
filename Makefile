PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Only Ray Data needs pandas. It is kept apart, because pyarrow loads it in every process that can find it.
PANDAS := $(abspath $(VENV))/pandas

.PHONY: setup model peers demo test bench lint docs

setup: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev,bench]"
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --upgrade --no-deps --target $(PANDAS) pandas
	touch $@

model: setup
	$(BIN)/python -c 'from flobject_scale.encoders.models.weights import SIGLIP, find_weights; find_weights("facebook/dinov2-small"); find_weights("google/siglip-base-patch16-224", family=SIGLIP)'

demo: setup
	$(BIN)/flobject demo

# One process more than two cores, since many tests wait for Ray, a server or a browser.
test: model
	$(BIN)/python -m pytest -n 3 --dist loadfile --no-loadscope-reorder
	PYTHONPATH=$(PANDAS) $(BIN)/python -m pytest tests/shots/test_where.py tests/shots/test_shards.py -k ray_data

# Peers for the benchmarks, apart because autofaiss needs an older numpy.
peers: .venv-peers/.ready .venv-peers/dvr-scan/.ready

.venv-peers/.ready:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet autofaiss==2.18.0 faiss-cpu==1.16.1 pyarrow==21.0.0 pylance==15.0.0 perception==0.9.3
	touch $@

# It brings another build of OpenCV than perception does.
.venv-peers/dvr-scan/.ready:
	$(PYTHON) -m venv .venv-peers/dvr-scan
	.venv-peers/dvr-scan/bin/python -m pip install --quiet dvr-scan==1.8.2.1
	touch $@

bench: model peers
	$(BIN)/python -m benchmarks

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/python docs/generate.py
