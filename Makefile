PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: install demo test test-slow lint format check-install

install: .venv/installed

.venv/installed: pyproject.toml scripts/make-venv
	PYTHON=$(PYTHON) scripts/make-venv .venv --editable . dev
	touch $@

engines/demo/manifest.json: | install
	$(BIN)/redraft build $(DEMO_MODEL) --out engines/demo

demo: install engines/demo/manifest.json
	$(BIN)/python examples/run.py engines/demo

test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

check-install:
	PYTHON=$(PYTHON) scripts/check-install $(DEMO_MODEL)
