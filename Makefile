# Every target sets up its environment by itself. Pass more arguments in ARGS, as in `make demo ARGS="--port 8080"`.
PYTHON ?= $(shell for python in python3 python3.15 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
VENV := .venv
# More than two cores have, since many tests wait for a cluster.
WORKERS := 4

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable
# Bytecode is kept, or each worker would compile every test again. tests/conftest.py orders the files.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

.PHONY: demo install test quick lint soak bench

demo: $(VENV)/.run
	@exec $(BIN)/python manage.py up --demo $(ARGS)

install: $(VENV)/.dev

# A round for each database. SQLITE_ARGS and POSTGRES_ARGS go to one alone.
test: install
	@$(BIN)/python -m compileall -q outbox escrow capabilities
	$(PYTEST) --database sqlite $(SQLITE_ARGS) $(ARGS)
	$(PYTEST) --database postgres $(POSTGRES_ARGS) $(ARGS)

quick: install
	$(PYTEST) -q -m "not slow and not thorough" $(ARGS)

# mypy and the migrations check load the site's settings, which make a data folder.
lint: export WAYBILL_DATA_DIR := $(VENV)/lint-data
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python manage.py makemigrations --check --dry-run

soak: install
	$(BIN)/python -m tests.soak $(ARGS)

# `make bench ARGS=--help` lists the measures.
bench: $(VENV)/.bench
	$(BIN)/python -m tests.benchmarks $(ARGS)

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "Waybill needs Python 3.11 or newer. Name yours with PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[dev]"
	@touch $@ $(VENV)/.run

$(VENV)/.bench: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[bench]"
	@touch $@ $(VENV)/.dev $(VENV)/.run
