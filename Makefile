# Every target sets up what it needs in .venv, from Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python

.PHONY: demo docs test test-thorough coverage test-lowest test-slow lint torch default-model

demo: $(VENV)/.plots
	$(BIN)/evit demo --out demo $(if $(value PHOTOS),--photos "$$EVIT_PHOTOS")

# The folder's name travels in the environment, so that neither make nor the shell reads it as code.
demo: export EVIT_PHOTOS := $(value PHOTOS)
unexport PHOTOS

# Each worker has one core, and a library's idle threads would spin on the other's. Without bytecode on disk,
# each process that a test starts would compile the package again.
test test-thorough coverage: export OMP_NUM_THREADS := 1
test test-thorough coverage: export OPENBLAS_NUM_THREADS := 1
test test-thorough coverage: export PYTHONDONTWRITEBYTECODE :=
PYTEST := pytest -n 2 --dist worksteal
QUICK := -m 'not slow and not thorough'

test: $(VENV)/.dev
	$(BIN)/$(PYTEST) $(QUICK)

test-thorough: $(VENV)/.dev
	$(BIN)/$(PYTEST) -m 'thorough and not slow'

# The lines of the source that `make test` runs, in its own processes and in those that it starts.
coverage: $(VENV)/.dev
	$(BIN)/coverage erase
	$(BIN)/coverage run -m $(PYTEST) $(QUICK)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

test-slow: $(VENV)/.dev $(VENV)/cuda $(VENV)/.services
	PYTHONPATH=$(abspath $(VENV))/cuda $(BIN)/pytest -m slow tests/training/test_h100.py
	PATH="$$PATH:$(abspath $(VENV))/kubernetes/bin" $(BIN)/pytest -m slow --ignore tests/training/test_h100.py

# The oldest versions that pyproject.toml admits, in an environment of their own.
test-lowest: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(VENV)/lowest
	$(BIN)/uv pip install --quiet --python $(VENV)/lowest/bin/python --resolution lowest-direct --editable . \
		'pytest>=8' 'hypothesis>=6.100'
	$(VENV)/lowest/bin/pytest tests/pipeline tests/training/test_checkpoints.py tests/training/test_loop.py

docs: $(VENV)/.dev
	$(BIN)/python docs/reference/generate.py
	$(BIN)/python -m benchmarks.results

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Tests that compare with PyTorch skip without it.
torch: $(BIN)/uv
	$(BIN)/pip install --quiet torch==2.13.0 transformers
	$(BIN)/pip install --quiet --no-deps pytorch-metric-learning

# XLA's compiler for NVIDIA cards, which needs no card. It stands apart, or JAX would look for one at each start.
$(VENV)/cuda: $(VENV)/.dev
	jax=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && $(INSTALL) --no-deps --target $@ \
		jax-cuda13-plugin==$$jax jax-cuda13-pjrt==$$jax 'nvidia-cuda-nvcc==13.*' 'nvidia-nvvm==13.*'
	touch $@

# Slurm from Debian, as root, and Kubernetes from conda-forge. A test skips if it lacks its part.
$(VENV)/.services: | $(BIN)/uv
	-apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
		iproute2 munge openssl slurm-client slurmctld slurmd
	-micromamba create --yes --quiet --prefix $(abspath $(VENV))/kubernetes --channel conda-forge \
		etcd kubernetes-client kubernetes-server
	touch $@

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/.plots $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable '.[$*]'
	touch $@

# COREL is a folder with Corel10K's images/ and splits.csv.
default-model: $(VENV)/.plots
	$(BIN)/python -m benchmarks.default_model "$$COREL" build/corel --retrain
