# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch

export PATH := $(abspath $(VENV))/bin:$(PATH)
PIP := $(VENV)/bin/python -m pip install --quiet
NATIVE := $(shell find csrc -type f)

.PHONY: demo test bench lint

demo: $(VENV)/built
	$(VENV)/bin/python -m torch_naryeltwise

test: $(VENV)/built
	$(PIP) --group test "$(TORCH)"
	$(VENV)/bin/python -m pytest -q

bench: $(VENV)/built
	$(PIP) --group bench "$(TORCH)"
	$(VENV)/bin/python -m bench

lint: $(VENV)/created
	$(PIP) --group lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	@$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE)
	$(VENV)/bin/mypy

$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	$(PIP) "pip>=25.1" "setuptools>=77" ninja numpy "$(TORCH)"
	touch $@

$(VENV)/built: $(VENV)/created setup.py pyproject.toml $(NATIVE)
	@echo "Compiling the extension; this takes a few minutes."
	$(PIP) --no-build-isolation --editable .
	touch $@
