PYTHON ?= python3
PORT ?= 8080
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraints constraints.txt

.PHONY: run test test-slow lint format bench docs constraints

run: .venv/.run  ## Start Airflow, run the tutorial, and serve until Ctrl-C
	@PORT=$(PORT) exec $(BIN)/python -m dev.demo

test: .venv/.dev  ## The tests, with a running Airflow among them
	$(BIN)/pytest -q -m "not slow"

test-slow: .venv/.dev  ## Crashes, Celery, the browser and installation
	$(BIN)/pytest -q -m slow --numprocesses 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench: .venv/.bench .venv/peers  ## Us and our peers, side by side. ONLY=cli picks a part
	$(BIN)/python -m benchmarks $(ONLY)

docs: .venv/.dev  ## Write the component and function references anew
	$(BIN)/python -m airflow_batch.cli.reference docs

constraints: .venv/.uv  ## Pin whatever pyproject.toml has gained
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-header --no-annotate \
		--output-file constraints.txt pyproject.toml

# Kept apart, as it is an Airflow plugin, and every task would spend time importing it.
.venv/peers: .venv/.uv
	$(INSTALL) --target $@ --no-deps dag-factory==1.1.0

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
	@touch $@
