# Each target sets up what it needs in .venv. Only Python 3.10 or later and a C++ compiler must be there already.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := pyproject.toml CMakeLists.txt $(shell find csrc -type f)

.PHONY: demo test test-slow check

demo: .venv/core-installed
	$(BIN)/unstall run HuggingFaceTB/SmolLM2-135M-Instruct --quantize int8 --repeat-penalty 1.15 -n 100 -p "Once upon a time"

test: .venv/dev-installed
	$(BIN)/pytest -q -n 2 --dist loadfile

# Sanitizers, emulated instruction sets and GPU compilation. .ci/run lists the system packages that these need.
test-slow: .venv/dev-installed
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest -q -n 2 -m slow

check: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core-installed: $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/dev-installed: $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ .venv/core-installed
