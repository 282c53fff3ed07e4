PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Once upon a time
BIN := .venv/bin
WEIGHTS := models/$(notdir $(MODEL:/=))-q8_0.bin

# The prompt reaches the command as an environment variable, so that it stays text.
override PROMPT := $(value PROMPT)
export PROMPT

.PHONY: run bench test test-arm lint

run: $(WEIGHTS) .venv/installed
	$(BIN)/llamapy run $(WEIGHTS) --prompt "$$PROMPT"

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest

test-arm: $(BIN)/pip
	tests/arm.sh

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

# Without its telemetry package, OpenVINO reports nothing.
.venv/installed-bench: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[bench]"
	$(BIN)/pip uninstall --yes openvino-telemetry
	touch $@ .venv/installed
