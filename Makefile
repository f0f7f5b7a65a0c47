# Each target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
AZURITE := azurite@3.35.0
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo ui test quick bytecode floors lint

demo: .venv/installed
	$(BIN)/tokassets build

ui: .venv/installed
	$(BIN)/tokassets ui

test: .venv/installed-test .venv/installed-readers .venv/installed-azurite bytecode
	$(PYTEST)

quick: .venv/installed-test bytecode
	$(PYTEST) -m "not slow"

# Where PYTHONDONTWRITEBYTECODE is set, each process that a test starts would compile the source.
bytecode: | $(BIN)/python
	$(BIN)/python -m compileall -q tokassets

# The quick tests, with the lowest versions that pyproject.toml allows.
floors:
	$(PYTHON) -m venv .venv-floors
	.venv-floors/bin/python -m pip install --quiet --constraint constraints-floors.txt --editable ".[test]"
	.venv-floors/bin/python -m pytest -m "not slow"

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/installed-test: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[test]"
	touch $@ .venv/installed

# The tests find this folder themselves, so that nothing else sees its packages.
.venv/installed-readers: tokassets_tests/oracles/readers.txt | $(BIN)/python
	rm -rf .venv/readers
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --ignore-requires-python \
		--target .venv/readers --requirement $<
	touch $@

# The emulator of Azure's storage, for the tests. Later releases need a newer Node.js than 20.
.venv/installed-azurite: Makefile | $(BIN)/python
	npm install --prefix .venv/azurite --no-package-lock --ignore-scripts --no-audit --no-fund \
		--no-update-notifier --loglevel error $(AZURITE)
	touch $@
