PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-all test-slurm lint docs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[all]'
	touch $@

demo: install
	$(BIN)/looseknit train image digits --workers 4 --device cpu --out runs/demo --overwrite

test: install
	$(BIN)/python -m compileall -q src  # hundreds of processes import it, also where none may cache it
	$(BIN)/pytest -n 3 --dist worksteal

test-all: install
	$(BIN)/pytest -n 3 --dist worksteal -m 'not slurm'

test-slurm: install
	$(BIN)/pytest -m slurm tests/cluster/test_slurm.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m mkdocs build --strict
