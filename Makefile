# A Python that Hydra and torch support, unless PYTHON names one.
IS_SUPPORTED := -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))'
PYTHON ?= $(shell for name in python3 python3.13 python3.12 python3.11; do \
	$$name $(IS_SUPPORTED) 2> /dev/null && echo $$name && break; done)
BIN := .venv/bin

.PHONY: demo test test-slow smoke gpu-check lint notebook docs

demo: .venv/.base
	$(BIN)/python -m cifar_lab.train +experiment=demo

test: .venv/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-slow: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow

smoke: .venv/.dev
	$(BIN)/pytest --numprocesses 2 -m smoke tests/benchmarks

gpu-check: .venv/.dev
	$(BIN)/python -m benchmarks.gpu_check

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
	@$(or $(PYTHON),false) $(IS_SUPPORTED) 2> /dev/null || { echo "cifar_lab needs Python 3.11, \
	3.12 or 3.13. Install one, or name it: make PYTHON=/path/to/python3.13" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/.dev .venv/.notebook: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[$*]'
	touch $@ .venv/.base
