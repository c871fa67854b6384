# Each target installs what it needs into .venv/ and .tools/. It takes only Python 3.10+ and make.
#
#   make run        export a checkpoint and serve it; takes SOURCE=, STORE=, PORT= and the export's FLAGS=
#   make test       the quick tests; ARGS= goes to pytest
#   make sanitize   the compiled core's tests under ASan and UBSan; on Linux
#   make test-all   all those, and the heavy ones
#   make lint       ruff, mypy, the core's stubs and the direction of imports; on Python 3.11+, for NumPy's types
#   make bench      the benchmarks; ARGS= goes to them

PYTHON ?= python3
SOURCE ?= examples/recommender.npz
STORE ?= $(or $(KVEXPORT_STORE),lmdb://kvexport-data)
PORT ?= 8000

VENV := .venv
BIN := $(VENV)/bin
# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/bin:$(PATH)

.PHONY: run test sanitize test-heavy test-all lint bench
.PRECIOUS: $(VENV)/with-%

# Through the environment, so that the shell leaves them as they are and make does not echo a password.
run: export KVEXPORT_STORE := $(STORE)
run: export CHECKPOINT := $(SOURCE)
run: $(VENV)/with-formats
	$(BIN)/kvexport export "$$CHECKPOINT" $(FLAGS)
	@$(BIN)/python examples/curl_line.py http://127.0.0.1:$(PORT)
	$(BIN)/kvexport serve --port $(PORT)

# Three workers keep two cores busy, since many tests wait for a server.
test: $(VENV)/with-test
	@sh .ci/install redis-server curl
	$(BIN)/python -m pytest -q -n 3 --dist loadfile $(ARGS)

sanitize: $(VENV)/with-sanitize
	@sh .ci/install gcc redis-server
	sh .ci/sanitize $(BIN)/python $(ARGS)

test-heavy: $(VENV)/with-heavy
	@sh .ci/install redis-server curl gcc git promtool java go node chromium seaweedfs valkey redis8 kvrocks docker-compose python3.10
	@# TorchRec asks for the CUDA build of FBGEMM, which would overwrite the CPU one.
	@$(BIN)/python -m pip install -qq --no-deps torchrec==1.8.0
	$(BIN)/python -m pytest -q -m heavy $(ARGS)

test-all: test sanitize test-heavy

# These tools cannot follow the mapping of folders to packages in setup.py, so they get a tree that mirrors it.
lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@rm -rf $(VENV)/typed && mkdir -p $(VENV)/typed/kvexport
	@ln -s "$(CURDIR)"/exporter/* "$(CURDIR)/backends" "$(CURDIR)/server" $(VENV)/typed/kvexport
	cd $(VENV)/typed && ../bin/mypy --config-file "$(CURDIR)/pyproject.toml" --cache-dir ../mypy-cache -p kvexport
	cd $(VENV)/typed && ../bin/python -m mypy.stubtest --mypy-config-file "$(CURDIR)/pyproject.toml" \
		--ignore-missing-stub --ignore-disjoint-bases kvexport.core
	cd $(VENV)/typed && ../bin/lint-imports "$(CURDIR)/pyproject.toml" --no-cache --no-logo

bench: $(VENV)/with-bench
	@sh .ci/install redis-server git
	$(BIN)/python -m benchmarks $(ARGS)

# Installing compiles the core, so it is done again when that changes.
$(VENV)/with-%: pyproject.toml setup.py $(wildcard $(addprefix exporter/core/*.,pyx pxd pxi h)) | $(VENV)/made
	@echo "Installing kvexport[$*] into $(VENV) ..."
	@$(BIN)/python -m pip install -qq --editable '.[$*]'
	@touch $@

$(VENV)/made:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("This needs Python 3.10+: make PYTHON=path")'
	$(PYTHON) -m venv $(VENV)
	@$(BIN)/python -m pip install -qq 'pip>=25.1'
	@touch $@
