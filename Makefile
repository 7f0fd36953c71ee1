PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-install lint gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml CMakeLists.txt $(shell find csrc -type f)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/bbda demo

test: install
	$(BIN)/python -m pytest

# Wheel, sdist and git installs, each in a fresh environment.
test-install: install
	$(BIN)/python -m pytest -m install

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu-check: install
	$(BIN)/python -m benchmarks.gpu_check
