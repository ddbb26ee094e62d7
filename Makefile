PYTHON ?= python3
BIN := .venv/bin
# Tests often wait, so this many suit even two cores.
WORKERS ?= 3
# Tests start hundreds of processes, and each would compile every module.
unexport PYTHONDONTWRITEBYTECODE
# The top-level folders that install under the keelmq namespace.
PACKAGES := $(patsubst %/py.typed,%,$(wildcard */py.typed))

.PHONY: demo test test-slow test-compose lint simulate simulate-cluster mutants chaos bench bench-jobs bench-gateway bench-archive soak-archive install docs constraints

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed-dev
	$(BIN)/pytest -n $(WORKERS) -m "not slow" $(ARGS)

# The simulator's seeds, the browser, and the longest tests on real processes.
test-slow: .venv/installed-dev
	$(BIN)/pytest -n $(WORKERS) -m slow $(ARGS)

# The Compose cluster on a real Docker engine. docs/compose.md says what it needs.
test-compose: .venv/installed-dev
	TEST_COMPOSE=1 $(BIN)/pytest tests/compose $(ARGS)

# mypy cannot follow the mapping of folders to packages, so it reads them through links.
lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .typed/keelmq
	for package in $(PACKAGES); do ln -sfn ../../$$package .typed/keelmq/$$package; done
	MYPYPATH=.typed $(BIN)/mypy --strict --explicit-package-bases -p keelmq
	MYPYPATH=.typed $(BIN)/mypy --strict --explicit-package-bases examples pytest_keelmq.py
	$(BIN)/lint-imports

# Broker groups under random faults. ARGS=--help lists the options.
simulate: .venv/installed-dev
	PYTHONPATH=harness $(BIN)/python -m simulator $(ARGS)

# Whole clusters with their clients under random faults. See docs/simulation.md.
simulate-cluster: .venv/installed-dev
	PYTHONPATH=harness $(BIN)/python -m simulator.cluster $(ARGS)

# Plants bugs one at a time, and fails unless the simulators catch each.
mutants: .venv/installed-dev
	PYTHONPATH=harness $(BIN)/python -m simulator.mutants $(ARGS)

# Real processes under real faults: 25 minutes unless ARGS says less. See docs/chaos.md.
chaos: .venv/installed-dev
	PYTHONPATH=harness $(BIN)/python -m chaos $(ARGS)

# KeelMQ beside NATS, Redis, RabbitMQ and Kafka, where they are installed. See docs/performance.md.
bench: .venv/installed-bench
	PYTHONPATH=harness:bench $(BIN)/python -m compare $(ARGS)

# Shared consumers and Celery beside RabbitMQ, which must be installed. See docs/performance.md.
bench-jobs: .venv/installed-bench
	PYTHONPATH=harness:bench $(BIN)/python -m jobs $(ARGS)

# Kafka clients through a gateway, beside the SDK. See docs/performance.md.
bench-gateway: .venv/installed-dev
	PYTHONPATH=harness $(BIN)/python bench/gateway.py $(ARGS)

# The archive's targets, with a folder and with S3. Run .ci/install-s3 first.
bench-archive: .venv/installed-dev
	PYTHONPATH=harness $(BIN)/python bench/archive.py $(ARGS)

# 2 GiB through a Raft group's log of 64 MiB into S3, under faults. Run .ci/install-s3 first.
soak-archive: .venv/installed-dev
	PYTHONPATH=harness $(BIN)/python bench/archive_soak.py $(ARGS)

# Each script in bench/ says what it measures, and docs/performance.md has the results.
bench-%: bench/%.py .venv/installed
	PYTHONPATH=harness $(BIN)/python $< $(ARGS)

install: .venv/installed

# Rewrites the settings tables of docs/settings.md.
docs: .venv/installed-dev
	PYTHONPATH=harness $(BIN)/python -m support.settings_reference

# Pins the newest versions that pyproject.toml allows.
constraints:
	$(PYTHON) -m venv --clear build/constraints
	build/constraints/bin/pip install --quiet -e '.[dev,bench]'
	build/constraints/bin/pip freeze --exclude-editable > constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"KeelMQ needs Python 3.11 or newer: run make with PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	touch $@ .venv/installed

.venv/installed-bench: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[bench]'
	touch $@ .venv/installed
