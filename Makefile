PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The quick tests often wait. The slow ones start processes of their own.
TEST_PROCESSES ?= $(if $(CI),3,4)
PIP = $(BIN)/python -m pip install --quiet --constraint constraints.txt

# Every actor is a new process, which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint lowest simulate chaos bench clean

demo: $(VENV)/.demo
	@$(BIN)/callboard demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses $(TEST_PROCESSES) --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

lowest: $(VENV)/.test
	PATH="$(abspath $(BIN)):$$PATH" .ci/lowest

simulate: $(VENV)/.test
	$(BIN)/python tests/simulation/many_seeds.py $(ARGS)

chaos: $(VENV)/.test
	$(BIN)/python -m benchmarks.chaos $(ARGS)
	$(BIN)/python -m benchmarks.chaos --conversations 100 --kills 10 --shards 2 --deploys 4 $(ARGS)

bench: $(VENV)/.test .venv-peers/.installed
	benchmarks/offline $(BIN)/python -m benchmarks.overhead $(ARGS)

.venv-peers/.installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement $<
	@touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Callboard needs Python 3.11 or newer: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[local,server]"
	@touch $@

$(VENV)/.test: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[a2a,anthropic,dev,local,mcp,otel,postgres,server]"
	@touch $@

clean:
	rm -rf $(VENV) .venv-peers .mypy_cache .pytest_cache .ruff_cache .import_linter_cache
