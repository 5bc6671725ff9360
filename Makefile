# Every target sets up .venv by itself. Pass more arguments in ARGS, as in `make demo ARGS="--port 8080"`.
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable
# More processes than two cores have, since many tests wait for a cluster.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist worksteal

.PHONY: demo test quick lint bench

demo: .venv/.run
	@exec $(BIN)/python manage.py up --demo $(ARGS)

# Compiled first: tests start hundreds of processes, which may not be allowed to keep their bytecode.
test: .venv/.dev
	@$(BIN)/python -m compileall -q outbox escrow capabilities
	$(PYTEST) --database sqlite $(ARGS)
	$(PYTEST) --database postgres $(ARGS)

# For the edit loop: SQLite alone, and no other processes.
quick: .venv/.dev
	$(PYTEST) -q -m "not slow" $(ARGS)

# mypy and the migrations check load the site's settings, which make a data folder.
lint: export WAYBILL_DATA_DIR := .venv/lint-data
lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python manage.py makemigrations --check --dry-run

# Messages and escrow; or ONLY=files, or ONLY=console.
bench: .venv/.dev
	$(BIN)/python -m tests.benchmarks$(if $(ONLY),.$(ONLY)) $(ARGS)

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "Waybill needs Python 3.11 or newer. Name yours with PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[dev]"
	@touch $@ .venv/.run
