# Every target sets up what it needs in .venv. PYTHON chooses the interpreter; ARGS goes to the command.
PYTHON ?= python3 python3.13 python3.12 python3.11
BIN := .venv/bin
LOCK := requirements.lock
INSTALL := $(BIN)/python -m pip install -qq --disable-pip-version-check

.PHONY: demo test audit superset lint bench peers lock postgres clients

# With `exec`, the SIGTERM that make passes on reaches pgveil and not a shell.
demo: postgres
	@exec $(BIN)/pgveil demo $(ARGS)

# The tests start hundreds of proxies, and under PYTHONDONTWRITEBYTECODE each would compile the source again.
# Three workers keep two cores busy, since many tests wait out the timing defence.
test: .venv/.dev .venv/.dbt postgres clients
	@$(BIN)/python -m compileall -q accountant cli console engine model proxy publisher rewriter sql
	$(BIN)/pytest -n 3 -rfEs $(ARGS)

audit: .venv/.dev postgres
	$(BIN)/pytest tests/audit tests/rewriter/test_functions.py --full $(ARGS)

superset: .venv/.dev postgres
	$(BIN)/python tests/superset/run.py $(ARGS)

lint: .venv/.dev
	@$(BIN)/python scripts/mend_postgast_stub.py
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=tests/typing $(BIN)/lint-imports

bench: .venv/.dev postgres
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/drivers.py
	$(BIN)/python benchmarks/speed.py $(ARGS)
	$(BIN)/python benchmarks/budget.py
	$(BIN)/python benchmarks/dashboard.py

# Other tools, for the benchmarks to compare with. They pin old libraries, which need Python 3.11 or 3.12.
peers: | $(BIN)/pip
	$(BIN)/python -m venv .venv/peers
	.venv/peers/bin/pip install -qq smartnoise-sql==1.0.10 pyqrlew==0.9.27 opendp==0.14.2 numpy==1.26.4

# Keeps the pins that still fit pyproject.toml; ARGS=--upgrade moves them all.
lock: | $(BIN)/pip
	@$(INSTALL) uv
	$(BIN)/uv pip compile pyproject.toml --quiet --extra dev --universal --python-version 3.11 \
		--system-certs --no-annotate --custom-compile-command 'make lock' --output-file $(LOCK) $(ARGS)

postgres: .venv/.runtime
	@$(BIN)/python scripts/install_postgres.py

clients: postgres
	@$(BIN)/python scripts/install_clients.py

.venv/.dev: .venv/.runtime
	@echo "Installing the development tools..."
	@$(INSTALL) --constraint $(LOCK) --editable '.[dev]'
	@$(INSTALL) --no-deps pycanon==1.3.6
	@rm -rf pgveil.egg-info
	@touch $@

# In an environment of its own, since its pins clash with ours.
.venv/.dbt: tests/dbt/requirements.lock | $(BIN)/pip
	@echo "Installing dbt into .venv/dbt..."
	@$(BIN)/python -m venv .venv/dbt
	@.venv/dbt/bin/python -m pip install -qq --disable-pip-version-check --requirement $<
	@touch $@

.venv/.runtime: pyproject.toml $(LOCK) | $(BIN)/pip
	@echo "Installing pgveil into .venv..."
	@$(INSTALL) --constraint $(LOCK) --editable .
	@rm -rf pgveil.egg-info
	@touch $@

# pip comes last into a new environment, so a half-made one is made again.
$(BIN)/pip:
	@for python in $(PYTHON); do \
		$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && exec $$python -m venv .venv; \
	done; \
	echo "pgveil needs Python 3.11 or later: install it, or name it with PYTHON=/path/to/python" >&2; exit 1
