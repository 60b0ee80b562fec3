# Needs Python 3.11 or later, Rust 1.89 or later, and make. All else is installed into .venv.

PYTHON ?= python3
VENV ?= .venv
export VIRTUAL_ENV := $(abspath $(VENV))
BIN := $(VIRTUAL_ENV)/bin

.PHONY: all demo test test-heavy test-rust lint bench setup

all: lint test-rust test test-heavy

demo: $(VENV)/.ready-demo  ## A real SDK behind a capped gateway: bare, then wrapped
	@$(BIN)/python examples/screenshot_agent.py

test: setup
	$(BIN)/pytest -q -n auto -m "not (heavy or slow)"

test-heavy: setup  ## Forty screenshots through every client, many workers, and a real model
	$(BIN)/pytest -q -n auto -m "heavy and not slow"

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest bytebudget._core
	$(BIN)/lint-imports --no-cache
	cargo fmt --check
	PYO3_PYTHON=$(BIN)/python cargo clippy --quiet --all-targets -- -D warnings

test-rust: $(BIN)/uv
	PYO3_PYTHON=$(BIN)/python cargo test --quiet

bench: setup  ## Prints each target beside what was measured
	$(BIN)/pytest -q benches --benchmark-quiet $(ARGS)

setup: $(VENV)/.ready-dev  ## A release build of the core, rebuilt when the Rust changes

$(VENV)/.ready-%: $(BIN)/uv pyproject.toml Cargo.toml Cargo.lock $(shell find rust -type f)
	@$(BIN)/uv pip install --quiet --group $* --editable .
	@touch $@

$(BIN)/uv:
	@echo "Setting up $(VENV) and building the Rust core; the first time takes a minute or two."
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
