PYTHON ?= python3
BIN := .venv/bin
# A file's tests stay on one worker, so that its fixtures are built once.
PYTEST_FLAGS ?= --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
PYTEST := $(BIN)/pytest $(PYTEST_FLAGS)
REPORT ?= gpu-report.json
PACK ?= dist/redraft-gpu-check.tar.xz
PACK_CACHE ?= build/gpu-pack
PYTHON312 ?= python3.12
FLOORS_VENV ?= .venv-floors
# The tests that lean hardest on torch's exporter, ONNX, transformers, Triton and TensorRT.
CORE_TESTS ?= tests/released tests/plugins tests/models tests/checkpoints tests/step tests/cli \
	tests/builder/test_graph.py \
	tests/builder/test_plan.py::test_the_whole_step_compiles tests/runtime/test_greedy.py \
	tests/runtime/test_old_onnxruntime.py tests/runtime/test_tensorrt_executor.py
QUICK_TESTS := tests/step tests/models tests/runtime/test_scheduler.py tests/runtime/test_text.py \
	tests/runtime/test_speculation.py tests/runtime/test_greedy.py tests/drafters/test_self_draft.py
SLOW_TESTS ?= tests
FUZZ_EXAMPLES ?= 20000
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: install demo test test-quick test-slow fuzz test-floors lint format check-install bench gpu-check gpu-pack

install: .venv/installed

.venv/installed: pyproject.toml scripts/make-venv
	PYTHON=$(PYTHON) scripts/make-venv .venv --editable . dev
	touch $@

# Without the development tools, which take minutes more.
$(BIN)/redraft:
	PYTHON=$(PYTHON) scripts/make-venv .venv --editable .

engines/demo/manifest.json: | $(BIN)/redraft
	$(BIN)/redraft build $(DEMO_MODEL) --out engines/demo

demo: $(BIN)/redraft engines/demo/manifest.json
	$(BIN)/python examples/run.py engines/demo

test: install
	$(PYTEST) -m "not slow"

test-quick: install
	$(PYTEST) $(QUICK_TESTS) -m "not slow" -k "not (onnxruntime or tensorrt)"

fuzz: install
	FUZZ_EXAMPLES=$(FUZZ_EXAMPLES) $(PYTEST) tests/fuzz

test-slow: install
	$(PYTEST) --dist worksteal -m slow $(SLOW_TESTS)

test-floors:
	PYTHON312=$(PYTHON312) scripts/make-floors-venv $(FLOORS_VENV)
	$(FLOORS_VENV)/bin/python -m pytest $(PYTEST_FLAGS) -m "not slow" $(CORE_TESTS)
	$(FLOORS_VENV)/bin/python -m benchmarks.gpu_check $(REPORT) $(PARTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

check-install:
	PYTHON=$(PYTHON) scripts/check-install $(DEMO_MODEL)

bench: install
	$(BIN)/python -m benchmarks.race $(ARGS)

# It installs nothing, since a GPU machine may have no network. Without .venv it uses $(PYTHON).
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check $(REPORT) $(PARTS)

gpu-pack:
	PYTHON=$(PYTHON) scripts/gpu-pack $(PACK) $(PACK_CACHE)
