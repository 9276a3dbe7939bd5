# Each target sets up what it needs in .venv. `make test PYTHON=python3.12` picks the interpreter of a new one.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint docs bench gpu-compile

run: .venv/examples.installed
	$(BIN)/python examples/digits.py

test: .venv/dev.installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev.installed
	$(BIN)/mkdocs build --strict

bench: .venv/dev.installed
	$(BIN)/python -m benchmarks $(ARGS)

# XLA's GPU compiler has an environment of its own, because JAX looks for a GPU wherever it is installed.
gpu-compile: .venv-gpu/installed
	JAX_PLATFORMS=cpu .venv-gpu/bin/python -m pytest -q tests/gpu_compiler $(ARGS)

.venv-gpu/installed: pyproject.toml
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/python -m pip install --quiet --editable ".[gpu-compiler,test]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

# timm asks for torchvision, and none suits the CPU build of PyTorch. Its tests do without.
.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	$(if $(filter dev,$*),$(BIN)/python -m pip install --quiet --no-deps timm)
	touch $@
