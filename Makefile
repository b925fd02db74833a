PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-install test-llama lint

demo: .venv/installed
	$(BIN)/python examples/shop/demo.py

test: .venv/installed-dev
	$(BIN)/pytest

# Builds the package and installs it into new environments. Needs git.
test-install: .venv/installed-dev
	$(BIN)/pytest -m install

# A real model on llama-server. Needs that on the PATH, or micromamba to install it.
test-llama: .venv/installed-dev
	@command -v llama-server >/dev/null || $(MAKE) .llama/env/bin/llama-server
	$(BIN)/pytest -m llama

.llama/env/bin/llama-server:
	@command -v micromamba >/dev/null || { echo "Install llama.cpp's llama-server, or micromamba."; exit 1; }
	micromamba create --quiet --yes --prefix "$(CURDIR)/.llama/env" --channel conda-forge 'llama.cpp=*=cpu*'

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
