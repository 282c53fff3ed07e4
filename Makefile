PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Once upon a time
BIN := .venv/bin
WEIGHTS := models/$(notdir $(MODEL:/=))-q8_0.bin

# The prompt reaches the command as an environment variable, so that it stays text.
override PROMPT := $(value PROMPT)
export PROMPT

.PHONY: run bench test lint

run: $(WEIGHTS) .venv/installed
	$(BIN)/llamapy run $(WEIGHTS) --prompt "$$PROMPT"

bench: $(WEIGHTS) .venv/installed
	$(BIN)/llamapy bench $(WEIGHTS)

test: .venv/installed-dev
	$(BIN)/pytest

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
