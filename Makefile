# Each target sets up .venv first, and rebuilds the extension when its sources have changed.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(abspath $(BIN))/python,$(PYTHON))
# The last command must succeed: make discards the output of a shell that exits with 127.
CONDA ?= $(firstword $(shell command -v micromamba; command -v mamba; command -v conda; true))
export PATH := $(abspath $(BIN)):$(PATH)
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test test-slow test-engines test-releases test-gpu test-cufile test-packages test-pythons test-sanitizers soak bench-peers bench-serving servers dist bench bench-mooncake bench-engines lint install

demo: install
	$(BIN)/kvplug demo --segments $(ARGS)

# Three processes keep two cores busy, since many tests wait. Torch's spare threads would only spin.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadgroup -m "not slow" $(ARGS)

test-slow: install
	$(BIN)/pytest -m slow $(ARGS)

test-engines:
	engines/run $(ARGS)

test-releases:
	ENGINES="$(notdir $(patsubst %/setup.sh,%,$(wildcard engines/*/setup.sh)))" engines/run $(ARGS)

# It installs nothing, since such a machine has its own torch and may have no network.
test-gpu:
	cd tests/gpu && $(GPU_PYTHON) -m pytest $(ARGS)

test-cufile: install
	plugins/storage_gds/tests/cufile/run $(ARGS)

bench-engines:
	TESTS='benchmarks/engine/test_ENGINE*.py' engines/run --capture=no $(ARGS)

bench-peers:
	benchmarks/peers/run $(ARGS)

bench-serving:
	benchmarks/serving/run $(ARGS)

# In namespaces of its own, since it mounts a disk that it can fill, and Mooncake listens on all interfaces.
soak: install servers
	PYTHONPATH=tests/support engines/loopback.sh --private-shm $(BIN)/python tests/soak/soak.py $(ARGS)

test-sanitizers: install
	tests/sanitizers/run $(ARGS)

bench: install
	$(BIN)/pytest benchmarks --benchmark-columns=median,iqr,rounds $(ARGS)

# Mooncake listens on all interfaces.
bench-mooncake: install
	engines/loopback.sh $(BIN)/pytest benchmarks/test_mooncake.py --benchmark-columns=median,iqr,rounds $(ARGS)

# Valkey and SeaweedFS, for the tests of the remote tiers.
servers: build/servers/bin/weed

build/servers/bin/weed:
	@test -n "$(CONDA)" || { echo "This needs micromamba, mamba or conda." >&2; exit 1; }
	$(CONDA) create --quiet --yes --prefix $(abspath build/servers) --override-channels --channel conda-forge valkey-server seaweedfs

# Each wheel is built from its sdist, so both are known to be whole.
dist: install
	rm -rf dist
	for project in . $(PLUGINS); do $(BIN)/python -m build --no-isolation --outdir dist $$project >/dev/null || exit; done

test-packages: dist
	.ci/packages

# It builds the packages itself, so it takes only uv from .venv. With CI set, a missing server fails a test.
test-pythons: $(VENV)/.requirements servers
	CI=1 $(BIN)/python .ci/pythons.py --conda "$(CONDA)" $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --explicit-package-bases benchmarks/serving
	$(BIN)/lint-imports

install: $(VENV)/.project

$(VENV)/.requirements: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --requirement $<
	touch $@

$(VENV)/.project: $(VENV)/.requirements pyproject.toml CMakeLists.txt $(wildcard csrc/*) $(PLUGINS:=/pyproject.toml)
	SKBUILD_BUILD_DIR=build/native $(BIN)/pip install --quiet --no-build-isolation --editable . $(addprefix --editable ,$(PLUGINS))
	$(BIN)/python -m compileall -q kvplug plugins
	$(BIN)/kvplug --version
	touch $@
