PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Once upon a time
BIN := .venv/bin
WEIGHTS := models/$(notdir $(MODEL:/=))-q8_0.bin

# The prompt reaches the command as an environment variable, so that it stays text.
override PROMPT := $(value PROMPT)
export PROMPT

.PHONY: run bench bench-gpu test test-arm test-gpu lint

run: $(WEIGHTS) .venv/installed
	$(BIN)/llamapy run $(WEIGHTS) --prompt "$$PROMPT"

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: .venv/installed-gpu
	$(BIN)/python -m benchmarks.gpu $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

test-arm: $(BIN)/pip
	tests/arm.sh

# compute-sanitizer comes with the CUDA toolkit. It checks each access that a kernel makes.
test-gpu: .venv/installed-gpu
	$(BIN)/pytest --gpu tests/backends/test_cuda.py
ifeq ($(shell command -v compute-sanitizer),)
	@echo "compute-sanitizer is not on the PATH, so it has not been run"
else
	compute-sanitizer --error-exitcode 1 --report-api-errors no $(BIN)/pytest --gpu tests/backends/test_cuda.py
endif

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(WEIGHTS): | .venv/installed
	$(BIN)/llamapy export "$(MODEL)" $@ --dtype q8_0

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[dev]"
	touch $@ .venv/installed

.venv/installed-gpu: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[cuda,export]" pytest
	touch $@ .venv/installed

# Without its telemetry package, OpenVINO reports nothing.
.venv/installed-bench: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[bench]"
	$(BIN)/pip uninstall --yes openvino-telemetry
	touch $@ .venv/installed
