PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test smoke lint notebook docs

demo: .venv/.base
	$(BIN)/python -m cifar_lab.train +experiment=demo

test: .venv/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

smoke: .venv/.dev
	$(BIN)/pytest --numprocesses 2 -m smoke tests/benchmarks

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebook: .venv/.notebook
	$(BIN)/jupyter lab notebooks

docs: .venv/.base
	$(BIN)/python -m docs.make_results
	$(BIN)/python docs/make_settings.py > docs/settings.md

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/.dev .venv/.notebook: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[$*]'
	touch $@ .venv/.base
