PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-install lint

demo: .venv/installed
	$(BIN)/python examples/shop/demo.py

test: .venv/installed-dev
	$(BIN)/pytest

# Builds the package and installs it into new environments. Needs git.
test-install: .venv/installed-dev
	$(BIN)/pytest -m install

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11+ is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[all]'
	@touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[all,dev]'
	@touch $@
