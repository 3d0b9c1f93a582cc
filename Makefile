# Each target sets up what it needs in .venv. Only Python 3.10 or later and a C++ compiler must be there already.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := CMakeLists.txt $(shell find csrc -type f)
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Packages are installed without bytecode, so that only the modules in use are compiled. That must then be kept.
unexport PYTHONDONTWRITEBYTECODE

# pip installs the Python side alone. CMake puts the extension in src/unstall, where every environment finds it, so it
# is compiled once, and while pip works.
PYTHON_ONLY := SKBUILD_WHEEL_CMAKE=false
INSTALL := pip install -q --no-compile
MISSING_TOOLS := $(foreach tool,cmake ninja,$(if $(shell command -v $(tool)),,$(tool)))
# Without env, the make of macOS would not look in the PATH above.
CMAKE := env cmake
CONFIGURE := $(CMAKE) -S . -B build/dev -G Ninja --log-level=WARNING -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"
TOGETHER := $(MAKE) --no-print-directory -j 2
PYTEST := $(BIN)/pytest -q -n 2

.PHONY: demo test test-slow test-full test-floors test-newest cross check dev

demo:
	@$(TOGETHER) .venv/best-set-built .venv/core-installed
	$(BIN)/unstall run HuggingFaceTB/SmolLM2-135M-Instruct --quantize int8 --repeat-penalty 1.15 -n 100 -p "Once upon a time"

dev:
	@$(TOGETHER) .venv/all-sets-built .venv/dev-installed

test: dev
	$(PYTEST) --dist loadfile

# Sanitizers, emulated instruction sets and GPU compilation. .ci/run lists the system packages that these need.
test-slow: dev
	$(PYTEST) -m slow

# The same for every instruction set and GPU architecture, then every family on each back end. Run it whenever a kernel
# changes.
test-full: dev
	UNSTALL_FULL_MATRIX=1 $(PYTEST) -m slow
	UNSTALL_FULL_MATRIX=1 $(PYTEST) --dist loadfile tests/gpu tests/families

# The drop-in on the oldest and on the newest torch and transformers, each in an environment of its own.
test-floors: VERSIONS := "torch==2.6.*" "transformers==4.57.*"
test-newest: VERSIONS := --upgrade --upgrade-strategy eager torch transformers
test-floors test-newest: .venv/best-set-built
	$(BIN)/python -m venv build/$@
	$(PYTHON_ONLY) build/$@/bin/$(INSTALL) -e ".[test]" $(VERSIONS)
	build/$@/bin/pytest -q -n 2 --dist loadfile tests/hf

# Compiles and links for Windows and macOS, and tests the Windows kernels. Needs micromamba and Wine.
cross: dev
	$(BIN)/$(INSTALL) ziglang
	.ci/cross win-64
	.ci/cross osx-arm64
	.ci/cross osx-64
	$(PYTEST) -m wine tests/native

check: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/tools-installed:
	@echo "Setting up .venv"
	@$(PYTHON) -m venv .venv
	@$(BIN)/$(INSTALL) nanobind $(MISSING_TOOLS)
	@touch $@

.venv/core-installed: pyproject.toml | .venv/tools-installed
	@echo "Installing the Python packages"
	@$(PYTHON_ONLY) nice -n 5 $(BIN)/$(INSTALL) -e .
	@touch $@

.venv/dev-installed: pyproject.toml | .venv/tools-installed
	@echo "Installing the test tools and torch"
	@$(PYTHON_ONLY) $(BIN)/$(INSTALL) -e ".[dev]"
	@touch $@ .venv/core-installed

# One long compilation sets the pace. With two jobs, it has a core to itself even where there are only two.
.venv/best-set-built: $(NATIVE) | .venv/tools-installed
	@echo "Compiling the kernels for this processor, which takes about a minute"
	@$(CONFIGURE) -DUNSTALL_SETS=best -DUNSTALL_PORTABLE=OFF
	@$(CMAKE) --build build/dev -j 2
	@$(CMAKE) --install build/dev --prefix src
	@touch $@

# `make WHEEL=FILE` takes the extension from a wheel of these same sources.
.venv/all-sets-built: $(NATIVE) | .venv/tools-installed
ifdef WHEEL
	$(BIN)/python -m zipfile -e $(WHEEL) build/wheel
	mv build/wheel/unstall/_native.*.so src/unstall
else
	@echo "Compiling the kernels for every instruction set, which takes a few minutes"
	@$(CONFIGURE) -DUNSTALL_SETS= -DUNSTALL_PORTABLE=ON
	@$(CMAKE) --build build/dev
	@$(CMAKE) --install build/dev --prefix src
endif
	@touch $@ .venv/best-set-built
