VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS := cluster,hub,llm,perceval,qiskit,search
INSTALL := $(BIN)/uv pip install --quiet --only-binary :all: --no-binary lightloom --constraint constraints.txt

# Perceval, which the tests compare with, has wheels for this version and none for a later one.
TEST_VERSION := $(shell cat .python-version)
# $(call has_version,INTERPRETER,OPERATOR) succeeds if its version compares so with TEST_VERSION.
has_version = $(1) -c 'import sys; sys.exit(not sys.version_info[:2] $(2) tuple(map(int, "$(TEST_VERSION)".split("."))))' 2>/dev/null
CANDIDATES := $(or $(PYTHON),python$(TEST_VERSION) python3 python3.15 $(shell uv python find --system $(TEST_VERSION) 2>/dev/null))
find_python = $(shell for name in $(CANDIDATES); do $(call has_version,$$name,$(1)) && echo $$name && break; done)
HOW_TO_GET = Install it with `uv python install $(TEST_VERSION)`, `pyenv install $(TEST_VERSION)` or from https://www.python.org/downloads/, or name it with PYTHON=/path/to/python
TEST_PYTHON = $(or $(call find_python,==),$(error Python $(TEST_VERSION) is required, as Perceval has no build for later versions. $(HOW_TO_GET)))
DEMO_PYTHON = $(or $(call find_python,==),$(call find_python,>=),$(error Python $(TEST_VERSION) or newer is required. $(HOW_TO_GET)))

# $(call create_environment,INTERPRETER,OPERATOR) replaces an environment of an unsuitable version.
define create_environment
@$(call has_version,$(BIN)/python,$(2)) || $(1) -m venv --clear $(VENV)
@test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet --only-binary :all: --constraint constraints.txt uv
endef

.PHONY: demo test lint test-install docs benchmark gpu constraints

demo: $(VENV)/.product
	$(BIN)/lightloom challenge --quick

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

# Installs the package as users do, on the newest Python, and trains with it.
test-install: $(VENV)/.product
	UV=$(abspath $(BIN)/uv) bash .ci/test-install 3.15

docs: $(VENV)/.tools
	$(BIN)/mkdocs build --strict

benchmark: $(VENV)/.tools
	$(BIN)/python -m benchmarks

gpu:
	$(or $(PYTHON),python3) .ci/gpu_environment.py $(VENV)/gpu
	$(VENV)/gpu/bin/python -m pytest tests/gpu tests/device $(PYTEST_OPTIONS)
	$(VENV)/gpu/bin/python -m benchmarks.gpu

# Pins the latest release of every library.
constraints: $(VENV)/.product
	printf 'uv\nmerlinquantum\n' > $(VENV)/tools.in
	printf 'torch>=2.11\nscikit-learn>=1.6\n' > $(VENV)/overrides.txt
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version $(TEST_VERSION) --no-annotate \
		--custom-compile-command 'make constraints' --all-extras --group dev --excludes excludes.txt \
		--overrides $(VENV)/overrides.txt --output-file constraints.txt pyproject.toml $(VENV)/tools.in

$(VENV)/.product: pyproject.toml constraints.txt
	$(call create_environment,$(DEMO_PYTHON),>=)
	$(INSTALL) --python $(VENV) --editable .
	touch $@

# MerLin caps torch and scikit-learn below the pinned releases, but runs on them.
$(VENV)/.tools: pyproject.toml constraints.txt excludes.txt
	$(call create_environment,$(TEST_PYTHON),==)
	$(INSTALL) --python $(VENV) --excludes excludes.txt --editable '.[$(EXTRAS)]' --group dev
	$(INSTALL) --python $(VENV) --no-deps merlinquantum
	touch $(VENV)/.product $@
