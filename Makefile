PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
EXTRAS := tilelang,cute,torch,dev
# TileLang prefers an nvcc on PATH, so one from PyPI is of use only where there is none.
ifeq ($(shell command -v nvcc),)
EXTRAS := $(EXTRAS),nvcc
endif

.PHONY: golden test test-all lint venv

# The second run needs no GPU: it proves the founding cases' GPU code unchanged, or else evaluates it.
golden: $(READY)
	$(BIN)/pytest -q
	$(BIN)/pytest -q cases/founding.py --golden-arch sm_90

test: $(READY)
	$(BIN)/pytest -q tests -n auto --dist worksteal -m "not slow"

test-all: $(READY)
	$(BIN)/pytest -q tests -n auto --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

venv: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e '.[$(EXTRAS)]'
	touch $@
