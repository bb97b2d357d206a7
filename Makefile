# Every target sets up what it needs in .venv, from Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python

.PHONY: demo test test-slow lint torch default-model

demo: $(VENV)/.plots
	$(BIN)/evit demo --out demo $(if $(value PHOTOS),--photos "$$EVIT_PHOTOS")

# The folder's name travels in the environment, so that neither make nor the shell reads it as code.
demo: export EVIT_PHOTOS := $(value PHOTOS)
unexport PHOTOS

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Tests that compare with PyTorch skip without it.
torch: $(BIN)/uv
	$(BIN)/pip install --quiet torch==2.13.0

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/.plots $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable '.[$*]'
	touch $@

# COREL is a folder with Corel10K's images/ and splits.csv.
default-model: $(VENV)/.plots
	$(BIN)/python -m benchmarks.default_model "$$COREL" build/corel --retrain
