PYTHON ?= python3
PORT ?= 8080
BIN := .venv/bin
UV_INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode
INSTALL := $(UV_INSTALL) --python $(BIN)/python --constraints constraints.txt
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate
VERSIONS := oldest newest
# One of Airflow's official constraints files, whole, and the Python that it is for.
OFFICIAL_CONSTRAINTS ?= $(wildcard ../shared/public/airflow-constraints/3.2.1-python3.12.txt)
OFFICIAL_AIRFLOW ?= 3.2.1
OFFICIAL_PYTHON ?= 3.12
OVERRIDES_newest := --overrides .ci/overrides-newest.txt

.PHONY: run test test-slow test-versions test-constrained test-warehouses lint format bench docs constraints

run: .venv/.run  ## Start Airflow, run the tutorial, and serve until Ctrl-C
	@PORT=$(PORT) exec $(BIN)/python -m dev.demo

# Many tests wait for a scheduler or a server, so three processes keep two cores busy.
test: .venv/.dev  ## The tests, with a running Airflow among them
	$(BIN)/pytest -q -m "not slow" --numprocesses 3 --dist loadfile

test-slow: .venv/.dev .venv/lineage  ## Crashes, Celery, the browser and installation
	$(BIN)/pytest -q -m slow --numprocesses 3 --dist loadfile

test-versions: $(VERSIONS:%=test-on-%) test-constrained test-warehouses  ## The oldest and the newest Airflow, and its official constraints

test-on-%: .venv/.dev .venv/airflow-%/.installed
	TEST_AIRFLOW_PYTHON=.venv/airflow-$*/bin/python $(BIN)/pytest -q tests/live/test_versions.py tests/ui/test_in_airflow.py
	TEST_AIRFLOW_PYTHON=.venv/airflow-$*/bin/python $(BIN)/pytest -q tests/live/test_operators.py tests/live/test_chains.py \
		-k "test_operators or producers or approv or form"

test-warehouses: .venv/airflow-newest/.installed
	.venv/airflow-newest/bin/pytest -q tests/services/test_warehouses.py

ifdef OFFICIAL_CONSTRAINTS
test-constrained: .venv/.uv
	$(BIN)/uv venv --quiet --clear --python $(OFFICIAL_PYTHON) .venv/constrained
	$(UV_INSTALL) --python .venv/constrained/bin/python --constraints $(OFFICIAL_CONSTRAINTS) \
		apache-airflow==$(OFFICIAL_AIRFLOW) apache-airflow-providers-postgres apache-airflow-providers-sqlite \
		asyncssh hypothesis "psycopg[binary]" pytest --editable ".[xlsx]"
	.venv/constrained/bin/pytest -q -m "not slow" tests/test_cases.py tests/test_values.py tests/lists tests/services/sql
else
test-constrained:
	@echo "Skipped, as OFFICIAL_CONSTRAINTS names no file. docs/deployment.md says where Airflow publishes them."
endif

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench: .venv/.bench .venv/peers .venv/curator .venv/daft  ## Us and our peers, side by side. ONLY=cli picks a part
	$(BIN)/python -m benchmarks $(ONLY)

docs: .venv/.dev  ## Write the component and function references anew
	$(BIN)/python -m airflow_batch.cli.reference docs

constraints: .venv/.uv  ## Pin whatever pyproject.toml has gained
	$(COMPILE) --all-extras --output-file constraints.txt pyproject.toml
	$(foreach each,$(VERSIONS),$(COMPILE) $(OVERRIDES_$(each)) --output-file .ci/airflow-$(each).txt \
		pyproject.toml .ci/airflow-$(each).in &&) true

.PRECIOUS: .venv/airflow-%/.installed
.venv/airflow-%/.installed: .venv/.uv pyproject.toml .ci/airflow-%.txt
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(UV_INSTALL) --python $(@D)/bin/python $(OVERRIDES_$*) --requirements .ci/airflow-$*.txt --editable .
	@touch $@

# Kept apart, as it is an Airflow plugin, and every task would spend time importing it.
.venv/peers: .venv/.uv
	$(INSTALL) --target $@ --no-deps dag-factory==1.1.0

# Kept apart for the same reason.
.venv/lineage: .venv/.uv constraints.txt
	$(INSTALL) --target $@ --no-deps apache-airflow-providers-openlineage openlineage-integration-common \
		openlineage-python openlineage-sql httpx2 httpcore2 truststore
	@touch $@

# Each has an environment of its own, as its dependencies do not fit Airflow's constraints.
.venv/curator: PEER := bespokelabs-curator==0.1.31
.venv/daft: PEER := daft[openai]==0.7.26
.venv/curator .venv/daft: | .venv/.uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $@
	$(UV_INSTALL) --python $@/bin/python "$(PEER)"

.venv/.uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	@touch $@

.venv/.run: EXTRAS := xlsx
.venv/.dev: EXTRAS := dev$(shell pkg-config --exists libmariadb 2>/dev/null && echo ,dev-mysql)
.venv/.bench: EXTRAS := bench
.venv/.run .venv/.dev .venv/.bench: .venv/.uv pyproject.toml constraints.txt
	$(INSTALL) --editable ".[$(EXTRAS)]"
	$(BIN)/python -m compileall -q airflow_batch
	@touch $@
