PYTHON ?= python$(file <.python-version)
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
EXTRAS := tilelang,cute,torch,dev
# TileLang prefers an nvcc on PATH, so one from PyPI is of use only where there is none.
ifeq ($(shell command -v nvcc),)
EXTRAS := $(EXTRAS),nvcc
endif

.PHONY: golden test test-all lint venv

# A choice of cells that takes a few minutes, cold and on two cores. Plain `pytest` checks them all.
# With no GPU, the second run proves their code unchanged or else simulates it. The third always simulates.
golden: $(READY)
	$(BIN)/pytest -q --golden-arch cpu --golden-shard 1/3
	$(BIN)/pytest -q cases/founding.py cases/kernels.py --golden-arch sm_90 --golden-backend tilelang-cuda,cute
	$(BIN)/pytest -q cases/kernels.py -k "not host_wrapper" --golden-arch sm_90 --golden-model --golden-require model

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

$(READY): pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install -q --no-compile -c constraints.txt -e '.[$(EXTRAS)]'
	@# pip would do this on one core. Some packages ship templates that are not Python.
	$(BIN)/python -W ignore -m compileall -qq -j0 $(VENV)/lib || true
	touch $@
