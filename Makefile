# Every target sets up what it needs: a virtual environment with the tested torch release and the `dev` extra.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
READY := $(VENV)/.installed
BUCKETS := unit distributed ecosystem gpu hosts

.PHONY: test lint demo soak $(BUCKETS:%=test-%)
.NOTPARALLEL:

test: lint test-unit test-distributed test-ecosystem test-gpu

lint: $(READY)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BUCKETS:%=test-%): test-%: $(READY)
	$(BIN)/pytest -q -ra tests/$*

soak: $(READY)
	$(BIN)/pytest -q -ra -m soak

demo: $(READY)
	$(BIN)/python examples/demo.py

# torch goes first and alone: resolved together with the rest, pip may fetch a newer build of several GB.
$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@
