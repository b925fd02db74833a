PYTHON ?= python3
BIN := .venv/bin
IN_PARALLEL := --numprocesses auto --maxprocesses 4 --dist worksteal

# The tests start many processes, each of which would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-install test-llama test-real test-browser test-postgres test-deployments test-model-names lint docs bench train

demo: .venv/installed
	$(BIN)/python examples/shop/demo.py

test: .venv/installed-dev
	$(BIN)/pytest $(IN_PARALLEL)

# The tests that start many Python processes: the manual's examples, the commands, forks and shutdowns.
test-slow: .venv/installed-dev
	$(BIN)/pytest $(IN_PARALLEL) -m 'slow and not postgres and not real'

# Builds the package and installs it into new environments. Needs git.
test-install: .venv/installed-dev
	$(BIN)/pytest -m install

# Programs from their makers: MCP servers, a client, an OpenAPI document and Schemathesis. Needs git, Node.js 20+ and npm.
test-real: .venv/installed-dev tests/real/.venv/installed
	$(BIN)/pytest -m real

tests/real/.venv/installed: tests/real/package.json tests/real/requirements.txt
	npm install --prefix tests/real --no-package-lock --no-audit --no-fund --no-update-notifier --ignore-scripts
	$(PYTHON) -m venv tests/real/.venv
	tests/real/.venv/bin/python -m pip install --quiet --disable-pip-version-check -r tests/real/requirements.txt
	@touch $@

# The console in a browser. Needs chromium, nginx and openssl on the PATH.
test-browser: .venv/installed-dev
	$(BIN)/pytest -m browser

# All that touches the state, again on PostgreSQL. It must be installed; the tests start a server of their own.
test-postgres: .venv/installed-dev
	$(BIN)/pytest $(IN_PARALLEL) --postgres -m 'not sqlite and not real and not browser' \
		tests/state tests/guard tests/execution tests/agent tests/postgres tests/integrations tests/programs \
		tests/routing/test_learning.py tests/cli/test_approvals.py tests/server/test_api.py \
		tests/server/test_tenants.py tests/server/test_sessions.py tests/server/test_accounts.py \
		tests/test_forks.py tests/test_idempotency.py tests/test_webhooks.py \
		tests/console/test_sessions.py tests/console/test_decisions.py tests/console/test_traces.py

# An application under gunicorn, Celery and uWSGI, on SQLite and on PostgreSQL. Needs that, and a C compiler for uWSGI.
test-deployments: .venv/installed-dev
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uwsgi
	$(BIN)/pytest -m deployments tests/deployments
	$(BIN)/pytest -m deployments tests/deployments --postgres

# Fails once the installed SDKs announce the end of the default model, or of one that the manual names.
test-model-names: .venv/installed-dev
	$(BIN)/pytest -m model_names tests/models/test_model_names.py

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

# Builds the manual into site/. A broken link or a faulty docstring fails it.
docs: .venv/installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

# For example: make bench SETS=folder ARGS='--only quality'. docs/benchmarks.md says what each part needs.
bench: .venv/installed-dev
	$(BIN)/python benchmarks/run.py $(SETS) $(ARGS)

# Makes the default encoder's low-rank update anew. Only this needs PyTorch.
train: training/.venv/installed
	training/.venv/bin/python training/train.py

training/.venv/installed: training/requirements.txt
	$(PYTHON) -m venv training/.venv
	training/.venv/bin/python -m pip install --quiet --disable-pip-version-check -r training/requirements.txt
	@touch $@

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11+ is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[all]'
	@touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[all,dev]'
	@touch $@
